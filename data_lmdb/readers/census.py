"""Which keys and labels have turned up so far, so that no label is lost without a word."""

from collections.abc import Iterable

from data_lmdb.errors import InputError
from data_lmdb.options import ReadOptions
from data_lmdb.readers.frame import Frame
from data_lmdb.readers.labels import LABELS, label_keys, lookalike_keys, named_key, wanted_labels


class Census:
    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.structures = 0
        self.labelled = False
        self.keys: dict[str, None] = {}  # an ordered set
        self.found: set[str] = set()
        self.lookalikes: set[str] = set()  # labels that were absent from a frame with a key like them

    def add(self, frame: Frame, require_labels: bool) -> None:
        self.structures += 1
        self.keys |= dict.fromkeys([*frame.info, *frame.arrays])
        wanted, unclear = wanted_labels(frame, self.options), {}
        for label in LABELS:
            if label_keys(label, frame, self.options):
                self.found.add(label)
                self.labelled |= label in wanted
            elif label in wanted and (keys := lookalike_keys(label, frame)):
                self.lookalikes.add(label)
                if getattr(self.options, f"{label}_key") is None:
                    unclear[label] = keys[0]
        if unclear and require_labels:
            flags = " ".join(f"--{label}-key {key}" for label, key in unclear.items())
            raise InputError(
                f"no {' or '.join(unclear)} under a usual name. {self._present()} If those are the labels, give "
                f"{flags}; to go without a label, give `none` as its key."
            )

    def merge(self, other: "Census") -> None:
        self.structures += other.structures
        self.labelled |= other.labelled
        self.keys |= other.keys
        self.found |= other.found
        self.lookalikes |= other.lookalikes

    def check_named_keys(self, among: Iterable[str]) -> None:
        for label in sorted(set(among) - self.found):
            if key := named_key(label, self.options):
                raise InputError(f"no structure has {label} under {key!r}. {self._present()} Correct --{label}-key.")

    def check_not_empty(self, require_labels: bool) -> None:
        if not self.structures:
            raise InputError("the file holds no structures. Check that it was written completely.")
        if require_labels and not self.labelled:
            raise InputError(
                f"no structure has an energy, forces or a stress. {self._present()} "
                "Name the labels with --energy-key and --forces-key."
            )

    def _present(self) -> str:
        return f"Keys present: {', '.join(self.keys) or 'none'}."
