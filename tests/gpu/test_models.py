"""Whole models on a device give what they give on the CPU, with nothing changed but `.to(device)`."""

import contextlib
import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import varlen
from torch.testing import assert_close

import gapless as gl
from gapless import equivariant as eq
from gapless.kernels import devices
from gapless.kernels.attention import attention
from tests.kernels.test_attention import assert_same, by_torch, operands
from tests.oracle import offsets_of, randn
from tests.products import assert_near, e3nn_convolution, o3, quick_e3nn
from tests.pruned import compacted, with_zeros


def step(model, call, inputs, device):
    """The output and the gradients, on the CPU."""
    model, inputs = copy.deepcopy(model).to(device), [x.detach().to(device).requires_grad_() for x in inputs]
    out = call(model, inputs)
    return [x.cpu() for x in (out, *torch.autograd.grad(out.sin().sum(), [*inputs, *model.parameters()]))]


def on_cpu(model, call, inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "GPUS", set())
        return step(model, call, inputs, "cpu")


def encode(model, items):
    return model(gl.pack(items)).mean(1)


def encoder():
    return nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, dtype=torch.float64)


CASES = {
    "an encoder": (encoder, encode),
    "a pruned encoder": (lambda: compacted(with_zeros(encoder(), 0.05)), encode),
    "one item at a time": (encoder, lambda model, items: torch.stack(gl.map(lambda x: model(x).amax(0), items))),
    "padding and back": (
        encoder,
        lambda model, items: model(gl.from_padded(gl.pack(items).padded(7), [*map(len, items)])).padded(-1),
    ),
    "attention by hand": (
        lambda: nn.Linear(32, 32, dtype=torch.float64),
        lambda model, items: ((model(x := gl.pack(items)) @ x.mT).softmax(2) @ x).values(),
    ),
    "a convolution": (
        lambda: nn.Sequential(nn.Conv1d(32, 6, 3, padding=2), nn.MaxPool1d(2), nn.Conv1d(6, 6, 1, groups=2)).double(),
        lambda model, items: model(gl.pack(items).mT).values(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_the_cpu(device, name):
    model, call, inputs = CASES[name][0](), CASES[name][1], randn([5, 70, 1], 32)
    assert_close(step(model, call, inputs, device), on_cpu(model, call, inputs))


@pytest.mark.long
def test_one_graph_from_the_compiler(device):
    def call(model, items):
        def packed(values, offsets):
            return model(gl.from_packed(values, offsets)).values()

        return torch.compile(packed, fullgraph=True, backend="aot_eager")(torch.cat(items), offsets_of([5, 9]))

    model, inputs = compacted(with_zeros(encoder(), 0.05)), randn([5, 9], 32)
    assert_close(step(model, call, inputs, device), on_cpu(model, lambda m, x: m(gl.pack(x)).values(), inputs))


@pytest.mark.parametrize("route", ["sparse", "dense"])
@pytest.mark.parametrize(
    "options", [{"stride": 2, "groups": 2}, {"padding": "same"}, {"stride": 3, "padding": 2}], ids=str
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_both_routes_of_a_sparse_convolution(device, monkeypatch, route, options):
    monkeypatch.setattr("gapless.kernels.spmm.gpu.prefers_dense", lambda *_: route == "dense")
    model = gl.sparse.SparseConv2d.from_dense(with_zeros(nn.Conv2d(4, 6, 2, **options, dtype=torch.float64), 0.15))
    inputs = randn([2], 4, 7, 8)
    assert_close(step(model, lambda m, x: m(*x), inputs, device), on_cpu(model, lambda m, x: m(*x), inputs))


def test_accelerate_reaches_e3nn_on_the_device(device):
    with quick_e3nn():
        stock = o3.FullyConnectedTensorProduct("3x0e+2x1o", "0e+1o", "2x0e+4x1o")
    x, y = randn([6], 9)[0], randn([6], 4)[0]
    fast = gl.accelerate(copy.deepcopy(stock).to(device))
    assert type(fast._compiled_main_left_right).__module__.startswith("gapless")
    assert_near(fast(x.to(device), y.to(device)).cpu(), stock(x, y))


def test_a_graph_is_checked_and_sorted_once_until_it_changes(device, monkeypatch):
    from gapless.kernels.contraction.gpu import edges as module

    with quick_e3nn():
        stock = o3.FullTensorProduct("2x1o", "1o")
    conv, edges, (x, y) = eq.Convolution(stock).to(device), torch.randint(4, (2, 9)), (*randn([4], 6), *randn([9], 3))
    there, graphs, graph = edges.to(device, copy=True), [], module.Graph
    monkeypatch.setattr(module, "Graph", lambda *arguments: graphs.append(graph(*arguments)) or graphs[-1])
    for count in (1, 2):
        for _ in range(2):
            out = conv(x.to(device).requires_grad_(), y.to(device), None, there[0], there[1])
            out.sum().backward()
            assert_near(out.cpu(), e3nn_convolution(stock, *edges)(x, y))
        assert len(graphs) == count
        there.data.copy_(edges := torch.randint(4, (2, 9)))
    there[1, 3] = 4
    with pytest.raises(IndexError, match=r"receivers\[3\] is 4"):
        conv(x.to(device), y.to(device), None, there[0], there[1])


def test_a_mask_is_read_once_until_it_changes(device, monkeypatch):
    from gapless.ragged import masks

    reads, band = [], masks._band
    monkeypatch.setattr(masks, "_band", lambda mask: reads.append(mask) or band(mask))
    items, mask = randn([4, 2], 3), torch.ones(4, 4, dtype=torch.bool, device=device).tril()
    x = gl.pack(items).to(device)
    for count in (1, 2):
        for _ in range(2):
            alone = F.scaled_dot_product_attention(*[items[0]] * 3, mask.cpu())
            assert_close(F.scaled_dot_product_attention(x, x, x, mask)[0].cpu(), alone)
        assert len(reads) == count
        mask.data[3, 0] = False


def flash_stand_in(*arguments, **options):
    """What the flash kernel's documents say that it does: windows count from an item's end."""
    given = inspect.signature(REAL_FLASH).bind(*arguments, **options).arguments
    (q, k, v, *offsets), (before, after), results = arguments[:5], given["window_size"], []
    queries, keys = (side.diff().tolist() for side in offsets)
    assert (given["max_q"], given["max_k"], offsets[0].dtype) == (max(queries), max(keys), torch.int32)
    assert all(x.stride(2) == 1 and not (x.storage_offset() | x.stride(0) | x.stride(1)) % 8 for x in (q, k, v))
    for item in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        ahead = torch.arange(len(item[1])) - torch.arange(len(item[0]))[:, None] - (len(item[1]) - len(item[0]))
        seen = ((ahead <= after) | (after < 0)) & ((-ahead <= before) | (before < 0))
        heads = (x.transpose(0, 1).float() for x in item)
        results.append(F.scaled_dot_product_attention(*heads, seen, scale=given["scale"]).transpose(0, 1))
    return torch.cat(results).to(q.dtype)


REAL_FLASH = varlen.varlen_attn


@pytest.mark.parametrize(
    "keys, key_heads, window, is_flash",
    [
        ([40, 3], 2, (None, None), True),
        ([40, 3], 2, (None, 0), True),
        ([40, 3], 2, (2, 50), True),
        ([7, 9], 2, (None, None), True),
        ([7, 9], 2, (None, 0), False),
        ([7, 0], 2, (None, None), False),
        ([40, 3], 1, (None, None), False),
    ],
    ids=str,
)
def test_flash_takes_only_the_calls_that_it_gets_right(device, monkeypatch, keys, key_heads, window, is_flash):
    from gapless.kernels.attention.gpu import flash

    calls, run = [], REAL_FLASH if device.type == "cuda" else flash_stand_in
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a, **k: calls.append(len(a[0])) or run(*a, **k))
    if device.type != "cuda":
        monkeypatch.setattr(flash, "is_available", lambda _: True)
    inputs = operands([40, 3], keys, 2, key_heads, 17, 17, torch.float16)
    there = [x.to(device)[..., 1:] for x in inputs]  # not aligned
    ours = attention(*there, offsets_of([40, 3]), offsets_of(keys), window=window).cpu()
    assert_same(ours, by_torch(*(x[..., 1:] for x in inputs), [40, 3], keys, window), inputs, rtol=2**-7, atol=2**-7)
    assert (43 in calls) == is_flash


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("name", CASES)
def test_a_step_never_waits_and_keeps_to_its_stream_and_device(name):
    model, call, last = CASES[name][0](), CASES[name][1], torch.device("cuda", torch.cuda.device_count() - 1)
    step(model, call, randn([5, 70, 1], 32), last)  # the first run reads its check
    inputs, there, stream = randn([9, 2, 31, 4], 32), copy.deepcopy(model).to(last), torch.cuda.Stream(last)
    moved = [x.to(last).requires_grad_() for x in inputs]
    torch.cuda.synchronize(last)
    with torch.cuda.stream(stream), torch.cuda.device(0), no_waiting():
        out = call(there, moved)
        found = [out, *torch.autograd.grad(out.sin().sum(), [*moved, *there.parameters()])]
    stream.synchronize()
    assert_close([x.cpu() for x in found], step(model, call, inputs, "cpu"))


@pytest.mark.parametrize(
    ("family", "side"), [("bert", "right"), ("llama", "left"), pytest.param("t5", "right", marks=pytest.mark.long)]
)
def test_a_padded_call_with_masked_weights(device, family, side):
    from torch.nn.utils import prune

    from tests.small_models import assert_same_gradients, assert_same_output, batch, small, twins

    stock = small(family, "ForSeq2SeqLM" if family == "t5" else "ForSequenceClassification").to(device)
    with torch.no_grad():
        prune.l1_unstructured(next(m for m in stock.modules() if isinstance(m, nn.Linear)), "weight", 0.9)
    _, fast, report = twins(stock)
    inputs = {name: x.to(device) for name, x in batch(stock, side, (4, 9)).items()}
    inputs["labels"] = torch.tensor([[3, -100], [4, 5]] if family == "t5" else [0, 1], device=device)
    ours, theirs = fast(**inputs), stock(**inputs)
    assert_same_gradients(ours.loss, fast, theirs.loss, stock, atol=1e-4)
    assert report.packed_calls == 1
    assert_same_output(ours, theirs)
