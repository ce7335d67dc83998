import ase.io
import numpy as np
import pytest
from ase.build import molecule

from data_lmdb import InputError, open_data, summarize


def line(name, residue, x=0.0, element="", location=" "):
    return f"HETATM    1 {name:4}{location}{residue:4}A   1    {x:8.3f}   0.000   0.000  1.00  0.00{element:>12}\n"


def read(tmp_path, text):
    (tmp_path / "a.pdb").write_text(text)
    return open_data(tmp_path / "a.pdb", require_labels=False)


@pytest.mark.parametrize(
    ("name", "residue", "element", "number"),
    [
        ("CA", "MET", "", 6),
        (" C12", "LIG", "", 6),
        (" NA", "ION", "", 11),
        (" SOD", "ION", "", 11),
        (" SE", "MSE", "", 34),
        ("CA", "CA", "", 20),
        ("CA", "MET", "CA", 20),
        ("HG21", "THR", "", 1),
        ("HG21", "LIG", "", 1),
        ("1HB", "ALA", "", 1),
        ("NE2", "HSD", "", 7),
        ("OH2", "TIP3", "", 8),
        ("CD", "NPRO", "", 6),
        ("SOD", "SOD", "", 11),
        ("Cl-", "Cl-", "", 17),
        (" NB", "HEM", "", 7),
        ("FE", "HEM", "", 26),
        ("BR1", "LIG", "", 35),
        (" D1", "DOD", "D", 1),
    ],
)
def test_an_atoms_element(tmp_path, name, residue, element, number):
    assert read(tmp_path, line(name, residue, element=element))[0].numbers.tolist() == [number]


@pytest.mark.parametrize(
    ("name", "residue"),
    [
        ("CA", "LIG"),
        ("CL1", "LIG"),
        (" CL1", "LIG"),
        ("MW", "SOL"),
        (" OM", "TIP4"),
        (" CO", "B12"),
        (" CA", "LIG"),
        ("", "LIG"),
    ],
)
def test_an_unclear_element_is_refused(tmp_path, name, residue):
    with pytest.raises(InputError, match="line 1: the element .* is unclear"):
        read(tmp_path, line(name, residue))


def test_one_alternative_location_is_kept_and_a_cube_of_one_angstrom_is_no_cell(tmp_path):
    text = "CRYST1    1.000    1.000    1.000  90.00  90.00  90.00 P 1           1\n" + line(" N", "SER")
    (structure,) = read(tmp_path, text + line(" CA", "SER", 1.4, location="A") + line(" CA", "SER", 1.5, location="B"))
    assert structure.positions[:, 0].tolist() == [0, 1.4] and not structure.pbc.any()


def test_models_that_ase_wrote_come_back(tmp_path):
    frames = [molecule("CH3Cl", cell=[[6, 0, 0], [1, 7, 0], [1, 2, 8]], pbc=True) for _ in range(2)]
    frames[1].rattle(0.1)
    ase.io.write(tmp_path / "a.pdb.gz", frames)
    for structure, atoms in zip(open_data(tmp_path / "a.pdb.gz", require_labels=False), frames, strict=True):
        assert structure.numbers.tolist() == atoms.numbers.tolist() and structure.pbc.all()
        np.testing.assert_allclose(structure.positions, atoms.positions, atol=1e-3)
        np.testing.assert_allclose(structure.cell, atoms.cell, atol=2e-3)


def test_dhfr_has_no_calcium_or_mercury(shared):
    summary = summarize(open_data(shared / "data" / "dhfr" / "dhfr.pdb", require_labels=False))
    waters = 7023  # the protein is C805 H1221 N216 O240 S7
    assert summary.elements == {"H": 1221 + 2 * waters, "C": 805, "N": 216, "O": 240 + waters, "S": 7}
