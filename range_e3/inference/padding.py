"""Fill a list of pairs up to one of few lengths, so that a few recordings serve a whole simulation."""

from dataclasses import dataclass, replace
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

from data_lmdb import Batch, Fragments, Pairs


@dataclass(frozen=True, eq=False)
class PaddedPairs(Pairs):
    """Real pairs, and others that are too long to add anything."""

    beyond: Tensor  # [pairs, 1] Å, added on each axis; zero for a real pair

    def vectors(self, batch: Batch) -> Tensor:
        return super().vectors(batch) + self.beyond

    def rolled(self) -> "PaddedPairs":
        """The same pairs, each one place further down the list."""
        columns = {name: getattr(self, name).roll(1, dims=0) for name in ("first", "second", "shift", "beyond")}
        return replace(self, **columns)


def padded(pairs: Pairs, atom: int, cutoff: float, least_step: int) -> PaddedPairs:
    """`pairs` and their links, filled up with pairs of `atom` and itself that are longer than `cutoff` (Å)."""
    filled = _filled(pairs, padded_length(len(pairs), least_step), atom, cutoff)
    return replace(filled, fragments=_pad_links(pairs.fragments, atom), molecules=_pad_links(pairs.molecules, atom))


def padded_length(count: int, least_step: int) -> int:
    """`count`, rounded up in steps of 3 to 6%, or of `least_step` if that is more."""
    step = max(least_step, _power_of_two_above(count) // 32)
    return step * ceil(count / step)


def _pad_links(fragments: Fragments | None, atom: int) -> Fragments | None:
    if fragments is None or fragments.links is None:
        return fragments
    links = fragments.links
    length = max(64, _power_of_two_above(len(links.pairs)))  # links are cheap, and their number changes quickly
    unit = pad(links.unit, (0, length - len(links.pairs)), value=1.0)
    pairs = _filled(links.pairs, length, atom, fragments.reach)
    return replace(fragments, links=replace(links, pairs=pairs, unit=unit))


def _filled(pairs: Pairs, length: int, atom: int, radius: float) -> PaddedPairs:
    missing = length - len(pairs)
    beyond = torch.zeros(length, 1, dtype=torch.float64, device=pairs.first.device)
    beyond[len(pairs) :].fill_(0.6 * radius)  # on each of three axes, so 0.6 √3 = 1.04 radii in all
    first, second = pad(pairs.first, (0, missing), value=atom), pad(pairs.second, (0, missing), value=atom)
    return PaddedPairs(first, second, pad(pairs.shift, (0, 0, 0, missing)), beyond)


def _power_of_two_above(count: int) -> int:
    return 2 ** count.bit_length()
