"""Real potentials against their stock selves. `make test-potentials` runs each in an environment that has it."""

import copy
import functools
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gapless as gl
from tests.products import HAS_OLD_SIGNS, assert_near, default_dtype, o3, quick_e3nn

pytestmark = pytest.mark.slow
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def needs(package):
    if package == "sevenn" and HAS_OLD_SIGNS:  # the other packages' environments see the one that `make bench` installs
        pytest.skip("sevenn needs e3nn 0.5 or later")
    return pytest.importorskip(package, reason=f"{package} is not installed; see `make test-potentials`")


def crystal():
    from ase.build import bulk

    atoms = bulk("NaCl", "rocksalt", a=5.2, cubic=True).repeat((2, 1, 1))
    atoms.rattle(0.15, seed=1)
    return atoms


class Widths(TorchDispatchMode):
    """Of the tensors that have a row for each edge."""

    def __init__(self, edges):
        super().__init__()
        self.edges, self.found = edges, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.shape[:1] == (self.edges,):
            self.found.add(out.numel() // self.edges)
        return out


def assert_same_potential(stock, evaluate, edges, tolerance):
    """`evaluate(model)` gives the energy, forces and stress, differentiable by the parameters."""

    def results(model):
        found = evaluate(model.train())
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter.numel()]
        loss = sum(x.square().mean() for x in found)
        return [*found, *torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)]

    model, expected = copy.deepcopy(stock), results(stock)
    state = copy.deepcopy(model.state_dict())
    assert list(gl.accelerate(model).state_dict()) == list(state)
    model.load_state_dict(state)
    torch.save(gl.accelerate(model), file := io.BytesIO())
    loaded, restored = (torch.load(io.BytesIO(file.getvalue()), weights_only=False) for _ in range(2))
    assert gl.restore(restored).state_dict().keys() == state.keys()
    torch.save(restored, file := io.BytesIO())
    assert b"gapless" not in file.getvalue()
    for twin in (model, copy.deepcopy(model), loaded, restored):
        for ours, theirs in zip(results(twin), expected, strict=True):
            assert_near(ours, theirs, tolerance)
    products = [m for m in stock.modules() if hasattr(m, "irreps_in2") and not getattr(m, "shared_weights", True)]
    for twin, stores_messages in ((stock, True), (model, False), (restored, True)):
        with Widths(edges) as widths:
            evaluate(twin)
        assert (max(product.irreps_out.dim for product in products) in widths.found) == stores_messages


def tolerance_for(dtype):
    return 2e-4 if dtype == torch.float32 else 1e-10  # rounding grows through five layers and two derivatives


def cast(dtype, module, inputs, data):
    if type(module).__name__ == "OnehotEmbedding":
        for key in (module.key_x, module.key_output, module.key_additional_output):
            if key in data and data[key].is_floating_point():
                data[key] = data[key].to(dtype)


def test_a_sevennet_convolution_with_no_edges_and_a_second_report():
    needs("sevenn")
    from sevenn.nn.convolution import IrrepsConvolution

    irreps, report = o3.Irreps("2x0e+2x1o"), gl.AccelerateReport()
    with quick_e3nn(torch.float32):
        layer = IrrepsConvolution(irreps, o3.Irreps("0e+1o"), irreps, [3], torch.tanh, lazy_layer_instantiate=False)
    graph = {layer.key_x: torch.randn(2, 8), layer.key_edge_idx: torch.zeros(2, 0, dtype=torch.int64)}
    graph |= {layer.key_filter: torch.zeros(0, 4), layer.key_weight_input: torch.zeros(0, 3)}
    gl.accelerate(gl.accelerate(layer), report=report)
    assert torch.equal(layer(graph)[layer.key_x], torch.zeros(2, layer.convolution.irreps_out.dim))
    assert "convolution is one kernel" in str(report)


@DTYPES
def test_the_pretrained_sevennet(dtype):
    needs("sevenn")
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.calculator import SevenNetCalculator
    from sevenn.train.dataload import unlabeled_atoms_to_graph

    calculator = SevenNetCalculator("7net-0", device="cpu")
    graph = AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(crystal(), calculator.cutoff))
    graph = graph.apply(lambda x: x.to(dtype) if x.is_floating_point() else x)

    def evaluate(model):
        with default_dtype(dtype):
            out = model(graph.clone())
        return [out[name] for name in ("inferred_total_energy", "inferred_force", "inferred_stress")]

    for module in calculator.model.modules():  # its one-hot embedding is always fp32
        module.register_forward_hook(functools.partial(cast, dtype))
    assert_same_potential(calculator.model.to(dtype), evaluate, graph.edge_index.size(1), tolerance_for(dtype))


def test_the_dynamics_example_conserves_energy(tmp_path):
    needs("sevenn")
    example = Path(__file__).parents[2] / "examples" / "molecular_dynamics.py"
    command = [sys.executable, example, tmp_path / "plot.png", "--cells=1", "--steps=30", "--stock-steps=1"]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert float(words[words.index("within") + 1]) < 0.01 * float(words[-1]) and (tmp_path / "plot.png").exists()


def mace_model(hidden, first, second, kind="ScaleShiftMACE", **options):
    import numpy as np
    from e3nn import o3
    from mace import modules

    heads = len(options.get("heads", [None]))
    usual = dict(  # noqa: C408
        r_max=4.5, num_bessel=8, num_polynomial_cutoff=5, max_ell=3, num_interactions=2, num_elements=3,
        interaction_cls_first=modules.interaction_classes[first], interaction_cls=modules.interaction_classes[second],
        hidden_irreps=o3.Irreps(hidden), MLP_irreps=o3.Irreps("16x0e"), gate=torch.nn.functional.silu,
        atomic_energies=np.linspace(0, -0.05, 3 * heads).reshape(heads, 3), avg_num_neighbors=8.0,
        atomic_numbers=[1, 11, 17], correlation=3,
    )  # fmt: skip
    if kind == "ScaleShiftMACE":
        usual |= {"atomic_inter_scale": [1.5, 0.7][:heads], "atomic_inter_shift": [0.01, -0.02][:heads]}
    return getattr(modules, kind)(**usual | options)


def mace_batch(atoms):
    from mace import data, tools

    graph = data.AtomicData.from_config(data.config_from_atoms(atoms), tools.AtomicNumberTable([1, 11, 17]), cutoff=4.5)
    return next(iter(tools.torch_geometric.dataloader.DataLoader([graph])))


@pytest.mark.parametrize(
    "dtype, hidden, first, second",
    [
        (torch.float32, "32x0e+32x1o", "RealAgnosticInteractionBlock", "RealAgnosticResidualInteractionBlock"),
        (
            torch.float64,
            "6x0e+6x1o+6x2e",
            "RealAgnosticDensityInteractionBlock",
            "RealAgnosticAttResidualInteractionBlock",
        ),
    ],
    ids=str,
)
def test_mace(dtype, hidden, first, second):
    needs("mace")
    with default_dtype(dtype):
        batch = mace_batch(crystal())

        def evaluate(model):
            out = model(batch.clone().to_dict(), training=True, compute_stress=True)
            return [out[name] for name in ("energy", "forces", "stress")]

        assert_same_potential(
            mace_model(hidden, first, second), evaluate, batch.edge_index.size(1), tolerance_for(dtype)
        )


def nequip_model(dtype, features, **options):
    from nequip.model import NequIPGNNModel
    from nequip.utils.global_state import set_global_state

    set_global_state()
    return NequIPGNNModel(
        seed=0, model_dtype=str(dtype).removeprefix("torch."), type_names=["Na", "Cl"], r_max=4.5, num_layers=3,
        l_max=2, parity=True, num_features=features, radial_mlp_depth=2, radial_mlp_width=64,
        **{"avg_num_neighbors": 8.0} | options,
    )  # fmt: skip


def nequip_graph(atoms):
    from nequip.data import from_ase
    from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform

    types = ChemicalSpeciesToAtomTypeMapper(["Na", "Cl"], {"Na": "Na", "Cl": "Cl"})
    return NeighborListTransform(r_max=4.5)(types(from_ase(atoms)))


@DTYPES
def test_nequip(dtype):
    needs("nequip")
    with default_dtype(torch.float64):
        model, graph = nequip_model(dtype, 20), nequip_graph(crystal())

        def evaluate(model):
            out = model({name: x.clone() for name, x in graph.items()})
            return [out[name] for name in ("total_energy", "forces", "stress")]

        assert_same_potential(model, evaluate, graph["edge_index"].size(1), tolerance_for(dtype))
