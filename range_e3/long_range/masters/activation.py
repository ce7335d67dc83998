"""The nonlinearity of both halves of an exchange."""

from dataclasses import dataclass

from torch import Tensor, nn

from backbones.kernels import Block, Kernel, Rows


def soft_root(rows: Rows, x: Block) -> Block:
    """γ(x) = x / (1 + x²)^¼. It is linear near zero and grows as a root, so it never saturates and never explodes."""
    inverse_length = rows.apply("rsqrt", x * x + 1)
    return x * inverse_length * rows.apply("rsqrt", inverse_length)


@dataclass(frozen=True)
class ActivationFormula:
    """That of `Activation`. A row is an atom or a fragment, and holds `shape` values in each channel."""

    shape: tuple[int, ...]
    direct_path: bool

    def __call__(self, rows: Rows) -> None:
        activated = rows.silu(rows.read("normalised", (*self.shape, 1)))
        if self.direct_path:
            activated = activated + soft_root(rows, rows.read("source", (*self.shape, 1)))
        rows.add("activated", activated)


class Activation(nn.Module):
    """σ(normalised) + γ(source) for rows of `shape` × `channels` values. Without `direct_path`, only the first term.

    Training can silence the first term for good, by a norm's gain near zero or by a large constant before the norm.
    It cannot close the direct path through γ.
    """

    def __init__(self, shape: tuple[int, ...], channels: int, direct_path: bool) -> None:
        super().__init__()
        self.kernel = Kernel(ActivationFormula(shape, direct_path), channels)

    def forward(self, normalised: Tensor, source: Tensor) -> Tensor:  # [rows, *shape, channels] all
        return self.kernel(normalised=normalised, source=source)["activated"]
