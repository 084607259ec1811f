import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gapless as gl
from gapless import equivariant as eq
from gapless import jit
from gapless.kernels.contraction import cpu
from tests.backends import on_every_backend
from tests.oracle import assert_matches_items
from tests.products import (
    HAS_OLD_SIGNS,
    MODES,
    assert_near,
    assert_same_function,
    derivatives,
    in_mul_ir,
    o3,
    quick_e3nn,
    random_inputs,
)

SMALL = ("5x0e+3x1o", "0e+1o", "0e+1o+2e")
PER_SAMPLE = {"shared_weights": False}
EXTERNAL = {"internal_weights": False}


def pair(name, *arguments, dtype=torch.float64, layout="mul_ir", **options):
    with quick_e3nn(dtype):
        ours, theirs = getattr(eq, name)(*arguments, layout=layout, **options), getattr(o3, name)(*arguments, **options)
    return eq.TensorProduct.from_e3nn(theirs, layout) if HAS_OLD_SIGNS else ours, theirs


def in_mode(mode, weighted, u, v, w):
    """Three paths, two of which share an output. One output is never written."""
    v = u if mode.startswith("uu") else v
    w = {"uvu": u, "uvv": v, "uuu": u, "uvuv": u * v}.get(mode, w if weighted else 1)
    paths = [(1, 0, 0, mode, weighted), (0, 1, 2, mode, weighted, 0.5), (1, 1, 0, mode, weighted)]
    return f"{u}x0e+{u}x1o", f"{v}x1o+{v}x1o", f"{w}x2e+2x0e+{w}x1o", paths


@pytest.fixture(params=["immediates", "table"])
def coefficients(request, monkeypatch, backend):
    if backend != "cpu" and request.param == "table":
        pytest.skip("GPU kernels have no tables")
    monkeypatch.setattr(cpu, "BUDGET", 10**9 if request.param == "immediates" else 0)


@pytest.mark.parametrize(
    "mode, weights",
    [
        pytest.param(mode, weights, marks=() if weights == "each" or mode in ("uvw", "uvu") else pytest.mark.long)
        for mode in MODES
        for weights in ("shared", "each", "")
        if weights or mode != "uvw"
    ],
)
def test_each_mode_matches_e3nn_to_second_order(mode, weights, coefficients):
    ours, theirs = pair(
        "TensorProduct", *in_mode(mode, bool(weights), 9, 2, 11), shared_weights=weights != "each", **EXTERNAL
    )
    assert_same_function(ours, theirs, random_inputs(ours, 35), order=2 if weights != "shared" or "w" in mode else 1)


@st.composite
def products(draw):
    """Modes are mixed, so that paths see one block in different shapes."""
    muls = st.sampled_from([0, 1, 1, 2, 3, 8, 16, 16, 19, 32])
    irreps = st.lists(st.tuples(muls, st.tuples(st.integers(0, 3), st.sampled_from([1, -1]))), min_size=1, max_size=2)
    x, y, out, paths = eq.Irreps(draw(irreps)), eq.Irreps(draw(irreps)), [], []
    for _ in range(draw(st.integers(1, 4))):
        i, j = (draw(st.integers(0, len(side) - 1)) for side in (x, y))
        (u, a), (v, b) = x[i], y[j]
        mode = draw(st.sampled_from([m for m in MODES if u == v or not m.startswith("uu")]))
        entry = ({"uvu": u, "uvv": v, "uuu": u, "uvuv": u * v}.get(mode, draw(muls)), draw(st.sampled_from(a * b)))
        out += [entry] * (entry not in out)
        paths.append((i, j, out.index(entry), mode, "w" in mode or draw(st.booleans()) or not u * v))
    return str(x), str(y), str(eq.Irreps(out)), paths


@on_every_backend
@given(
    products(), st.booleans(), st.sampled_from(["mul_ir", "ir_mul"]), st.sampled_from([torch.float32, torch.float64])
)
@settings(max_examples=40)
def test_random_products_match_e3nn(product, shared, layout, dtype):
    ours, theirs = pair("TensorProduct", *product, dtype=dtype, layout=layout, shared_weights=shared, **EXTERNAL)
    inputs = random_inputs(ours, 3, dtype=dtype)
    if not ours.irreps_in1.dim or not ours.irreps_in2.dim or not ours.output_mask.any():  # e3nn fails on some of these
        assert_close(ours(*inputs), torch.zeros(3, ours.irreps_out.dim, dtype=dtype))
    else:
        assert_same_function(in_mul_ir(ours, ours), theirs, inputs)


@pytest.mark.parametrize("irrep", ["component", "norm", "none"])
@pytest.mark.parametrize("path", ["element", "path", "none"])
def test_normalisations_and_variances(irrep, path):
    options = {"in1_var": [2, 0.5], "in2_var": [3, 1], "out_var": [1, 2, 0.1]}
    for mode in MODES:
        options |= {"irrep_normalization": irrep, "path_normalization": path}
        ours, theirs = pair("TensorProduct", *in_mode(mode, True, 3, 2, 4), **options)
        assert [p[:5] + p[6:] for p in ours.instructions] == [p[:5] + p[6:] for p in theirs.instructions]
        assert_close([p.path_weight for p in ours.instructions], [p.path_weight for p in theirs.instructions])
        assert_close(ours.output_mask, theirs.output_mask)


@on_every_backend
@pytest.mark.parametrize(
    "name, arguments",
    [
        ("FullTensorProduct", ("2x1o+3x1o+0e", "16x2e+2x0o")),
        ("FullTensorProduct", ("16x1o+2x0e", "1o", ["1o", "0e", (2, 1)])),
        ("ElementwiseTensorProduct", ("5x0e+0x2e+20x1o", "17x1e+8x0o")),
        ("ElementwiseTensorProduct", ("4x1o", "4x1o", ["0e"])),
        ("FullyConnectedTensorProduct", ("0e+1o+2e", "0e+20x1o", "70x0e+3x1e+3x1o")),
        ("FullyConnectedTensorProduct", ("40x2e+0x0e+3x1o+2x2e", "1o", "2x1o+17x2e+5x1o")),
    ],
)
def test_named_products(name, arguments):
    ours, theirs = pair(name, *arguments)
    assert ours.irreps_out == theirs.irreps_out and ours.irreps_in2 == theirs.irreps_in2
    ours.load_state_dict(theirs.state_dict())
    assert_same_function(ours, theirs, random_inputs(ours, 4)[:2])


def test_channelwise_paths_are_sorted_by_output():
    tp = eq.ChannelwiseTensorProduct("8x0e+4x1o", "0e+1o", "0e+1o")
    assert str(tp.irreps_out) == "8x0e+4x0e+8x1o+4x1o"
    assert [path[:4] for path in tp.instructions] == [
        (0, 0, 0, "uvu"),
        (1, 1, 1, "uvu"),
        (0, 1, 2, "uvu"),
        (1, 0, 3, "uvu"),
    ]


@on_every_backend
def test_a_one_hot_operand():
    ours, theirs = pair("FullyConnectedTensorProduct", "9x0e+5x1o", "7x0e", "18x0e+5x1o", **EXTERNAL)
    x, _, weight = random_inputs(ours, 40)
    y = torch.eye(8, dtype=x.dtype)[torch.randint(8, (40,)), :7]
    assert_same_function(lambda x, w: ours(x, y, w), lambda x, w: theirs(x, y, w), [x, weight], order=2)
    assert_same_function(ours, theirs, [x, y, weight])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_equivariance_at_high_degrees(dtype):
    tp = eq.ChannelwiseTensorProduct("3x8e+2x1o", "5o", "4o+7o+6e", **PER_SAMPLE)
    x, y, weight = random_inputs(tp, 5, dtype=dtype)
    with quick_e3nn():
        angles = o3.rand_angles()
        a, b, c = (
            o3.Irreps(str(irreps)).D_from_angles(*angles, k=torch.tensor(1)).T.to(dtype)
            for irreps in (tp.irreps_in1, tp.irreps_in2, tp.irreps_out)
        )
    assert_near(tp(x @ a, y @ b, weight), tp(x, y, weight) @ c)


@on_every_backend
def test_third_derivatives():
    ours, theirs = pair("TensorProduct", "2x1o", "1o", "2x1e", [(0, 0, 0, "uvu", True)], **PER_SAMPLE)
    assert_same_function(ours, theirs, random_inputs(ours, 2), order=3)


@on_every_backend
@pytest.mark.parametrize(
    "leading", [[(), (), (1,)], [(2, 1), (3,), (2, 3)], [(0,), (1,), (0,)], [(2, 0, 3)] * 3], ids=str
)
def test_leading_dims_broadcast(leading):
    ours, theirs = pair("FullyConnectedTensorProduct", *SMALL, **PER_SAMPLE)
    inputs = [random_inputs(ours, *shape)[n] for n, shape in enumerate(leading)]
    assert_same_function(ours, theirs, inputs)


@on_every_backend
def test_non_contiguous_operands_and_lists_of_weights():
    ours, theirs = pair("FullyConnectedTensorProduct", *SMALL, compile_right=True, **PER_SAMPLE)
    x, y, weight = random_inputs(ours, 6)
    views = x.T.contiguous().T, y[:1].expand(6, -1), torch.cat([weight, weight], 1)[:, : weight.size(1)]
    assert_near(ours(*views), theirs(*views))
    assert_close(list(ours.weight_views(weight)), list(theirs.weight_views(weight)))
    assert_near(ours(x, y, list(ours.weight_views(weight))), theirs(x, y, weight))
    assert_near(ours.right(y, weight), theirs.right(y, weight))


def test_from_e3nn_keeps_parameters_keys_and_the_modules_own_coefficients():
    theirs = o3.FullyConnectedTensorProduct("3x1o+2x0e", "1o+2e", "2x1e+2x1o", compile_right=True)
    state = copy.deepcopy(theirs.state_dict())
    state["_compiled_main_left_right._w3j_1_1_1"] *= -1  # as in a checkpoint from another version
    before, inputs = eq.TensorProduct.from_e3nn(theirs), random_inputs(theirs, 4, dtype=torch.float32)[:2]
    fresh = eq.FullyConnectedTensorProduct("3x1o+2x0e", "1o+2e", "2x1e+2x1o")
    assert before.weight is theirs.weight and list(before.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict(state)
    before.load_state_dict(state)
    fresh.load_state_dict({key: x for key, x in state.items() if "main_right" not in key})
    for ours in (before, fresh, eq.TensorProduct.from_e3nn(theirs)):
        assert_near(ours(*inputs), theirs(*inputs))


def test_copies_pickles_and_dtypes():
    tp = eq.FullyConnectedTensorProduct(*SMALL)
    x, y, _ = random_inputs(tp, 4, dtype=torch.float32)
    for twin in (copy.deepcopy(tp), pickle.loads(pickle.dumps(tp))):
        assert twin.weight is not tp.weight and torch.equal(twin(x, y), tp(x, y))
    with torch.autocast("cpu"):
        assert_close(tp(x, y.bfloat16()), tp(x, y.bfloat16().float()))
    assert_near(copy.deepcopy(tp).bfloat16()(x.bfloat16(), y.bfloat16()).float(), tp(x, y), 3e-2)
    assert copy.deepcopy(tp).to("meta")(x.to("meta"), y.to("meta")).shape == tp(x, y).shape
    theirs = pair("FullyConnectedTensorProduct", *SMALL)[1]
    assert_near(tp.double()(x.double(), y.double()), theirs(x.double(), y.double(), tp.weight))
    with pytest.raises(RuntimeError, match="stock e3nn"):
        torch.jit.script(tp)


@pytest.mark.slow
def test_compile_and_export():
    tp = eq.FullyConnectedTensorProduct(*SMALL).double()
    compiled = torch.compile(tp, fullgraph=True, dynamic=True)
    for samples in (5, 9):
        with torch.compiler.set_stance("fail_on_recompile" if samples > 5 else "default"):
            inputs = [x.requires_grad_() for x in random_inputs(tp, samples)[:2]]
            grads = [torch.autograd.grad(f(*inputs).square().sum(), [*inputs, tp.weight]) for f in (compiled, tp)]
        assert_close(*grads)
    torch.export.save(torch.export.export(tp, tuple(inputs)), file := io.BytesIO())
    assert_close(torch.export.load(file).module()(*inputs), tp(*inputs))


@pytest.mark.parametrize("mode", MODES)
def test_function_transforms(mode):
    tp = pair("TensorProduct", *in_mode(mode, True, 3, 2, 4))[0]
    x, y, weight = random_inputs(tp, 4)
    assert_near(torch.func.vmap(tp)(x, y), tp(x, y))
    leaves = [t.requires_grad_() for t in (x, y, weight)]
    found = torch.func.grad(lambda *inputs: tp(*inputs).square().sum(), (0, 1, 2))(*leaves)
    assert_close(found, torch.autograd.grad(tp(*leaves).square().sum(), leaves))


def test_ragged_batches():
    tp, linear = eq.FullyConnectedTensorProduct(*SMALL).double(), eq.Linear(SMALL[0], "2x0e+2x1o+2e").double()
    items, y = [torch.randn(n, 14, dtype=torch.float64) for n in (3, 0, 5)], torch.randn(4, dtype=torch.float64)
    assert_matches_items(lambda x: tp(x, x[..., :4]) + tp(x, y), items)
    assert_matches_items(linear, items)
    assert isinstance(tp(gl.pack(items), y), gl.RaggedTensor)


def test_forces_leave_out_the_weights_gradient_and_batches_share_kernels():
    tp = eq.FullyConnectedTensorProduct("3x1o", "1o", "6x2e").double()
    x, y, _ = random_inputs(tp, 4)
    torch.autograd.grad(tp(x.requires_grad_(), y).sum(), x)
    before = len(jit.loaded_kernels())
    x, y, _ = random_inputs(tp, 300)
    torch.autograd.grad(tp.requires_grad_(False)(x.requires_grad_(), y).sum(), x)
    assert len(jit.loaded_kernels()) == before


@pytest.mark.parametrize("count", [1, 3])
def test_any_threads_repeat_bit_for_bit(threads, count):
    threads(count)
    ours, theirs = pair("FullyConnectedTensorProduct", *SMALL, **EXTERNAL)
    inputs = random_inputs(ours, 2000)
    assert_close(derivatives(ours, inputs, 1), derivatives(ours, inputs, 1), rtol=0, atol=0)
    assert_same_function(ours, theirs, inputs)


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        (("2x1q", "0e", "0e", []), {}, "irreps_in1: can't read '2x1q'"),
        (("1o", "1o", "1o", [(0, 0, 0, "uuu", False)]), {}, r"selection rules let 1o x 1o give \[0e, 1e, 2e\]"),
        (("1o", "1o", "3e", [(0, 0, 0, "uuu", False)]), {}, "selection rules"),
        (("2x0e", "0e", "3x0e", [(0, 0, 0, "uvu", True)]), {}, "multiplicity of 2 in irreps_out"),
        (("2x0e", "0e", "2x0e", [(0, 0, 0, "uuu", True)]), {}, "multiplicity of 2 in irreps_in2"),
        (("0e", "0e", "0e", [(0, 1, 0, "uuu", True)]), {}, "irreps_in2 has 1 entries"),
        (("0e", "0e", "0e", [(0, 0, 0, "uvw", False)]), {}, "needs weights"),
        (("0e", "0e", "0e", [(0, 0, 0, "abc", True)]), {}, "mode must be"),
        (("0e", "0e", "0e", [(0, 0, 0)]), {}, "instruction 0"),
        (("0e", "0e", "0e", [(0, 0, 0, "uuu", True, -1)]), {}, "not negative"),
        (("0e", "0e", "0e", []), {"in2_var": [1, 1]}, "in2_var"),
        (("0e", "0e", "0e", []), {"layout": "rows"}, "layout"),
        (("0e", "0e", "0e", []), {"internal_weights": True, **PER_SAMPLE}, "internal"),
    ],
)
def test_bad_descriptions(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        eq.TensorProduct(*arguments, **options)


def test_bad_operands():
    tp = eq.FullyConnectedTensorProduct(*SMALL, **PER_SAMPLE)
    x, y, w = random_inputs(tp, 4)
    for inputs, error, message in [
        ((x[:, 1:], y, w), ValueError, r"x must have shape \(..., 14\) for 5x0e\+3x1o"),
        ((x, y[0, 0], w), ValueError, "y must have shape"),
        ((x, y, w[:, 1:]), ValueError, f"weight must have shape .*{tp.weight_numel}"),
        ((x, y, w[0]), ValueError, "per sample"),
        ((x, y), ValueError, "no internal weights"),
        ((x, y[:3], w), ValueError, r"y is \(3, 4\)"),
        ((x, y.float(), w), TypeError, "y is torch.float32"),
        ((x.long(), y.long(), w.long()), TypeError, "floating"),
    ]:
        with pytest.raises(error, match=message):
            tp(*inputs)


@pytest.mark.parametrize("library, use", [(o3, eq.TensorProduct.from_e3nn), (o3, eq.Convolution), (eq, eq.Convolution)])
def test_a_subclasss_own_forward_is_not_dropped_in_silence(library, use):
    class Doubled(library.FullTensorProduct):
        def forward(self, x, y):
            return 2 * super().forward(x, y)

    with quick_e3nn(), pytest.warns(UserWarning, match="Doubled are used, and its own forward"):
        use(Doubled("0e", "1o"))
