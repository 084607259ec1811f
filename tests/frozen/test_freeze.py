"""What `freeze` promises of any module: the stock answers, one capture for all sizes, and clear errors."""

import copy
import functools
import io
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import gapless as gl
from gapless.adapters.pipelines import zeros_at_padding
from gapless.jit import threads as jit_threads
from tests.pruned import with_zeros


class Function(nn.Module):
    """`function(self, x, ...)`, with a linear layer and whatever else it is given."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def frozen(model):
    report = gl.FreezeReport()
    return gl.freeze(model.eval(), report=report), report


@torch.no_grad()
def assert_same(fast, model, *args, tolerance=2e-5, **kwargs):
    found, expected = fast(*args, **kwargs), model(*args, **kwargs)
    if isinstance(expected, gl.RaggedTensor):
        found, expected = found.unbind(), expected.unbind()
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(32, 4, 80, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()


def reasons(report):
    return " ".join(reason for _, reason in report.eager_calls)


def test_one_capture_serves_all_sizes_with_seven_kernels_a_layer():
    fast, report = frozen(model := encoder(activation="gelu"))
    for shape in ((3, 9), (2, 70), (7, 7), (32, 2)):
        assert_same(fast, model, torch.randn(*shape, 32))
    assert report.programs == [("TransformerEncoder", 14, {})]
    assert (report.program_calls, report.eager_calls) == (4, {})
    assert str(report) == "captured TransformerEncoder: 14 kernels"


def test_padding_is_computed_only_once_it_is_read():
    (fast, _), x = frozen(model := encoder()), torch.randn(3, 9, 32)
    padding = torch.arange(9) >= torch.tensor([[9], [2], [5]])
    expected, found = model(x, src_key_padding_mask=padding).detach(), fast(x, src_key_padding_mask=padding)
    x.zero_()  # the caller may reuse its tensors
    assert_close(found[~padding], expected[~padding])
    assert type(fast(x, src_key_padding_mask=padding)) is not torch.Tensor
    assert_close(found + 0, expected)
    assert type(fast(x, src_key_padding_mask=padding)) is torch.Tensor


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_keeps_its_zeros_at_right_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 80, batch_first=True), 2, nn.LayerNorm(32))
    (fast, report), padding = frozen(model), torch.arange(9) >= torch.tensor([[9], [2], [5]])
    for mask in (padding, padding.flip(1), None):
        assert_same(fast, model, torch.randn(3, 9, 32), src_key_padding_mask=mask)
    assert not report.eager_calls


def test_small_ragged_batches_run_eagerly_and_cost_later_ones_nothing():
    fast, report = frozen(model := Function(lambda m, x: m.linear(x).relu()))
    for lengths in ([5], [6], [1, 4], [0, 3], [4, 2]):
        assert_same(fast, model, gl.pack([torch.randn(n, 8) for n in lengths]))
    assert (report.program_calls, len(report.programs)) == (1, 1)


def test_a_ragged_view_is_read_after_its_base_has_changed():
    fast, _ = frozen(model := Function(lambda m, x: m.linear(x)))
    x = gl.pack([torch.randn(5, 8), torch.randn(9, 8)])
    view = x[:, 1:]
    x.mul_(2)
    assert_close(fast(view).values(), model(view).values().detach())


class Decoder(nn.Module):
    """With rotary embeddings, shared keys, a gated layer and RMS norms that are spelled out."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.q, self.k, self.v, self.o = (nn.Linear(32, n, bias=False) for n in (32, 16, 16, 32))
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)
        self.angles, self.head.weight = nn.Buffer(torch.randn(40, 4).repeat(1, 2)), self.words.weight

    def forward(self, ids):
        def norm(x):
            return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

        def rotate(x):
            angles, (a, b) = self.angles[: ids.size(1)], x.chunk(2, -1)
            return x * angles.cos() + torch.cat((-b, a), -1) * angles.sin()

        x = self.words(ids)
        q, k, v = (layer(norm(x)).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return self.head(x + self.down(F.silu(self.gate(norm(x))) * self.up(norm(x))))


def test_a_decoder_is_all_kernels_on_dense_and_ragged_batches():
    fast, report = frozen(model := Decoder())
    assert_same(fast, model, torch.randint(50, (2, 11)), tolerance=1e-4)
    for lengths in ((5, 17, 2), (40, 3)):
        assert_same(fast, model, gl.pack([torch.randint(50, (n,)) for n in lengths]), tolerance=1e-4)
    assert [(x.kernels <= 13, x.torch_ops) for x in report.programs] == [(True, {})] * 2 and not report.eager_calls
    with pytest.raises(IndexError, match="the id 50 is out of range for an embedding of 50 rows"):
        fast(gl.pack([torch.tensor([1, 2]), torch.tensor([3, 50, 4])]))
    with pytest.raises(IndexError, match="the id -1 is out"):
        fast(torch.tensor([[1, -1], [2, 3]]))
    with pytest.raises(RuntimeError, match=r"\(41\) must match .* \(40\)"):
        fast(torch.zeros(2, 41, dtype=torch.int64))


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.mix = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 2, 2, groups=16), nn.GroupNorm(4, 16), nn.SiLU())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=2), nn.BatchNorm2d(16))
        self.excite, self.pruned = nn.Conv2d(16, 16, 1), with_zeros(nn.Conv2d(16, 24, (3, 2), (1, 2)), 0.1)
        for norm in (self.stem[1], self.block[1]):
            for x in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
                x.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        y = self.block(self.mix(x))
        y += x
        y = y.relu_() * self.excite(F.adaptive_avg_pool2d(y, 1)).sigmoid()
        return F.avg_pool2d(self.pruned(y), 2)


def test_convolutions_take_their_norms_and_residuals_into_their_kernels():
    fast, report = frozen(model := Images())
    assert_same(fast, model, x := torch.randn(2, 3, 40, 51))
    assert fast(x).stride() == model(x).stride()
    assert_same(fast, model, gl.pack([torch.randn(3, *size) for size in ((33, 60), (64, 41), (35, 35))]))
    assert [program.torch_ops for program in report.programs] == [{}, {}] and not report.eager_calls
    assert report.programs[0].kernels <= 17


@pytest.mark.parametrize("how", ["zeros", "masks", "compact", "accelerated"])
def test_pruned_weights_take_the_sparse_kernels(how):
    model = encoder()
    for layer in [x for x in model.modules() if isinstance(x, nn.Linear)] * (how != "compact"):
        prune.l1_unstructured(layer, "weight", 0.9) if how == "masks" else with_zeros(layer, 0.1)
    model = {"compact": lambda x: gl.sparse.prune(x, 0.9), "accelerated": gl.accelerate}.get(how, lambda x: x)(model)
    fast, report = frozen(model)
    for shape in ((1, 1), (2, 5), (3, 60)):
        assert_same(fast, model, torch.randn(*shape, 32))
    assert type(fast.layers[0].linear1.weight.matrix).__name__ == "Sparse" and not report.eager_calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_are_as_near_to_the_truth_as_the_stock_model(dtype):
    model, x = encoder().to(dtype), torch.randn(3, 20, 32).to(dtype)
    with_zeros(model.layers[0].linear1, 0.1)
    (fast, report), truth = frozen(model), copy.deepcopy(model).double()(x.double())
    assert fast(x).dtype == dtype and not report.eager_calls
    assert (fast(x) - truth).norm() <= 2 * (model(x) - truth).norm() + 1e-12
    assert (fast(x[:1, :1]) - model(x[:1, :1])).abs().max() < 0.1


def test_the_copy_owns_its_weights_and_leaves_the_model_alone():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(8, 8)), nn.Dropout(), nn.LayerNorm(8))
    fast, x = gl.freeze(model), torch.randn(4, 8)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    expected = model.eval()(x).detach()
    for parameter in model.parameters():
        parameter.data.add_(1)
    assert_close(fast(x), expected)


def test_outputs_are_ordinary_tensors_of_their_own():
    fast, _ = frozen(Function(lambda m, x: (y := m.linear(x), y.clone(), m.linear.bias + 0, torch.ones(x.size(0)))))
    x, head = torch.randn(3, 8), nn.Linear(8, 1)
    first = fast(x)
    expected = [y.clone() for y in first]
    for n, y in enumerate(first):
        y += n + 1
    assert_close([y - n - 1 for n, y in enumerate(first)], expected)
    assert_close(list(fast(x)), expected)
    head(fast(x)[0]).sum().backward()
    assert_close(head.weight.grad[0], expected[0].sum(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.linear(x) * (2 if x.size(1) > 5 else 3),
        lambda m, x: m.linear(x) * (2 if x.sum() > 0 else 3),
        lambda m, x: m.linear(x) * (2 if m.linear(x)[0, 0, 0] > 0 else 3),
        lambda m, x: m.linear(x).squeeze(),
        lambda m, x: sum(m.linear(x[:, n]) for n in range(x.size(1))),
        lambda m, x: m.linear(x) * torch.tensor(x.size(1)) + x.size(0) ** 0.5,
        lambda m, x: m.linear(x)[x[..., 0] > 0],
        lambda m, x: m.linear(x) / x.max().item(),
        lambda m, x: m.linear(x) + torch.from_numpy(x.numpy() * 2),
        lambda m, x: (m.linear(x), x.size(1), {"rank": x.dim()}),
    ],
)
def test_a_call_that_takes_another_path_never_reuses_a_program(function):
    fast, _ = frozen(model := Function(function))
    for shape in ((2, 4), (2, 4), (3, 7), (1, 7), (4, 4), (2, 1), (2, 5), (2, 6)):
        x = torch.randn(*shape, 8)
        assert_same(fast, model, x)
        assert_same(fast, model, -x)


def test_empty_and_strided_inputs():
    fast, _ = frozen(model := Function(lambda m, x: m.linear(x).relu()))
    for x in (torch.randn(3, 5, 8), torch.randn(0, 5, 8), torch.randn(3, 0, 8), torch.randn(8, 4, 3).permute(2, 1, 0)):
        assert_same(fast, model, x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.randn(3, 5, 9))
    with pytest.raises(RuntimeError, match="dtype"):
        fast(torch.randn(3, 5, 8).double())


def count_calls(m, x):
    m.calls += 1
    return m.linear(x) * m.calls


def log_shapes(m, x):
    m.shapes.append(x.dim())
    return m.linear(x) * len(m.shapes)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (count_calls, "attributes"),
        (log_shapes, "attributes"),
        (lambda m, x: m.linear(x.mul_(2)), "writes to an input"),
        (lambda m, x: m.linear(x) * m.total.add_(1), "a tensor of the model"),
        (lambda m, x: m.linear(x) * random.random(), "random numbers"),
    ],
)
def test_code_with_side_effects_runs_eagerly(function, reason):
    model = Function(function, calls=0, shapes=[], total=nn.Buffer(torch.zeros(())))
    fast, report = frozen(model)
    for seed in range(12):
        results, x = [], torch.randn(2, 8)
        for each in (fast, model):
            random.seed(seed)
            results.append((each(given := x.clone()).detach(), given))
        assert_close(*results)
    assert reason in reasons(report) and not report.program_calls


def test_a_tensor_that_is_kept_outside_has_its_values():
    seen, table = [], functools.cache(lambda size: torch.arange(size))
    fast, report = frozen(model := Function(lambda m, x: m.linear(x) + table(8)))
    for _ in range(3):
        assert_same(fast, model, torch.randn(3, 8))
    assert report.program_calls == 2
    fast, report = frozen(model := Function(lambda m, x: seen.append(m.linear(x)) or x))
    for _ in range(4):
        fast(x := torch.randn(3, 8))
        assert seen and all(torch.allclose(found, model.linear(x), atol=1e-6) for found in seen)
        seen.clear()
    assert "keeps a tensor" in reasons(report)


def test_random_ops_draw_anew_in_each_call():
    fast, report = frozen(Function(lambda m, x: F.dropout(m.linear(x), 0.5, True) + torch.randn(8)))
    x = torch.zeros(4, 8)
    assert not torch.equal(fast(x), fast(x)) and report.program_calls == 2


def test_the_modules_inside_one_that_runs_eagerly_are_captured():
    model = Function(lambda m, x: m.inner(x[x[:, 0] > 0]), inner=nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    fast, report = frozen(model)
    assert_same(fast, model, torch.randn(30, 8))
    assert report.programs == [("inner", 1, {})]
    assert "ran Function eagerly: the shape that" in str(report)


def test_later_changes_of_attributes_modules_and_hooks_take_effect():
    parts = {"factor": 2, "inner": nn.Identity(), "shift": nn.Buffer(torch.zeros(()))}
    fast, _ = frozen(Function(lambda m, x: m.inner(m.linear(x)) * m.factor + m.shift * 2, **parts))
    x, seen = torch.randn(3, 8), []
    base = fast(x) / 2
    fast.factor = 3
    assert_close(fast(x), base * 3)
    fast.inner = nn.ReLU().eval()
    assert_close(fast(x), base.relu() * 3)
    fast.shift.add_(1)
    assert_close(fast(x), base.relu() * 3 + 2)
    fast.linear.bias.data.add_(1)
    fast.shift.zero_()
    assert_close(fast(x), (base := base + 1).relu() * 3)
    with fast.linear.register_forward_hook(lambda module, args, output: seen.append(output)):
        fast(x), fast(x)
    fast(x)
    assert_close(seen, [base, base])
    with torch.autocast("cpu"):
        assert_close(fast(x), fast.function(fast, x), rtol=0, atol=0)


def test_a_change_to_a_parameter_that_was_folded_takes_effect():
    fast, _ = frozen(model := nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)))
    for change in (
        lambda norm: None,
        lambda norm: norm.weight.data.mul_(2),
        lambda norm: setattr(norm.bias, "data", torch.ones(4)),
        lambda norm: setattr(norm, "weight", nn.Parameter(torch.arange(4.0))),
        lambda norm: norm.running_mean.add_(1),
    ):
        change(fast[1]), change(model[1])
        assert_same(fast, model, torch.randn(2, 4, 9))


def test_training_and_changing_the_weights_are_refused():
    fast, _ = frozen(model := encoder())
    x, weight = torch.randn(2, 3, 32), fast.layers[0].linear1.weight
    for change, message in (
        (fast.train, "inference only"),
        (lambda: fast(x.clone().requires_grad_()), "no gradients"),
        (lambda: fast.load_state_dict(model.state_dict()), "can't change"),
        (fast.half, "keeps its dtype"),
        (lambda: weight.data.zero_(), "can't change|[Ii]nference"),
        (lambda: setattr(weight, "data", torch.zeros(80, 32)), "can't change"),
        (lambda: weight[0].zero_(), "can't change|[Ii]nference"),
    ):
        with pytest.raises(RuntimeError, match=message):
            change()
    assert_same(fast.to("cpu").float().eval(), model, x)


def test_it_can_be_copied_saved_and_frozen_again():
    fast, _ = frozen(model := Images())
    x, file = torch.randn(2, 3, 40, 40), io.BytesIO()
    fast(x)
    torch.save(fast, file)
    for twin in (copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False), gl.freeze(fast)):
        assert_same(twin, model, x)
    assert_close(dict(fast.state_dict()), dict(model.state_dict()), rtol=0, atol=0)


def test_a_file_that_an_earlier_release_saved():
    fast, model = torch.load(Path(__file__).parents[1] / "saved" / "frozen.pt", weights_only=False), encoder()
    model.load_state_dict(fast.state_dict())
    assert_same(fast, model, torch.randn(2, 5, 32))
    with pytest.raises(RuntimeError, match="inference only"):
        fast.train()


def test_off_the_cpu_nothing_is_captured():
    fast, report = frozen(Function(lambda m, x: m.linear(x)).to("meta"))
    assert fast(torch.empty(3, 8, device="meta")).shape == (3, 8) and "not on the CPU" in str(report)


def test_an_example_captures_at_once_and_is_checked():
    report = gl.FreezeReport()
    gl.freeze(encoder(), example=torch.randn(2, 5, 32), report=report)
    assert len(report.programs) == 1
    with pytest.raises(ValueError, match="moved by"):
        gl.freeze(Function(lambda m, x: m.linear(x) * m.linear.weight.requires_grad), example=torch.randn(2, 8))


def test_padding_that_an_example_or_a_module_around_reads_is_exact():
    x, padding = torch.randn(3, 9, 32), torch.arange(9) >= torch.tensor([[9], [2], [5]])
    fast = gl.freeze(encoder(), example=(x, None, padding))
    assert type(fast(x, None, padding)) is not torch.Tensor
    fast, _ = frozen(
        model := Function(lambda m, x: m.inner(x, None, padding).cumsum(0) * x.max().item(), inner=encoder())
    )
    with zeros_at_padding():  # as in a pipeline that drops the padding of the outermost model's outputs
        assert_close(fast(x) + 0, model(x).detach(), atol=1e-4, rtol=0)


def test_several_threads_call_it_at_once():
    fast, report = frozen(model := encoder())
    inputs = [torch.randn(2 + n % 3, 2 + 7 * n, 32) for n in range(24)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(fast, inputs * 3))
    with torch.no_grad():
        assert_close(found, [model(x) for x in inputs] * 3)
    assert len(report.programs) == 1 and not report.eager_calls


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("is_forked", [False, True])
def test_on_any_number_of_threads(monkeypatch, threads, count, is_forked):
    fast, _ = frozen(model := encoder())
    x = torch.randn(4, 50, 32)
    fast(x)
    threads(count)
    monkeypatch.setattr(jit_threads, "_forked", is_forked)
    assert_same(fast, model, x)


@pytest.mark.slow
def test_a_compiled_function_may_call_it():
    fast, report = frozen(model := encoder())
    x = torch.randn(2, 5, 32)
    assert_close(torch.compile(lambda x: fast(x + 1) * 2, backend="eager")(x), model(x + 1).detach() * 2)
    assert report.program_calls == 1
