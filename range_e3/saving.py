"""Write a file whole or not at all."""

import os
from pathlib import Path

PARTIAL = ".partial"


def write_whole(path: str | Path, content: bytes) -> None:
    """Written aside and renamed, so that a kill or a full disk leaves the previous file as it was."""
    partial = Path(f"{path}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
