"""The meta device stands in for a GPU. It has no values, so whatever would wait to read one fails."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gapless as gl
from gapless import equivariant as eq
from gapless.kernels import devices, operator
from gapless.torch_private import as_plain_tensors
from tests.pruned import with_zeros
from tests.ragged import test_rules

pytest.importorskip("triton")

from gapless.jit.gpu import GpuKernel
from gapless.kernels.first_run import Guarded

META = torch.device("meta")
# These take an index or a mask from the device: its values are checked, or decide the result's size.
READING = ("argsort(1)", "argmax(1)", "gather(1", "torch.masked")
HOST_INDEX = "torch.tensor([5, 0])"


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """All of a launch runs but the kernel itself."""
    found, stock = [], operator._is_tracked

    def start(kernel, programs, tile, arguments):
        assert {x.device for x in arguments.values() if isinstance(x, torch.Tensor)} == {META}
        found.append((kernel.name, arguments))

    def is_tracked(arguments):
        return stock([torch.empty(0, requires_grad=x.requires_grad) for x in arguments if isinstance(x, torch.Tensor)])

    monkeypatch.setattr(devices, "GPUS", {"meta"})
    monkeypatch.setattr(Guarded, "is_sound", lambda *_: True)
    monkeypatch.setattr(GpuKernel, "start", start)
    monkeypatch.setattr(operator, "_is_tracked", is_tracked)  # meta tensors would otherwise get the fake kernels
    return found


def backward(result):
    total = result.sum()
    with as_plain_tensors():  # torch's meta kernels are written in Python, and would see the saved tensors as ragged
        total.backward(retain_graph=True)


def items(sizes, *static, dtype=torch.float64):
    return [torch.empty(size, *static, dtype=dtype, device=META, requires_grad=True) for size in sizes]


@pytest.mark.parametrize(
    "source",
    [
        line
        for line in (test_rules.ANY_LENGTH + test_rules.LONG_ENOUGH).splitlines()
        if line and not any(part in line for part in (*READING, HOST_INDEX))
    ],
)
def test_ragged_ops_read_nothing_from_the_device(monkeypatch, source):
    for name in ("W", "TABLE"):
        monkeypatch.setattr(test_rules, name, getattr(test_rules, name).to(META))
    source = source.replace("torch.arange(T)", "torch.arange(T, device=x.device)")
    source = source.replace("torch.ones(T, T)", "torch.ones(T, T, device=x.device)")
    source = source.replace("torch.ones(x.shape)", "torch.ones(x.shape, device=x.device)")
    x, y, z = (gl.pack(items(sizes, 6)) for sizes in ([4, 3, 6], [4, 3, 6], [7, 4, 5]))
    results = test_rules.evaluated(source)(x, y, z, items([3], 6)[0])
    for result in [results] if isinstance(results, torch.Tensor) else results:
        assert result.device == META
        if result.requires_grad:
            backward(result)


def test_a_training_step_uploads_its_plans_once_and_specialises_on_no_length(launches):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, device=META)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    constants = []
    for sizes in ([5, 90, 1], [33, 2]):
        launches.clear()
        x = gl.from_padded(torch.empty(len(sizes), 90, 32, device=META), sizes)
        y = model(x)
        backward(y.mean(1).sum() + y.padded().sum() + y.lengths().sum() + y.offsets().sum())
        assert len(launches) == 3 * 3 + 5
        for name in ("offsets", "table"):
            assert 1 <= len({id(arguments[name]) for _, arguments in launches if name in arguments}) <= 2
        constants.append([[x for name, x in given.items() if name.isupper()] for _, given in launches])
    assert constants[0] == constants[1]


def test_images_read_nothing_from_the_device(launches):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Upsample(None, 2, "bilinear"))
    images = [torch.empty(3, *size, device=META) for size in ((9, 12), (20, 8))]
    model.to(META)(gl.pack(images, (1, 2))).mean((2, 3)).sum().backward()
    assert {"window_convolve", "window_gather"} <= {name for name, _ in launches}


def test_groups_read_nothing_from_the_device(launches):
    table, cell = nn.Embedding(9, 8, device=META), nn.GRUCell(8, 8, device=META)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, device=META)

    def loss(words):
        x, state = layer(table(words)), torch.zeros(8, device=META)
        for row in x:
            state = cell(row, state)
        return F.mse_loss(x, x * 2) + state.sum() / len(words) + table.weight[len(words)].sum()

    report, sentences = gl.MapReport(), [torch.empty(n, dtype=torch.int64, device=META) for n in (3, 5, 5, 2)]
    backward(torch.stack(gl.map(loss, sentences, report=report)))
    assert report.groups < report.calls / 3 and "attention_forward" in dict(launches)


@pytest.mark.parametrize(
    "block, dtype, tokens, density, kernel",
    [
        ((1, 1), torch.float32, 4096, 0.1, "sparse_panel"),
        ((1, 1), torch.float32, 1, 0.1, "sparse_few"),
        ((1, 1), torch.float32, 4096, 0.3, "sparse_move"),
        ((1, 1), torch.bfloat16, 4096, 0.1, "sparse_move"),
        ((32, 32), torch.bfloat16, 4096, 0.1, "sparse_blocks"),
    ],
    ids=str,
)
def test_a_sparse_layer_runs_dense_where_tensor_cores_would_win(
    launches, monkeypatch, block, dtype, tokens, density, kernel
):
    layer = gl.sparse.SparseLinear.from_dense(with_zeros(nn.Linear(768, 3072), density, block)).to(META, dtype)
    monkeypatch.setattr("gapless.kernels.spmm._needs_dense", lambda _: False)
    layer(items([tokens], 768, dtype=dtype)[0]).sum().backward()
    assert kernel in dict(launches) and ("sparse_move" in dict(launches)) == (kernel == "sparse_move")


def test_operands_on_two_devices_raise_and_name_both():
    x, offsets = gl.pack(items([2, 3], 4, dtype=torch.float32)), torch.tensor([0, 2, 5])
    host, edges = gl.from_packed(torch.ones(5, 4), offsets), torch.zeros(2, 5, dtype=torch.int64)
    tp = eq.ChannelwiseTensorProduct("4x0e", "0e")
    layer = gl.sparse.SparseLinear.from_dense(with_zeros(nn.Linear(4, 4)))
    for call in (
        lambda: F.scaled_dot_product_attention(x, host, host),
        lambda: F.scaled_dot_product_attention(x, x, x, torch.randn(3, 3)),
        lambda: x @ host.mT,
        lambda: layer(x.values()),
        lambda: tp(x.values(), torch.ones(5, 1)),
        lambda: eq.Convolution(copy.deepcopy(tp).to(META))(x.values(), x.values()[:, :1], None, *edges),
    ):
        with pytest.raises(TypeError, match=r"(?s)(?=.*meta)(?=.*cpu)"):
            call()
