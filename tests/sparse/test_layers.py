import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless import jit
from gapless.sparse import SparseConv2d, SparseLinear
from tests.backends import on_every_backend
from tests.oracle import assert_matches_items, randn
from tests.pruned import assert_matches_dense, compacted, with_zeros

DENSITIES = pytest.mark.parametrize("density", [0.1, 0.45, 0.9])  # compact; stored dense and run either way; run dense


def pair(density=0.1, inputs=200, outputs=150, dtype=torch.float64, **options):
    dense = with_zeros(nn.Linear(inputs, outputs, dtype=dtype, **options), density)
    return SparseLinear.from_dense(dense), dense


def launches():
    return sum(k.launches for k in jit.loaded_kernels() if k.name.startswith("sparse_product"))


@pytest.mark.parametrize("density", [0, 0.1, 0.45, 0.9, 1])
@pytest.mark.parametrize("leading", [(), (0,), (1,), (2, 0), (3, 5), (2, 3, 50)], ids=str)
def test_any_leading_dims(density, leading):
    assert_matches_dense(*pair(density), torch.randn(*leading, 200, dtype=torch.float64))


@torch.no_grad()
@DENSITIES
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_repeated_inference_follows_every_change_to_the_call(density, kind):
    dense = with_zeros(nn.Linear(48, 40) if kind == "linear" else nn.Conv2d(48, 40, 3, padding=1), density)
    layer = (SparseLinear if kind == "linear" else SparseConv2d).from_dense(dense)
    x = torch.randn(2, 48, 48, 48)[: 1 + (kind != "linear"), : 1 if kind == "linear" else 48]

    def check(x):
        for _ in range(2):
            assert_close(layer(x), dense(x), rtol=1e-4, atol=1e-4)

    for view in (x, x.mT, x.contiguous(memory_format=torch.channels_last), x[:, :, :1], x[0]):
        check(view)
    for bias in (torch.randn(40), torch.randn(80)[::2], None):
        layer.bias = dense.bias = bias if bias is None else nn.Parameter(bias)
        check(x)
    layer.weight_values.data, dense.weight.data = layer.weight_values * 2, dense.weight * 2
    check(x)
    with pytest.raises((TypeError, RuntimeError), match="type"):
        layer(x.double())


def test_non_contiguous_inputs_and_no_bias():
    x = torch.randn(400, 400, dtype=torch.float64)
    for view in (
        x[:70, :200],
        x.T[:70, :200],
        x[::9, ::2],
        x[:1, ::2],
        x[0, :200].expand(9, -1),
        x.view(8, 100, 200).transpose(0, 1),
    ):
        assert_matches_dense(*pair(bias=False), view)


def test_the_cost_model_picks_sparse_only_where_it_pays():
    for density, tokens, sparse in [(0.1, 1, True), (0.1, 512, True), (0.5, 1, False), (0.9, 512, False)]:
        layer, before = pair(density, 768, 768, torch.float32)[0], launches()
        layer(torch.randn(tokens, 768))
        assert (launches() > before) == sparse


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("inputs, outputs", [(3, 2), (200, 48), (77, 101)])
def test_a_mostly_full_layer_on_few_tokens(inputs, outputs, activation):
    dense = with_zeros(nn.Linear(inputs, outputs), 0.6).requires_grad_(False)
    layer, after = SparseLinear.from_dense(dense, activation), F.gelu if activation else torch.clone
    for tokens in (0, 1, 2, 7, 64, 65):
        x = torch.randn(tokens, inputs + 1)[:, 1:]
        assert_close(layer(x), after(dense(x)))


def test_training_builds_nothing_dense():
    layer, dense = pair(0.05, 2048, 2048, torch.float32)  # well above the scratch memory, which follows L2's size
    x = torch.randn(8, 2048, requires_grad=True)
    assert layer.weight_values.shape == (dense.weight.count_nonzero(), 1)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        layer(x).sum().backward()
    assert (
        max(event.cpu_memory_usage for event in profile.events() if event.name == "aten::empty")
        < dense.weight.nbytes / 2
    )


@DENSITIES
@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda p: torch.optim.SGD(p, 0.1, 0.9), torch.optim.RMSprop])
def test_optimisers_keep_the_pattern(density, make):
    layer, dense = pair(density)
    optimiser = make(layer.parameters())
    for _ in range(3):
        layer(torch.randn(40, 200, dtype=torch.float64)).square().mean().backward()
        optimiser.step()
        with torch.no_grad():  # as samplers and private training do
            layer.weight_values.add_(torch.randn_like(layer.weight_values), alpha=1e-3)
    assert torch.equal(layer.weight != 0, dense.weight != 0) and not torch.equal(layer.weight, dense.weight)
    assert_matches_dense(layer, layer.to_dense(), torch.randn(1, 200, dtype=torch.float64))


@DENSITIES
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_change_to_the_values_is_hidden(density, mode):
    layer, dense = pair(density)
    x = torch.randn(70, 200, dtype=torch.float64)

    def assign(m):
        m.weight.data = m.weight.data * 3

    def scale(m):
        m.weight *= 2

    for change in (
        assign,
        scale,
        lambda m: next(m.parameters()).data.mul_(-1),
        lambda m: m.weight.data.clamp_(max=0.2),
        lambda m: m.weight[3:9].T[::2].mul_(5),
        lambda m: m.weight.unbind()[4].zero_(),
        lambda m: m.weight.chunk(3)[1].neg_(),
        lambda m: m.weight.__setitem__((slice(None), 7), 0),
        lambda m: torch.mul(m.weight, 0.5, out=m.weight),
    ):
        with mode():
            layer(x)
            change(layer), change(dense)
            assert_close(layer(x), dense(x))


def test_a_write_to_a_pruned_weight_raises_and_changes_nothing():
    layer, dense = pair()
    with pytest.raises(ValueError, match="pruned weights"):
        nn.init.normal_(layer.weight)
    with pytest.raises(ValueError, match="pruned weights"):
        layer.weight.data[0] += 1
    with pytest.raises(AttributeError, match="load_state_dict"):
        layer.weight = nn.Parameter(dense.weight * 2)
    assert_close(layer.weight, dense.weight)


@DENSITIES
def test_the_weight_reads_as_a_dense_tensor(density):
    layer, dense = pair(density)
    for read in (
        lambda m, x: x @ m.weight.T,
        lambda m, x: F.linear(x, m.weight) + m.weight.square().sum(),
        lambda m, x: torch.cat([F.linear(x, part) for part in m.weight.split([20, 130])], 1),
        lambda m, x: torch.utils.checkpoint.checkpoint(F.linear, x, m.weight, use_reentrant=False),
        lambda m, x: F.linear(gl.pack([x, x[:2]]), m.weight).values(),
        lambda m, x: (gl.pack([x, x[:2]]) @ m.weight.T).values(),
    ):
        assert_matches_dense(layer, dense, torch.randn(5, 200, dtype=torch.float64), call=read)
    assert (layer.weight.detach().numpy() == dense.weight.detach().numpy()).all()
    assert layer.weight.tolist() == dense.weight.tolist() and "tensor(" in repr(layer.weight)
    assert_close(pickle.loads(pickle.dumps(layer.weight)), dense.weight)
    with torch.inference_mode():
        assert_close(layer.weight.float(), dense.weight.float())
    layer.weight.requires_grad = False
    assert not layer.weight_values.requires_grad


@DENSITIES
def test_state_dict_has_the_stock_form_and_takes_any_pattern(density):
    (layer, dense), other = pair(density), pair(0.2)[1]
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert_close(layer.state_dict(), dense.state_dict())
    values = layer.weight_values
    layer.load_state_dict({name: 2 * x for name, x in dense.state_dict().items()})
    assert layer.weight_values is values and torch.equal(layer.weight, 2 * dense.weight)
    for target in (layer, SparseLinear(200, 150, dtype=torch.float64)):
        target.load_state_dict(other.state_dict())
        assert len(target.weight_values) == other.weight.count_nonzero()
        assert_matches_dense(target, other, torch.randn(9, 200, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict(nn.Linear(3, 150).state_dict())
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight", "bias"]


@DENSITIES
def test_copies_and_conversions(density):
    layer, dense = pair(density)
    x, file = torch.randn(40, 200, dtype=torch.float64), io.BytesIO()
    layer(x)
    torch.save(layer, file)
    twins = [copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False), layer.to_dense()]
    layer.reset_parameters()
    assert torch.equal(layer.weight != 0, dense.weight != 0) and type(twins[2]) is nn.Linear
    for twin in twins:
        assert_matches_dense(twin, dense, x)
        assert_close(twin.to(torch.bfloat16)(x.bfloat16()).double(), dense(x), rtol=0.02, atol=0.02)


def test_a_layer_made_in_inference_mode_trains():
    dense = with_zeros(nn.Linear(60, 50), 0.5)
    with torch.inference_mode():
        layer = SparseLinear.from_dense(dense)
        layer(torch.randn(90, 60))
    assert_matches_dense(layer, dense, torch.randn(90, 60))


def test_from_csr():
    dense = pair()[1]
    layer = SparseLinear.from_csr(dense.weight.detach().to_sparse_csr(), dense.bias)
    assert_matches_dense(layer, dense, torch.randn(9, 200, dtype=torch.float64))
    wild = torch.sparse_csr_tensor([0, 1], [7], [1.0], (1, 3), check_invariants=False)
    with pytest.raises(ValueError, match="column index 7 is out of range for 3 columns"):
        SparseLinear.from_csr(wild)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_activation(dtype):
    dense, x = pair(dtype=dtype)[1], torch.randn(70, 200, dtype=dtype)
    layer = SparseLinear.from_dense(dense, activation="gelu")
    assert_matches_dense(layer, dense, x, call=lambda m, x: m(x) if m is layer else F.gelu(m(x)))
    assert_close(layer.to_dense()(x), layer(x))
    with pytest.raises(ValueError, match="no activation 'tanh'"):
        SparseLinear.from_dense(dense, activation="tanh")


def test_ragged_batches_stay_packed():
    layer, dense = pair()
    assert_matches_items(layer, randn([3, 0, 40], 200), alone=dense)
    assert_matches_items(lambda x: layer(x.transpose(0, 1)), randn([3, 9], 2, 200), batch_dim=1)
    with torch.no_grad(), pytest.raises(ValueError, match="across the items"):
        layer(gl.pack(randn([200] * 200)).transpose(0, 1))


def test_autocast():
    (layer, dense), x = pair(dtype=torch.float32), torch.randn(70, 200)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
        assert_matches_dense(layer, dense, x, rtol=0.02, atol=0.1)


def test_function_transforms():
    (layer, dense), x = pair(0.45), torch.randn(3, 200, dtype=torch.float64)
    assert_close(torch.vmap(torch.func.jacrev(layer))(x), torch.vmap(torch.func.jacrev(dense))(x))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_compiles_to_one_graph_for_all_token_counts(compiler):
    dense = nn.Sequential(pair(0.1, 30, 40)[1], nn.ReLU(), pair(0.5, 40, 20)[1])
    sparse = compacted(copy.deepcopy(dense))
    compiled = torch.compile(sparse, fullgraph=True, dynamic=True, backend=compiler)
    before = launches()
    for tokens in (7, 90):
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 7 else "default"):
            x = torch.randn(tokens, 30, dtype=torch.float64)
            assert_matches_dense(sparse, dense, x, call=lambda m, x: compiled(x) if m is sparse else m(x))
    assert launches() > before


@pytest.mark.slow
def test_compiles_and_exports_convolutions_ragged_batches_and_attention():
    conv, x = with_zeros(nn.Conv2d(6, 8, 3, 2, 1)), torch.randn(2, 6, 9, 9)
    sparse, options = SparseConv2d.from_dense(conv), {"fullgraph": True, "backend": "aot_eager"}
    compiled = torch.compile(sparse, **options)
    assert_matches_dense(sparse, conv, x, call=lambda m, x: compiled(x) if m is sparse else m(x))
    file = io.BytesIO()
    torch.export.save(torch.export.export(sparse, (x,)), file)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), conv(x))

    block = with_zeros(nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True))
    fast, x, offsets = compacted(copy.deepcopy(block)), torch.randn(9, 16), torch.tensor([0, 2, 9])
    assert_close(torch.compile(fast, **options)(x[None]), block(x[None]))
    packed = torch.compile(lambda x, offsets: fast(gl.from_packed(x, offsets)).values(), **options)
    assert_close(packed(x, offsets), block(gl.from_packed(x, offsets)).values())


def test_bad_input_names_the_layer_and_the_cause():
    layer = pair()[0]
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), pytest.raises(ValueError, match=r"200 -> 150 features got an input of shape \(4, 199\)"):
            layer(torch.randn(4, 199, dtype=torch.float64))
        with mode(), pytest.raises(TypeError, match=r"input is torch\.float32 on cpu, weight is torch\.float64"):
            layer(torch.randn(4, 200))
    layer.weight_values.data = layer.weight_values.data[:5]
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), pytest.raises(ValueError, match="values to have shape"):
            layer(torch.randn(4, 200, dtype=torch.float64))
    with pytest.raises(ValueError, match="3 -> 4 channels"):
        SparseConv2d(3, 4, 1)(torch.randn(1, 2, 5, 5))
    with pytest.raises(TypeError, match="not a ReLU"):
        SparseLinear.from_dense(nn.ReLU())


def two(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(
    st.sampled_from([(1, 1), (3, 3), (2, 5)]),
    two(1, 3),
    two(0, 3),
    two(1, 2),
    two(9, 20),
    st.integers(1, 2),
    st.booleans(),
)
def test_convolutions_match_dense(backend, size, stride, padding, dilation, cells, groups, channels_last):
    dense = with_zeros(nn.Conv2d(34, 38, size, stride, padding, dilation, groups, dtype=torch.float64), 0.05)
    x, before = torch.randn(2, 34, *cells, dtype=torch.float64), launches()
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    layer = SparseConv2d.from_dense(dense)
    assert_matches_dense(layer, dense, x)
    assert (launches() > before or backend != "cpu") and layer(x).stride() == dense(x).stride()


@on_every_backend
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 3e-5), (torch.bfloat16, 0.1)], ids=str)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution_paddings_and_shapes(dtype, tolerance):
    for options, shape in [
        ({"kernel_size": 2, "padding": "same"}, (1, 40, 7, 7)),
        ({"kernel_size": 2, "padding": 1, "padding_mode": "reflect"}, (40, 5, 3)),
        ({"kernel_size": 2, "bias": False}, (0, 40, 5, 5)),
        ({"kernel_size": 1}, (3, 40, 1, 1)),
        ({"kernel_size": 1}, (3, 40, 1, 3)),
    ]:
        dense = with_zeros(nn.Conv2d(40, 50, **options, dtype=dtype), 0.05)
        x = torch.randn(shape).to(dtype)
        assert_matches_dense(SparseConv2d.from_dense(dense), dense, x, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize(
    "changes",
    [{"padding": (2, 2), "dilation": (2, 2)}, {"padding": 0, "stride": 2}, {"padding": "same", "dilation": (1, 3)}],
    ids=str,
)
def test_settings_changed_after_construction_count_as_in_the_stock_layer(mode, changes):
    """Segmentation networks dilate a pretrained backbone in this way."""
    dense = with_zeros(nn.Conv2d(34, 38, 3, padding=1, padding_mode=mode, dtype=torch.float64), 0.05)
    early = SparseConv2d.from_dense(dense)
    for layer in (dense, early):
        vars(layer).update(changes)
    for layer in (early, SparseConv2d.from_dense(dense), compacted(copy.deepcopy(dense))):
        assert_matches_dense(layer, dense, torch.randn(2, 34, 9, 11, dtype=torch.float64))


def test_a_convolution_that_was_given_a_weight_of_another_size():
    dense = nn.Conv2d(34, 38, (1, 9), dtype=torch.float64)
    dense.weight = nn.Parameter(dense.weight.detach().view(38, 34, 3, 3))
    layer = compacted(copy.deepcopy(with_zeros(dense, 0.05)))
    assert_matches_dense(layer, dense, torch.randn(2, 34, 9, 11, dtype=torch.float64))


@pytest.mark.parametrize("kind, stock", [(SparseLinear, nn.Linear), (SparseConv2d, nn.Conv2d)])
def test_from_dense_warns_that_it_drops_a_subclasss_forward(kind, stock):
    doubled = type("Doubled", (stock,), {"forward": lambda self, x: 2 * stock.forward(self, x)})
    with pytest.warns(UserWarning, match="Doubled, whose own forward"):
        kind.from_dense(doubled(3, 3, 1))


def test_a_convolution_of_ragged_images():
    dense = with_zeros(nn.Conv2d(3, 4, 3, dtype=torch.float64))
    assert_matches_items(SparseConv2d.from_dense(dense), randn([(3, 5, 6), (3, 8, 4)]), alone=dense, ragged_dims=(1, 2))


@pytest.mark.slow
def test_an_exported_program_holds_its_pattern():
    model = gl.sparse.prune(nn.Sequential(nn.Conv2d(8, 16, 3), nn.Flatten(), nn.Linear(64, 9)), 0.8)
    x = torch.randn(3, 8, 4, 4)
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    assert_close(torch.export.load(file).module()(x), model(x))
