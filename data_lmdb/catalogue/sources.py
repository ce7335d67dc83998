"""What the words given to `prepare` stand for: files, patterns or named sets."""

import glob
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from data_lmdb.catalogue.named_sets import NAMED_SETS, fetch_set
from data_lmdb.errors import InputError
from data_lmdb.readers import Source
from data_lmdb.readers.formats import find_reader


def find_sources(words: Iterable[str | Path]) -> list[Source]:
    found = [item for word in words for item in _expand(str(word))]
    counts = Counter(item.resolve() if isinstance(item, Path) else item for item in found)
    if repeated := [item for item, count in counts.items() if count > 1]:
        raise InputError(
            f"{repeated[0]} is among the sources twice, so copies could end up in two splits. Name it once."
        )
    for item in found:  # before any download, so that a typing error costs no time
        if isinstance(item, Path):
            find_reader(item)
    return [source for item in found for source in ([Source(item)] if isinstance(item, Path) else fetch_set(item))]


def _expand(word: str) -> list[Path | str]:
    """Paths of files, or the name of a set."""
    if Path(word).is_file():
        return [Path(word)]
    if names := [name for name in NAMED_SETS if name.lower() == word.lower()]:
        return [*names]
    if glob.escape(word) != word:
        matches = map(Path, sorted(glob.glob(word, recursive=True)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        if files := [path for path in matches if path.is_file()]:
            return [*files]
        raise InputError(f"No file matches {word}. Check the pattern.")
    if not Path(word).exists() and not Path(word).suffix:
        raise InputError(f"{word} does not exist, and is not a named set. Those are {', '.join(NAMED_SETS)}.")
    return [Path(word)]
