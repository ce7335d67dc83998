"""A cache of downloaded files, each of which appears complete or not at all."""

import os
import shutil
import tarfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from tqdm import tqdm

from data_lmdb.errors import InputError

TIMEOUT = 30  # s without an answer
MAX_MEMBER_BYTES = 2**32


def cache_folder() -> Path:
    """Where downloads are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "range-e3" / "downloads"


def download(url: str) -> Path:
    """The cached copy of a file. A terminal shows progress on standard error."""
    path = cache_folder() / url.rpartition("/")[2]
    if path.is_file():
        return path
    import pooch  # only here, since every command imports this module

    try:
        with _appearing(path) as partial, tqdm(desc=path.name, total=1, unit="B", unit_scale=True, disable=None) as bar:
            pooch.HTTPDownloader(progressbar=bar, chunk_size=2**16, timeout=TIMEOUT)(url, str(partial), None)
    except OSError as error:  # those of requests too
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else error.strerror or type(error).__name__
        raise InputError(
            f"Downloading failed ({cause}). Fetch {url} on a machine that reaches it, save it as {path}, "
            "and run this again."
        ) from None
    return path


def download_member(url: str, member: str, name: str) -> Path:
    """The `member` of the tar archive at `url`, cached under `name`: the paths in an archive are never written to."""
    path = cache_folder() / name
    if path.is_file():
        return path
    archive = download(url)
    try:
        with tarfile.open(archive) as tar:
            content = _open_member(tar, member)
            with _appearing(path) as partial, partial.open("wb") as file:
                shutil.copyfileobj(content, file)
                while tar.fileobj and tar.fileobj.read(2**20):  # gzip compares its checksum only at the very end
                    pass
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{member} cannot be taken from {archive} ({str(error).splitlines()[0].rstrip(':')}). "
            "Check the free space there, or delete the archive to download it again."
        ) from None
    return path


def _open_member(tar: tarfile.TarFile, member: str) -> IO[bytes]:
    for entry in tar:
        if entry.isfile() and entry.name.removeprefix("./") == member and entry.size <= MAX_MEMBER_BYTES:
            return cast(IO[bytes], tar.extractfile(entry))
    raise tarfile.ReadError(f"it holds no such file of up to {MAX_MEMBER_BYTES // 2**30} GiB")


@contextmanager
def _appearing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes this path. Unlike pooch's it has the usual permissions, for a shared cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
