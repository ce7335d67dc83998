"""What a model takes from the shapes of its training data, and what it then refuses."""

import json
from dataclasses import replace

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from tiny_runs import SMALL, log_of, write_labelled

import range_e3
from data_lmdb import InputError, Structure, collate, find_pairs
from range_e3.model.build import assemble
from range_e3.training.data.survey import Survey, calibrate
from range_e3.training.progress.activity import block_activity

WHOLE_BLOCKS = [
    {"reach": "inf"},
    {"range_variant": "paper"},
    {"periodic_encoding": True},
    {"long_range": "ewald"},
    {"long_range": "p3m", "mesh_cutoff": 9.0},
]


def water(**box):
    atoms = molecule("H2O", **box)
    atoms.rattle(0.05)
    return atoms


def pair(distance):
    return water() + Atoms("OH2", water().positions + [distance, 0, 0])


def ice():
    return water(cell=[2.9, 3.1, 3.0], pbc=True).repeat(2)


def slab(pbc):
    atoms = ice()
    return Atoms(atoms.numbers, atoms.positions, cell=[5.8, 6.2, 20], pbc=pbc)


def fitted(structures, **options):
    """A model as training begins with it."""
    calibration = calibrate(Survey([Structure.from_atoms(atoms) for atoms in structures], 3.0))
    return assemble(range_e3.ModelConfig(**SMALL | options), calibration, "float64")


def energy(model, atoms):
    return range_e3.Calculator(model).get_potential_energy(atoms)


@pytest.mark.parametrize(
    ("structures", "reach", "encoding", "encode_molecules"),
    [
        ([water(), water(cell=[9, 9, 9], pbc=True)], 4.5, True, True),
        ([water(), pair(2.8)], 4.5, True, False),
        ([water(), Atoms("H2", [[0, 0, 0], [5, 0, 0]])], 15, True, False),
        ([Atoms("H2", [[0, 0, 0], [15, 0, 0]], cell=[20] * 3, pbc=True)], 15, True, False),
        ([Atoms("H2", [[0, 0, 0], [5, 0, 0]], cell=[12] * 3, pbc=True)], 15, False, False),  # that reach joins images
        ([water(), ice()], 4.5, False, False),
        ([molecule("NaCl")], 4.5, True, False),  # its bonds could outreach the cutoff
    ],
)
def test_the_defaults_follow_the_training_data(structures, reach, encoding, encode_molecules, tmp_path):
    range_e3.save(model := fitted(structures), tmp_path / "model.safetensors")
    loaded = range_e3.load(tmp_path)
    assert (loaded.config.reach, loaded.config.encoding) == (reach, encoding)
    assert loaded.config.encode_molecules == encode_molecules
    assert (loaded.config, loaded.calibration.domain) == (model.config, model.calibration.domain)


@pytest.mark.parametrize("options", WHOLE_BLOCKS, ids=str)
def test_a_block_that_couples_the_whole_structure_refuses_kinds_that_it_has_not_seen(options):
    on_molecules, on_both = fitted([water()], **options), fitted([water(), ice()], **options)
    assert np.isfinite([energy(on_molecules, pair(2.8)), energy(on_both, water()), energy(on_both, ice())]).all()
    for model, atoms, message in (
        (on_molecules, pair(30), "fragments 30.0 Å apart.*only connected structures"),
        (on_molecules, water(cell=[6, 6, 6], pbc=True), "a molecule with 3 periodic directions|size of its cell"),
        (on_both, water(cell=[6, 6, 6], pbc=True), "a molecule with 3 periodic directions"),
        (on_both, slab([1, 1, 0]), "a slab with 2 periodic directions"),
        (on_both, slab(True), "a slab with 3 periodic directions|size of its cell"),
    ):
        for refuses in (
            lambda: energy(model, atoms),  # noqa: B023
            lambda: model(collate([Structure.from_atoms(atoms)])),  # noqa: B023
            lambda: model.check(Structure.from_atoms(atoms), "It"),  # noqa: B023
        ):
            with pytest.raises(InputError, match=f"({message}).*use the default masters"):
                refuses()


@pytest.mark.parametrize("options", WHOLE_BLOCKS, ids=str)
def test_a_block_that_sees_the_cell_refuses_a_supercell_but_not_a_barostat(options):
    model, strained, double = fitted([ice()], **options), ice(), ice().repeat((2, 1, 1))
    strained.set_cell(strained.cell * 0.95, scale_atoms=True)
    assert np.isfinite(energy(model, strained))
    if "reach" in options or "range_variant" in options:
        assert energy(model, double) == pytest.approx(2 * energy(model, ice()), abs=1e-10)
    else:
        with pytest.raises(InputError, match="depends on the cell, and has seen 5.8 to 5.8|6.0 to 6.0"):
            energy(model, double)


def test_the_mesh_must_reach_every_atom(build):
    block = bulk("C", "diamond", a=3.57, cubic=True).repeat(5)
    with pytest.raises(InputError, match=r"\d+ of its atoms have no point of the \[3, 3, 3\] mesh.*\[5, 5, 5\]"):
        energy(build(long_range="p3m"), block)


@pytest.mark.parametrize("long_range", ["ewald", "p3m"])
def test_nearly_equal_principal_moments_are_refused(build, long_range):
    model = build(long_range=long_range)
    for name, rattle, refused in (
        ("CH4", 1e-6, True),
        ("C6H6", 1e-5, True),
        ("CH4", 0.05, False),
        ("CO2", 1e-3, False),
    ):
        atoms = molecule(name)
        atoms.rattle(rattle)
        if refused:
            with pytest.raises(InputError, match="principal moments are nearly equal"):
                energy(model, atoms)
        else:
            assert np.isfinite(energy(model, atoms))


def test_an_encoding_that_has_seen_no_endless_fragment_says_so():
    model, wire = fitted([water()]), Atoms("O2", [[0, 0, 0], [1.4, 0.3, 0]], cell=[2.8, 20, 20], pbc=True)
    with pytest.warns(UserWarning, match="has seen only molecules"):
        energy(model, wire)
    with pytest.raises(InputError, match="a molecule beside a wire"):
        energy(model, wire + Atoms("H", [[0, -1.45, 0]]))


def test_a_model_of_dimers_refuses_a_box_whose_images_are_within_its_long_reach():
    model, boxed = fitted([pair(5)]), pair(5)
    boxed.pbc, boxed.cell = True, [21, 21, 21]
    assert energy(model, boxed) == pytest.approx(energy(model, pair(5)), abs=1e-10)
    for side in (18, 12):  # linked to its image, and joined to it
        boxed.cell = [side] * 3
        with pytest.raises(InputError, match="images lie within the masters' reach of 15 Å"):
            energy(model, boxed)
        assert np.isfinite(energy(fitted([boxed]), boxed))


@pytest.mark.parametrize("options", WHOLE_BLOCKS, ids=str)
def test_an_isolated_atom_is_never_refused_for_its_shape(options):
    assert np.isfinite(energy(fitted([ice()], **options), Atoms("O")))


def test_pairs_of_a_shorter_cutoff_are_found_again(build):
    model, batch = build(long_range="none"), collate([Structure.from_atoms(molecule("CH3CH2OH"))])
    assert model(replace(batch, pairs=find_pairs(batch, 2.0))).energy == model(batch).energy


def test_md_stops_where_the_structure_leaves_the_domain(run, tmp_path):
    range_e3.save(fitted([water()], reach="inf"), tmp_path / "model.safetensors")
    atoms = pair(4)
    atoms.set_velocities([[-1, 0, 0]] * 3 + [[1, 0, 0]] * 3)
    ase.io.write(tmp_path / "start.xyz", atoms)
    status, _, error = run("md", tmp_path, tmp_path / "start.xyz", "--out", tmp_path / "md", "--ensemble", "nve")
    assert status == 1 and "At step" in error and "Å apart" in error
    assert len(ase.io.read(tmp_path / "md/blown-up.xyz", ":")) > 1


def test_a_warm_start_on_wider_gaps_widens_the_reach_and_the_domain(train, trained, tmp_path):
    dimers = write_labelled(tmp_path / "dimers.xyz", [pair(6) for _ in range(6)])
    for out, flags in (("fitted", []), ("given", ["--model.reach", 7])):
        assert (
            train("--train.warm_start", trained, "--data.valid_fraction", 0.2, *flags, source=dimers, out=out)[0] == 0
        )
    before, fitted, given = (range_e3.load(path) for path in (trained, tmp_path / "fitted", tmp_path / "given"))
    assert (before.config.reach, given.config.reach) == (4.5, 7) and fitted.config.reach > 16
    assert "reach is inf, but the trained" in train("--train.warm_start", trained, "--model.reach", "inf", out="inf")[2]
    assert 5.5 < fitted.calibration.domain.largest_gap < 6


def test_an_infinite_reach_is_typed_as_inf_and_stored_as_plain_json(train, run, tmp_path):
    assert train("--model.reach", "inf")[0] == 0
    printed = run("inspect", tmp_path / "run", "--json")[1]
    assert json.loads(printed, parse_constant=pytest.fail)["config"]["reach"] == "inf"
    assert range_e3.load(tmp_path / "run").long_range.reach == float("inf")
    assert "finished already" in run("train", "--config", tmp_path / "run/config.yaml")[2]
    assert "model.reach was inf, not None" in train()[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reach": 5.2}, "at least 1.1 cutoffs, 5.5 Å"),
        ({"reach": float("nan")}, "reach is nan"),
        ({"reach": 8, "size_gate": True}, "size_gate=True looks at the whole structure"),
        ({"encode_molecules": True, "cutoff": 2.0}, "a cutoff of 2.5 Å for these elements"),
    ],
)
def test_options_that_cannot_add_up_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        range_e3.build_model([6], **options)


@pytest.mark.parametrize(("before", "after"), [("smooth", "paper"), ("paper", "smooth")])
def test_a_change_of_variant_on_a_models_config_gives_that_variant(build, tmp_path, before, after):
    range_e3.save(build(range_variant=before), tmp_path / "model.safetensors")
    expected = build(range_variant=after)
    for config in (build(range_variant=before).config, range_e3.load(tmp_path).config):
        changed = build(**replace(config, range_variant=after).effective())
        assert energy(changed, pair(9)) == energy(expected, pair(9))
    assert replace(config, range_variant="paper", residual=True).residual


def test_the_log_shows_each_block_and_master_alive(trained):
    last = log_of(trained)[-1]
    assert last["updates"].keys() == last["master_shares"].keys() == {"0", "1"}
    assert min(last["updates"].values()) > 1e-2
    assert (
        np.shape(list(last["master_shares"].values())) == (2, 2) and np.min([*last["master_shares"].values()]) > 0.009
    )


def test_a_block_that_adds_a_constant_is_logged_as_silent(build):
    model, data = build(direct_path=False), [Structure.from_atoms(molecule("CH3OH"))]
    model.long_range.blocks["0"].atom_norm.weight.data.zero_()
    updates = block_activity(model, data)["updates"]
    assert updates["0"] < 1e-12 and updates["1"] > 1e-2
