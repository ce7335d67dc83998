"""The charges that training starts from.

Energies and forces are the same if all charges change sign, and have no slope where all are zero. Starting from
electronegativities settles both.
"""

CHARGE_PER_UNIT = -0.4  # e; oxygen in water then starts at -0.33
NEUTRAL = 2.5  # about that of carbon

# Pauling's scale (Allred, J. Inorg. Nucl. Chem. 17, 215, 1961), rounded, from hydrogen on. Noble gases are neutral.
# fmt: off
PAULING = (
    2.2, NEUTRAL,
    1.0, 1.6, 2.0, 2.6, 3.0, 3.4, 4.0, NEUTRAL,
    0.9, 1.3, 1.6, 1.9, 2.2, 2.6, 3.2, NEUTRAL,
    0.8, 1.0, 1.4, 1.5, 1.6, 1.7, 1.6, 1.8, 1.9, 1.9, 1.9, 1.7, 1.8, 2.0, 2.2, 2.6, 3.0, NEUTRAL,
    0.8, 1.0, 1.2, 1.3, 1.6, 2.2, 1.9, 2.2, 2.3, 2.2, 1.9, 1.7, 1.8, 2.0, 2.1, 2.1, 2.7, NEUTRAL,
    0.8, 0.9, *[1.2] * 15, 1.3, 1.5, 2.4, 1.9, 2.2, 2.2, 2.3, 2.5, 2.0, 1.6, 1.9, 2.0, 2.0, 2.2, NEUTRAL,
    0.7, 0.9, *[1.3] * 15,
)
# fmt: on


def first_charge(atomic_number: int) -> float:
    """In e. A bead, or an element past the table, starts neutral."""
    if atomic_number > len(PAULING):
        return 0.0
    return CHARGE_PER_UNIT * (PAULING[atomic_number - 1] - NEUTRAL)
