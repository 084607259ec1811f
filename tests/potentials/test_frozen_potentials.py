"""Frozen potentials against their stock selves, in their calculators and in ours. See `make test-potentials`."""

import copy
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import gapless as gl
from tests.potentials.test_potentials import crystal, mace_model, needs, nequip_graph, nequip_model
from tests.products import assert_near, default_dtype

pytestmark = pytest.mark.slow
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-7}


def structures():
    """A skewed crystal with a close pair, a slab, a molecule, and an atom with no neighbour."""
    skewed, slab, molecule = crystal(), crystal(), crystal()[:5]
    skewed.set_cell(skewed.cell + np.array([[0, 0, 0], [1, 0, 0], [0.5, -1, 0]]), scale_atoms=True)
    skewed.set_distance(0, 1, 1.1, fix=0)
    slab.pbc[2], slab.cell[2, 2] = False, 30
    molecule.pbc, molecule.cell = False, None
    return [skewed, slab, molecule, molecule[:1]]


def frozen(model):
    report = gl.FreezeReport()
    return gl.freeze(model, report=report), report


def results_of(calculator, atoms):
    calculator.calculate(atoms)
    return dict(calculator.results)


def assert_same_results(found, expected, tolerance, names):
    for name in names:
        size = np.nanmax(np.abs(expected[name]), initial=0)
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance * size + 1e-12, err_msg=name)


def assert_same_in_calculators(model, calculator_of, dtype, head=None):
    fast, report = frozen(model)
    stock, theirs, ours = calculator_of(model), calculator_of(fast), gl.md.Calculator(model, head)
    for atoms in structures():
        expected, found = results_of(stock, atoms), results_of(theirs, atoms)
        assert found.keys() == expected.keys()
        assert_same_results(found, expected, TOLERANCES[dtype], expected)
        names = ["energy", "energies", "forces", *["stress"] * bool(atoms.pbc.all())]
        assert_same_results(results_of(ours, atoms), expected, TOLERANCES[dtype], names)
    assert report.program_calls == len(structures()) and not report.eager_calls


def assert_same_outputs(found, expected, dtype, names):
    for name in names:
        if expected[name] is None:
            assert found[name] is None
        else:
            assert_near(found[name], expected[name].detach(), TOLERANCES[dtype])


def sevennet_calculator(model, **options):
    from sevenn.calculator import SevenNetCalculator

    file_type = "checkpoint" if isinstance(model, str) else "model_instance"
    return SevenNetCalculator(model, file_type, "cpu", compute_atomic_virial=True, **options)


@pytest.mark.parametrize(
    "name, modal", [("7net-0", None), ("7net-0_22may2024", None), ("7net-l3i5", None), ("7net-mf-0", "R2SCAN")]
)
def test_pretrained_sevennets(name, modal):
    needs("sevenn")
    model = sevennet_calculator(name, modal=modal).model
    assert_same_in_calculators(model, lambda model: sevennet_calculator(model, modal=modal), torch.float32, modal)
    if modal:
        with pytest.raises(ValueError, match="choose the model's head from 'R2SCAN', 'PBE', not None"):
            gl.md.Calculator(model)


def test_the_manuals_samples():
    needs("sevenn")
    page, names = (Path(__file__).parents[2] / "docs" / "potentials.md").read_text(), {}
    exec("\n".join(re.findall(r"```py\n(?!import lammps)(.*?)```", page, re.S)), names)
    copper = names["structures"][0]
    assert names["converged"] == [True, True] and (4 * copper.get_volume()) ** (1 / 3) == pytest.approx(3.63, abs=0.03)


def test_a_batch_of_a_new_sevennet_with_a_deep_readout():
    needs("sevenn")
    from sevenn import _const, util
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.model_build import build_E3_equivariant_model
    from sevenn.train.dataload import unlabeled_atoms_to_graph
    from torch_geometric.data import Batch

    config = _const.DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | util.chemical_species_preprocess(["Na", "Cl"])
    config |= {"channel": 6, "lmax": 2, "readout_as_fcn": True, "shift": -2.0, "scale": 3.0, "conv_denominator": 9.0}
    config |= {"readout_fcn_activation": "relu", "readout_fcn_hidden_neurons": [30, 7]}
    model = build_E3_equivariant_model(config).eval()
    graphs = [AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(atoms, model.cutoff)) for atoms in structures()]
    fast, report = frozen(model)
    expected, found = (each(Batch.from_data_list(graphs)) for each in (model, fast))
    names = ["inferred_total_energy", "atomic_energy", "inferred_force", "inferred_stress", "x"]
    assert_same_outputs(found, expected, torch.float32, names)
    assert report.program_calls == 1


MACES = {
    "plain": (torch.float32, "20x0e+20x1o", "", "Residual", {}),
    "density": (
        torch.float64,
        "6x0e+6x1o+6x2e",
        "Density",
        "DensityResidual",
        {"pair_repulsion": True, "distance_transform": "Agnesi", "heads": ["pbe", "scan"], "num_interactions": 3},
    ),
    "nonlinear": (
        torch.float32,
        "8x0e+8x1o",
        "ResidualNonLinear",
        "ResidualNonLinear",
        {"apply_cutoff": False, "use_agnostic_product": True, "use_last_readout_only": True, "max_ell": 2},
    ),
    "invariant": (torch.float64, "8x0e", "Residual", "Residual", {"correlation": 2, "use_reduced_cg": False}),
}


def mace_of(name, **more):
    dtype, hidden, first, second, options = MACES[name]
    with default_dtype(dtype):
        blocks = (f"RealAgnostic{kind}InteractionBlock" for kind in (first, second))
        return mace_model(hidden, *blocks, **options | more), dtype


def mace_calculator(model, dtype, head=None):
    from mace.calculators import MACECalculator

    return MACECalculator(models=[model], device="cpu", default_dtype=str(dtype).removeprefix("torch."), head=head)


def mace_batch(model, dtype):
    """Of all structures, with the heads in turn."""
    from mace import data, tools

    table, heads = tools.AtomicNumberTable(model.atomic_numbers.tolist()), model.heads
    configs = [data.config_from_atoms(x, head_name=heads[n % len(heads)]) for n, x in enumerate(structures())]
    with default_dtype(dtype):
        graphs = [data.AtomicData.from_config(config, table, float(model.r_max), heads=heads) for config in configs]
    return tools.torch_geometric.Batch.from_data_list(graphs).to_dict()


@pytest.mark.parametrize("name", MACES)
def test_maces(name):
    needs("mace")
    model, dtype = mace_of(name)
    head = model.heads[-1]
    assert_same_in_calculators(model, lambda model: mace_calculator(model, dtype, head), dtype, head)


@pytest.mark.parametrize("kind", ["MACE", "ScaleShiftMACE"])
def test_all_of_a_maces_outputs_for_a_batch(kind):
    needs("mace")
    model, dtype = mace_of("density", kind=kind, num_interactions=2)
    fast, report = frozen(model)
    for options in ({}, {"compute_force": False}, {"compute_virials": True}, {"compute_stress": True}):
        with default_dtype(dtype):
            expected, found = (each(mace_batch(model, dtype), **options) for each in (model, fast))
        assert found.keys() == expected.keys()
        assert_same_outputs(found, expected, dtype, expected)
    assert report.program_calls == 4


def test_a_frozen_mace_follows_its_weights_and_leaves_the_rest_to_the_stock_code():
    needs("mace")
    model, dtype = mace_of("plain")
    (fast, report), atoms = frozen(gl.accelerate(copy.deepcopy(model))), crystal()
    expected = results_of(mace_calculator(model, dtype), atoms)
    torch.save(fast, file := io.BytesIO())
    for twin in (copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False), gl.freeze(fast)):
        assert_same_results(results_of(mace_calculator(twin, dtype), atoms), expected, 1e-4, ["forces"])
        assert twin.forward._report.program_calls == 1

    small = atoms[:3]
    assert np.allclose(*(mace_calculator(each, dtype).get_hessian(small) for each in (fast, model)), atol=1e-5)
    small.set_distance(0, 1, 0.1)
    assert_same_results(*(results_of(mace_calculator(each, dtype), small) for each in (fast, model)), 1e-4, ["forces"])
    assert [reason[:14] for _, reason in report.eager_calls] == ["the call asks ", "atoms 0 and 1 "]

    fast.readouts[0].linear.weight.data.mul_(2)
    model.readouts[0].linear.weight.data.mul_(2)
    for each in (torch.float32, torch.float64):  # the calculator converts the model
        found, expected = (results_of(mace_calculator(twin, each), atoms) for twin in (fast, model))
        assert_same_results(found, expected, TOLERANCES[each], ["forces"])
    assert report.program_calls == 2
    with pytest.raises(ValueError, match="no int8 form"):
        gl.freeze(model, int8=True)


def test_what_has_no_kernel_is_only_accelerated():
    needs("mace")
    attentive = mace_model("4x0e", "RealAgnosticInteractionBlock", "RealAgnosticAttResidualInteractionBlock")
    hooked, changed = (mace_of("invariant")[0].float() for _ in range(2))
    hooked.readouts[0].register_forward_hook(lambda *args: args[2] ** 2)
    changed.scale_shift.__class__ = type("Squared", (type(changed.scale_shift),), {"forward": lambda _, x, __: x * x})
    for model, reason in ((attentive, "no kernel for its RealAgnosticAtt"), (hooked, "a hook"), (changed, "moves by")):
        with pytest.warns(gl.SlowPathWarning, match=reason):
            fast = gl.freeze(model)
        found, expected = (results_of(mace_calculator(each, torch.float32), crystal()) for each in (fast, model))
        assert_same_results(found, expected, 1e-4, ["forces"])
        with pytest.raises(ValueError, match=f"can't run this model.*{reason}"):
            gl.md.Calculator(model)


def nequip_calculator(model):
    from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
    from nequip.integrations.ase import NequIPCalculator

    types = ChemicalSpeciesToAtomTypeMapper(["Na", "Cl"], {"Na": "Na", "Cl": "Cl"})
    return NequIPCalculator(model.eval(), "cpu", transforms=[types, NeighborListTransform(r_max=4.5)])


NEQUIP_OPTIONS = {
    "per_edge_type_cutoff": {"Na": {"Na": 4.1, "Cl": 3.7}},
    "avg_num_neighbors": {"Na": 8.0, "Cl": 12.0},
    "per_type_energy_scales": {"Na": 2.0, "Cl": 0.5},
    "per_type_energy_shifts": {"Na": -1.0, "Cl": -3.0},
    "pair_potential": {"_target_": "nequip.nn.pair_potential.ZBL", "units": "metal", "chemical_species": ["Na", "Cl"]},
    "readout_mlp_hidden_layers_depth": 1,
    "convnet_resnet": True,
}


@pytest.mark.parametrize("dtype, options", [(torch.float32, {}), (torch.float64, NEQUIP_OPTIONS)], ids=["fp32", "all"])
def test_nequips(dtype, options):
    needs("nequip")
    from nequip.data import AtomicDataDict

    with default_dtype(torch.float64):
        model = nequip_model(dtype, 20, **options)
        assert_same_in_calculators(model, nequip_calculator, dtype)
        batch = AtomicDataDict.batched_from_list([nequip_graph(atoms) for atoms in structures()[:2]])
        found, expected = gl.freeze(model, example=(batch,))(batch), model(batch)
    names = ["total_energy", "atomic_energy", "forces", "stress", "virial", "node_features"]
    assert_same_outputs(found, expected, dtype, names)
