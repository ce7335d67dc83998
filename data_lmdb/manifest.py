"""The JSON file that lists a folder's shards. It is written last, so a folder without it is unfinished."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from data_lmdb.errors import InputError
from data_lmdb.summary import Summary

NAME = "manifest.json"
FORMAT = "range-e3 shards"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ShardEntry:
    file: str
    structures: int
    atoms: int
    size: int  # bytes
    sha256: str  # of the file
    identity: str  # also stored inside the shard, so that a swapped file shows without reading it all


@dataclass(frozen=True, kw_only=True)
class Manifest:
    shards: list[ShardEntry]
    summary: Summary

    def write(self, folder: Path) -> None:
        with (folder / NAME).open("w", encoding="utf-8") as file:
            json.dump({"format": FORMAT, "version": VERSION, **asdict(self)}, file, indent=1, allow_nan=False)
            file.flush()
            os.fsync(file.fileno())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        if not folder.exists():
            raise InputError(f"{folder} does not exist. Check the path.")
        if not path.is_file():
            raise InputError(
                f"{folder} has no {NAME}, so it is not a finished shard folder. Make one with `range-e3 prepare`."
            )
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
            if content["format"] != FORMAT:
                raise ValueError(f"its format is not {FORMAT!r}")
            if content["version"] <= VERSION:
                shards = [ShardEntry(**_known_fields(ShardEntry, entry)) for entry in content["shards"]]
                return cls(shards=shards, summary=Summary(**_known_fields(Summary, content["summary"])))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged or unreadable ({error!r}). Copy or prepare it again.") from None
        raise InputError(
            f"{path} has format version {content['version']}, but this range-e3 reads up to version {VERSION}. "
            "Upgrade range-e3, or prepare the data again."
        )


def _known_fields(kind: type, content: dict[str, Any]) -> dict[str, Any]:
    """Later releases may add keys without a new version."""
    return {field.name: content[field.name] for field in fields(kind) if field.name in content}
