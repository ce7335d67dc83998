"""Which keys and labels have turned up so far, so that no label is lost without a word."""

from collections.abc import Collection, Iterable

from data_lmdb.errors import InputError
from data_lmdb.labels import ESSENTIAL_LABELS
from data_lmdb.options import NO_KEY, ReadOptions
from data_lmdb.readers.keys import is_wanted, key_flag, lookalike_keys
from data_lmdb.readers.raw import RawStructure


class Census:
    """A tally over raw structures that are read with these options."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.structures = 0
        self.labelled = False  # whether any structure has an essential label
        self.keys: dict[str, None] = {}  # an ordered set
        self.found: set[str] = set()  # labels
        self.lookalikes: set[str] = set()  # labels that were absent from a structure with a key like them

    def add(self, raw: RawStructure, found: Collection[str], require_labels: bool) -> None:
        """Count a structure in which these labels were `found`. If labels are required, ask about a likely key."""
        self.structures += 1
        self.keys |= dict.fromkeys([*raw.info, *raw.arrays])
        self.found.update(found)
        likely_keys = {}
        for name in ESSENTIAL_LABELS:
            if not is_wanted(name, raw, self.options):
                continue
            if name in found:
                self.labelled = True
                continue
            keys = lookalike_keys(name, raw)
            if keys:
                self.lookalikes.add(name)
                if self.options.key_of(name) is None:
                    likely_keys[name] = keys[0]
        if likely_keys and require_labels:
            flags = " ".join(f"{key_flag(name)} {key}" for name, key in likely_keys.items())
            raise InputError(
                f"no {' or '.join(likely_keys)} under a usual name. {self._present()} If those are the labels, give "
                f"{flags}; to go without a label, give `none` as its key."
            )

    def merge(self, other: "Census") -> None:
        """Add the structures that another census has counted."""
        self.structures += other.structures
        self.labelled |= other.labelled
        self.keys |= other.keys
        self.found |= other.found
        self.lookalikes |= other.lookalikes

    def check_named_keys(self, among: Iterable[str]) -> None:
        """Refuse a key that the options name for one of these labels, and that no structure had."""
        for name in sorted(set(among) - self.found):
            key = self.options.key_of(name)
            if key not in (None, NO_KEY):
                raise InputError(f"no structure has {name} under {key!r}. {self._present()} Correct {key_flag(name)}.")

    def check_not_empty(self, require_labels: bool) -> None:
        """Refuse a source without structures, or without the labels that are required."""
        if not self.structures:
            raise InputError("the file holds no structures. Check that it was written completely.")
        if require_labels and not self.labelled:
            raise InputError(
                f"no structure has an energy, forces or a stress. {self._present()} "
                "Name the labels with --energy-key and --forces-key."
            )

    def _present(self) -> str:
        return f"Keys present: {', '.join(self.keys) or 'none'}."
