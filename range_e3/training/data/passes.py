"""Passes over the data before training. Each rank looks at its own share, and a pass can stop and go on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

from pydantic import TypeAdapter
from tqdm import tqdm

from data_lmdb import InputError, Structure
from range_e3.runs.ranks import ALONE, Ranks
from range_e3.runs.signals import Interrupted


class Tally(Protocol):
    """What a pass has found so far. It is a dataclass whose fields JSON can hold."""

    def merge(self, other: Self) -> None:
        """Add what was found in the structures that follow."""


T = TypeVar("T", bound=Tally)


@dataclass
class Record:
    """The tallies of a run's passes as JSON values, by the name of the pass."""

    key: str = ""
    """It changes with anything that the tallies depend on."""
    finished: dict[str, Any] = field(default_factory=dict)
    stopped: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """For each rank, the "tally" of the structures of its share that it has "seen"."""


class Passes:
    """Those that these `ranks` make. What the `record` holds is not done again, and what is done enters it."""

    def __init__(self, ranks: Ranks = ALONE, record: Record | None = None) -> None:
        self.ranks = ranks
        self.record = record or Record()

    def run(self, name: str, data: Sequence[Structure], empty: T, add: Callable[[T, int, Structure], None]) -> T:
        """The tally of all `data`, from an `empty` one and `add(tally, index, structure)`. No two share a `name`.

        If `add` refuses some structures, every rank raises the error of the first.
        """
        kind = TypeAdapter(type(empty))
        if name not in self.record.finished:
            share = _Share(empty, self.ranks.share(len(data)))
            stopped = self.record.stopped.pop(name, [])
            if len(stopped) == self.ranks.size:  # another number of ranks has other shares
                share.tally = kind.validate_python(stopped[self.ranks.rank]["tally"])
                share.seen = stopped[self.ranks.rank]["seen"]
            try:
                self._survey(share, data, add)
            except Interrupted:
                so_far = {"tally": kind.dump_python(share.tally, mode="json"), "seen": share.seen}
                self.record.stopped[name] = self.ranks.gather(so_far)
                raise
            whole, *others = self.ranks.on_each(share.result)
            for other in others:
                whole.merge(other)
            self.record.finished[name] = kind.dump_python(whole, mode="json")
        return kind.validate_python(self.record.finished[name])

    def any(self, name: str, data: Sequence[Structure], holds: Callable[[Structure], bool]) -> bool:
        """Whether a condition `holds` for some structure. `name` and `data` are as for `run`."""

        def add(tally: _Found, _: int, structure: Structure) -> None:
            tally.found = tally.found or bool(holds(structure))

        return self.run(name, data, _Found(), add).found

    def _survey(self, share: "_Share", data: Sequence[Structure], add: Callable[[T, int, Structure], None]) -> None:
        hidden = None if self.ranks.leads else True  # None shows the bar on a terminal only
        with tqdm(
            desc="Surveying", initial=share.seen, total=len(share.indices), leave=False, disable=hidden, delay=2
        ) as bar:
            for _ in self.ranks.interruptible(share.advance(data, add)):
                bar.update()


@dataclass
class _Share:
    """One rank's part of a pass."""

    tally: Any
    indices: range
    seen: int = 0
    error: InputError | None = None  # held back until all ranks have finished, so that none waits in vain

    def advance(self, data: Sequence[Structure], add: Callable[[Any, int, Structure], None]) -> Iterator[None]:
        """Pauses after each structure."""
        for index in self.indices[self.seen :]:
            try:
                add(self.tally, index, data[index])
            except InputError as error:
                self.error = error
                return
            self.seen += 1
            yield

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.tally


@dataclass
class _Found:
    found: bool = False

    def merge(self, other: "_Found") -> None:
        self.found = self.found or other.found
