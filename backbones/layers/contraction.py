"""MACE's symmetric contraction: every equivariant polynomial of an atom's basis A, up to the correlation order."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from e3nn.o3 import Irrep
from torch import Tensor, nn

from backbones.kernels import Block, Kernel, Rows
from backbones.layers.coupling import clebsch_gordan, couple, coupled_degrees, natural_irrep


class Product(NamedTuple):
    """A_l1, or (A_l1 ⊗ A_l2)_inner, or ((A_l1 ⊗ A_l2)_inner ⊗ A_l3)_degree, each within one channel."""

    factors: tuple[int, ...]  # their degrees
    inner: int  # the degree of its head: the first two factors, or the only one
    degree: int


def product_values(
    product: Product,
    basis: list[np.ndarray],  # A_l for each degree, [2 l + 1, points]
) -> np.ndarray:  # [2 degree + 1, points]
    """The product's value at some points, in NumPy."""
    value = basis[product.factors[0]]
    for l, coupled in zip(product.factors[1:], (product.inner, product.degree), strict=False):
        value = np.einsum("ijk,in,jn->kn", clebsch_gordan(len(value) // 2, l, coupled), value, basis[l])
    return value


@cache
def independent_products(edge_degree: int, correlation: int, degree: int) -> tuple[Product, ...]:
    """A basis of the polynomials in A_0 to A_edge_degree that have this degree, and at most `correlation` factors.

    Equal factors commute, so many couplings repeat others or vanish. Model files rely on the order of those kept.
    """
    candidates = [
        product
        for product in _all_products(edge_degree, degree)
        if len(product.factors) <= correlation and sum(product.factors) % 2 == degree % 2  # parity (-1)^degree
    ]
    # Polynomials are independent exactly when their values at enough random points are. This is Gram-Schmidt on those.
    generator = np.random.default_rng(0)
    basis = [generator.normal(size=(2 * l + 1, 2 * len(candidates))) for l in range(edge_degree + 1)]
    kept: list[Product] = []
    directions: list[np.ndarray] = []
    for product in candidates:
        rest = product_values(product, basis).ravel()
        for direction in directions:
            rest = rest - (rest @ direction) * direction
        if np.linalg.norm(rest) > 1e-6:
            kept.append(product)
            directions.append(rest / np.linalg.norm(rest))
    return tuple(kept)


def _all_products(edge_degree: int, degree: int) -> list[Product]:
    """Of one, two and three factors. Those with a low inner degree are the cheapest to compute, and come first."""
    degrees = range(edge_degree + 1)
    heads = []
    for factors in combinations_with_replacement(degrees, 2):
        heads += [Product(factors, inner, inner) for inner in coupled_degrees(*factors)]

    products = [Product((degree,), degree, degree)] if degree <= edge_degree else []
    products += [head for head in heads if head.degree == degree]
    for head in sorted(heads, key=lambda head: head.inner):
        for last in degrees:
            if degree in coupled_degrees(head.inner, last):
                products.append(Product((*head.factors, last), head.inner, degree))
    return products


@dataclass(frozen=True)
class ContractionFormula:
    """The formula of `SymmetricContraction`. One row is one atom, and its element picks the weights."""

    products: tuple[Product, ...]
    sources: tuple[int, ...]  # the degrees of A that it reads
    targets: tuple[int, ...]  # the degrees that it writes

    def __call__(self, rows: Rows) -> None:
        weights = rows.read("weights", (len(self.products),), at="species")
        basis = {l: rows.read(f"basis_{l}", (2 * l + 1,)) for l in self.sources}

        @cache
        def head(factors: tuple[int, ...], inner: int) -> Block:
            if len(factors) == 1:
                return basis[inner]
            return couple(rows, basis[factors[0]], basis[factors[1]], inner)

        # Products that end in the same coupling are weighted and summed first, and coupled once.
        groups: dict[tuple[int, tuple[int, ...], int], list[int]] = defaultdict(list)
        for number, (factors, inner, degree) in enumerate(self.products):
            groups[inner, factors[2:], degree].append(number)
        messages: dict[int, Block] = dict.fromkeys(self.targets, 0)
        for (inner, third_factor, degree), numbers in sorted(groups.items()):
            term = sum(weights[number] * head(self.products[number].factors[:2], inner) for number in numbers)
            if third_factor:
                term = couple(rows, term, basis[third_factor[0]], degree)
            messages[degree] = messages[degree] + term
        for degree in self.targets:
            rows.add(f"message_{degree}", messages[degree][:, None])


class SymmetricContraction(nn.Module):
    """m_i^(L) = Σ_p w_z(i),p B_p(A_i) in each channel, over the `independent_products` B_p of degree L.

    Args:
        elements: Each has weights of its own.
        channels: Of A and of m.
        edge_degree: The highest degree of A.
        correlation: The most factors in a product, 1 to 3.
        hidden_degree: The highest L.
    """

    def __init__(self, elements: int, channels: int, edge_degree: int, correlation: int, hidden_degree: int) -> None:
        super().__init__()
        self.products: tuple[Product, ...] = ()
        for degree in range(hidden_degree + 1):
            self.products += independent_products(edge_degree, correlation, degree)
        sources = sorted({l for product in self.products for l in product.factors})
        targets = sorted({product.degree for product in self.products})
        self.sources, self.targets = list(map(natural_irrep, sources)), list(map(natural_irrep, targets))
        # As in MACE, a weight starts smaller the more products share its order and degree.
        kinds = [(len(product.factors), product.degree) for product in self.products]
        counts = Counter(kinds)
        divisors = torch.tensor([counts[kind] for kind in kinds])
        self.weight = nn.Parameter(torch.randn(elements, len(self.products), channels) / divisors[:, None])
        formula = ContractionFormula(self.products, tuple(sources), tuple(targets))
        self.kernel = Kernel(formula, channels, unsorted="species")

    def forward(
        self,
        basis: dict[Irrep, Tensor],  # each [atoms, 2 l + 1, channels]
        species: Tensor,  # [atoms]
    ) -> dict[Irrep, Tensor]:  # each [atoms, 2 l + 1, channels]
        sources = {f"basis_{irrep.l}": basis[irrep] for irrep in self.sources}
        results = self.kernel(weights=self.weight, species=species, **sources)
        return {irrep: results[f"message_{irrep.l}"] for irrep in self.targets}
