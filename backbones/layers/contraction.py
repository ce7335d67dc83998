"""MACE's symmetric contraction: every equivariant polynomial of an atom's basis A, up to the correlation order."""

from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from e3nn.o3 import Irrep
from torch import Tensor, nn

from backbones.kernels.formula import Block, Rows
from backbones.kernels.kernel import Kernel
from backbones.layers.coupling import clebsch_gordan, couple, coupled_degrees


class Product(NamedTuple):
    """A_l1, or (A_l1 ⊗ A_l2)_inner, or ((A_l1 ⊗ A_l2)_inner ⊗ A_l3)_degree."""

    factors: tuple[int, ...]
    inner: int
    degree: int


def product_values(product: Product, basis: list[np.ndarray]) -> np.ndarray:  # each [2 l + 1, points]
    value = basis[product.factors[0]]
    for l, coupled in zip(product.factors[1:], (product.inner, product.degree), strict=False):
        value = np.einsum("ijk,in,jn->kn", clebsch_gordan(len(value) // 2, l, coupled), value, basis[l])
    return value


@cache
def independent_products(edge_degree: int, correlation: int, degree: int) -> tuple[Product, ...]:
    """A basis of the polynomials of one degree, with parity (-1)^degree. Model files rely on its order.

    Equal factors commute, so many couplings repeat others or vanish. Those with a low inner degree are the cheapest
    to compute, and are kept first.
    """
    degrees = range(edge_degree + 1)
    pairs = [(pair, l) for pair in combinations_with_replacement(degrees, 2) for l in coupled_degrees(*pair)]
    candidates = [Product((degree,), degree, degree)] if degree <= edge_degree else []
    candidates += [Product(pair, l, degree) for pair, l in pairs if l == degree]
    candidates += [
        Product((*pair, last), l, degree)
        for pair, l in sorted(pairs, key=lambda entry: entry[1])
        for last in degrees
        if degree in coupled_degrees(l, last)
    ]
    candidates = [p for p in candidates if len(p.factors) <= correlation and sum(p.factors) % 2 == degree % 2]

    # Polynomials are independent exactly when their values at enough random points are.
    generator = np.random.default_rng(0)
    basis = [generator.normal(size=(2 * l + 1, 2 * len(candidates))) for l in degrees]
    kept: list[Product] = []
    span: list[np.ndarray] = []
    for product in candidates:
        rest = product_values(product, basis).ravel()
        for direction in span:
            rest = rest - (rest @ direction) * direction
        if np.linalg.norm(rest) > 1e-6:
            kept.append(product)
            span.append(rest / np.linalg.norm(rest))
    return tuple(kept)


@dataclass(frozen=True)
class ContractionFormula:
    """One row is one atom; its element picks the weights."""

    products: tuple[Product, ...]
    sources: tuple[int, ...]
    targets: tuple[int, ...]

    def __call__(self, rows: Rows) -> None:
        weights = rows.read("weights", (len(self.products),), at="species")
        basis = {l: rows.read(f"basis_{l}", (2 * l + 1,)) for l in self.sources}

        @cache
        def head(factors: tuple[int, ...], inner: int) -> Block:
            return basis[inner] if len(factors) == 1 else couple(rows, basis[factors[0]], basis[factors[1]], inner)

        # Products that end in the same coupling are weighted and summed first, and coupled once.
        groups: dict[tuple[int, tuple[int, ...], int], list[int]] = {}
        for number, (factors, inner, degree) in enumerate(self.products):
            groups.setdefault((inner, factors[2:], degree), []).append(number)
        totals: dict[int, Block] = dict.fromkeys(self.targets, 0)
        for (inner, last, degree), numbers in sorted(groups.items()):
            mixed = sum(weights[number] * head(self.products[number].factors[:2], inner) for number in numbers)
            totals[degree] = totals[degree] + (couple(rows, mixed, basis[last[0]], degree) if last else mixed)
        for degree in self.targets:
            rows.add(f"message_{degree}", totals[degree][:, None])


class SymmetricContraction(nn.Module):
    def __init__(self, elements: int, channels: int, edge_degree: int, correlation: int, hidden_degree: int) -> None:
        super().__init__()
        self.products = tuple(
            product for l in range(hidden_degree + 1) for product in independent_products(edge_degree, correlation, l)
        )
        sources = tuple(sorted({l for product in self.products for l in product.factors}))
        targets = tuple(sorted({product.degree for product in self.products}))
        self.sources = [Irrep(l, (-1) ** l) for l in sources]
        self.targets = [Irrep(l, (-1) ** l) for l in targets]
        # As in MACE, a weight starts smaller the more products share its order and degree.
        kinds = [(len(product.factors), product.degree) for product in self.products]
        counts = torch.tensor([kinds.count(kind) for kind in kinds])
        self.weight = nn.Parameter(torch.randn(elements, len(kinds), channels) / counts[:, None])
        self.kernel = Kernel(ContractionFormula(self.products, sources, targets), channels)

    def forward(
        self,
        basis: dict[Irrep, Tensor],  # each [atoms, 2 l + 1, channels]
        species: Tensor,  # [atoms]
    ) -> dict[Irrep, Tensor]:  # each [atoms, 2 l + 1, channels]
        sources = {f"basis_{irrep.l}": basis[irrep] for irrep in self.sources}
        results = self.kernel(weights=self.weight, species=species, **sources)
        return {irrep: results[f"message_{irrep.l}"] for irrep in self.targets}
