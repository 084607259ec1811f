"""`torch.compile` on ragged batches: one graph where it can, and the eager answer always."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gapless as gl
from tests.functions import FUNCTIONS
from tests.oracle import randn
from tests.ragged.test_ecosystem import Classifier

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Dynamo")]
LENGTHS = ([3, 5, 9], [7, 1, 2, 30], [6, 6], [11])


class Graphs(list):
    """A backend that keeps the graphs that it is given."""

    def __init__(self, backend="eager"):
        torch.compiler.reset()
        self.backend = torch._dynamo.lookup_backend(backend)

    def compile(self, function, **options):
        def backend(graph, inputs):
            compiled = self.backend(graph, inputs)  # it may start the trace again
            self.append(graph)
            return compiled

        return torch.compile(function, backend=backend, **options)


def items(result):
    if isinstance(result, tuple | list):
        return [part for each in result for part in items(each)]
    return list(result.unbind(result._form.batch_dim)) if isinstance(result, gl.RaggedTensor) else [result * 1]


def assert_same(compiled, function, *inputs, parameters=()):
    ours, theirs = items(compiled(*inputs)), items(function(*inputs))
    assert_close(ours, theirs, equal_nan=True)
    if parameters:
        losses = (sum(part.nan_to_num().sin().sum() for part in parts) for parts in (ours, theirs))
        assert_close(*(torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in losses))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList([nn.LayerNorm(width), nn.RMSNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x, cos, sin):
        def rotated(heads):
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat((-second, first), dim=-1) * sin

        B, T, C = x.size()
        q, k, v = self.qkv(self.norms[0](x)).split(C, dim=2)
        q = q.view(B, T, self.heads, C // self.heads).transpose(1, 2)
        k, v = (y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in (k, v))
        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).contiguous().view(B, T, C))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Decoder(nn.Module):
    """As people write one after nanoGPT, with rotary embeddings too."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(50, 16), nn.Embedding(40, 16), nn.Linear(16, 50)
        self.block = Block(16, 2)
        self.register_buffer("angles", torch.randn(40, 8))
        self.double()

    def forward(self, ids, targets=None):
        _, T = ids.size()
        if T > 40:
            raise ValueError(f"{T} tokens are too many")
        x = self.words(ids) + self.places(torch.arange(0, T, device=ids.device))
        x = self.block(x, self.angles[:T].cos(), self.angles.sin()[None, None, :T])
        if targets is None:
            return self.head(x[:, [-1], :])
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


def random_ids(lengths):
    return gl.pack([torch.randint(50, (n,)) for n in lengths])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_decoder_is_one_graph_for_all_lengths(backend):
    model, graphs = Decoder(), Graphs(backend)
    compiled = graphs.compile(model, fullgraph=True, dynamic=True)
    for lengths in ([3, 5, 9], [7, 0, 1, 40], [6, 6]):
        ids, targets = random_ids(lengths), random_ids(lengths)
        assert_same(compiled, model, ids, targets, parameters=[*model.parameters()])
        for ours, item in zip(compiled(ids, targets)[0], ids, strict=True):
            if len(item):
                assert_close(ours, model(item[None], item[None])[0][0])
    assert len(graphs) == 1
    with pytest.raises(ValueError, match=r"item 1 has length 41, but .* at most 40"):
        compiled(*(random_ids([2, 41]) for _ in range(2)))


def test_by_default_a_second_graph_serves_all_later_lengths():
    model, graphs = Decoder(), Graphs()
    compiled = graphs.compile(model, fullgraph=True)
    with torch.inference_mode():
        for lengths in LENGTHS[:3]:
            assert_same(compiled, model, random_ids(lengths))
        assert len(graphs) == 2
        with pytest.raises(ValueError, match=r"item 0 has length 0, but .* at least 1"):
            compiled(random_ids([0, 4]))


TABLE = torch.randn(32, 32).double()
TRACED = {
    "mean by hand": lambda x: x.sum(1) / x.size(1),
    "pooled meets the batch": lambda x: x - x.mean(1, keepdim=True).tanh(),
    "reductions": lambda x: (x.softmax(1), x.amax(1), x.mean(), x.sum((0, 1))),
    "first and last": lambda x: (x * 2)[:, 0] + x[:, -1],
    "scan": lambda x: x.cumsum(1).sin(),
    "flattened": lambda x: x.view(x.size(0) * x.size(1), 4).tanh().view(x.shape),
    "time major": lambda x: x.transpose(0, 1) * TABLE[: x.size(1), None, :4],
    "in place": lambda x: x.clone().mul_(TABLE.narrow(0, 0, x.size(1))[:, :4]).add_(1),
    "mask": lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(x.size(1), x.size(1)).tril() > 0),
    "bias": lambda x: F.scaled_dot_product_attention(x, x, x, TABLE[: x.size(1), : x.size(1)]),
    "its own methods": lambda x: (x.values() * x.max_length, x.lengths(), x.offsets()),
    "its class": lambda x: x * (1 + isinstance(x.sin(), gl.RaggedTensor) + 2 * torch.is_tensor(x)),
    "stacked": lambda x: torch.stack((x, x.flip(-1)), -1).flatten(-2)[..., 1::2],
}


@pytest.mark.parametrize("dynamic", [True, pytest.param(False, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", TRACED)
def test_these_need_no_graph_break(name, dynamic):
    compiled = Graphs().compile(TRACED[name], fullgraph=True, dynamic=dynamic)
    for lengths in LENGTHS:
        x = gl.pack(randn(lengths, 4)).requires_grad_()
        assert_same(compiled, TRACED[name], x, parameters=[x])


def writes_through_a_position(x):
    x = x.clone()
    x[:, 0].mul_(2)
    return x


def writes_after_a_position(x):
    x = x.clone()
    first = x[:, 0]
    x.values().mul_(2)
    return first + 1


def breaks_while_it_holds_sizes(x):
    B, T, C = x.shape
    y, table = x.sin(), TABLE[:T, :C]
    torch._dynamo.graph_break()
    return (y * table).view(B * T, C), y.sum(1) / T


# Each looks like a no-op, or like arithmetic on the longest, for some lengths.
EAGER = {
    "cut to a fixed length": lambda x: x[:, :25] * 2,
    "cut to a huge length": lambda x: x[:, : 2**30] * 2,
    "remainder": lambda x: x * (x.size(1) % 29),
    "root": lambda x: x * x.size(1) ** -0.5,
    "flipped positions": lambda x: x * torch.arange(x.size(1)).flip(0)[:, None],
    "sum of a table": lambda x: x + TABLE[: x.size(1), :4].sum(0),
    "end of a table": lambda x: x + TABLE[-x.size(1) :, :4],
    "one item": lambda x: x[0] * 2,
    "shifted": lambda x: x[:, 1:] - x[:, :-1],
    "pairs": lambda x: (x @ x.mT).softmax(-1).sum((1, 2)),
    "padded": lambda x: x.sin().padded(),
    "a loop over the items": lambda x: torch.stack([item.sum() for item in x]),
    "checkpoint": lambda x: checkpoint(lambda y: y.sin() * y.size(1), x.cos(), use_reentrant=False),
    "function": lambda x: FUNCTIONS["Softmax"].apply(x.sin(), 1),
    "write through a position": writes_through_a_position,
    "write after a position": writes_after_a_position,
    "break": breaks_while_it_holds_sizes,
}


@pytest.mark.parametrize("name", EAGER)
def test_what_cannot_be_traced_runs_eagerly(name):
    compiled = Graphs().compile(EAGER[name], dynamic=True)
    for lengths in LENGTHS:
        x = gl.pack(randn(lengths, 4)).requires_grad_()
        assert_same(compiled, EAGER[name], x, parameters=[x])
    if "write" in name:
        with torch.inference_mode():  # where torch counts no writes
            assert_same(Graphs().compile(EAGER[name]), EAGER[name], gl.pack(randn([3, 5], 4)))


def test_the_graph_goes_on_after_a_break_and_fullgraph_names_the_op():
    def function(x):
        return x.sin().flip(1).cos()

    graphs, x = Graphs(), gl.pack(randn([3, 5], 4))
    assert_same(graphs.compile(function), function, x)
    assert [("sin" in graph.code, "cos" in graph.code) for graph in graphs] == [(True, False), (False, True)]
    with pytest.raises(Exception, match="flip on a ragged batch runs eagerly, because"):
        Graphs().compile(function, fullgraph=True)(x)


@pytest.mark.parametrize("claim", ["T % 2 == 0", "T == 4", "T >= 4", "3 < T <= 8, f'{T}'"])
def test_an_assertion_holds_for_each_item(claim):
    names = {}
    exec(f"def function(x):\n    T = x.size(1)\n    assert {claim}\n    return x.sum(1) / T", names)
    compiled = Graphs().compile(names["function"], dynamic=True)
    assert_same(compiled, names["function"], gl.pack(randn([4, 4, 4], 2)))
    with pytest.raises(ValueError):
        compiled(gl.pack(randn([2, 3, 4], 2)))


def test_a_size_may_be_an_argument():
    def function(x, length):
        return x.sum(1) / length

    x = gl.pack(randn([3, 5], 4))
    assert_same(Graphs().compile(function), function, x, x.size(1))


def test_backward_may_run_inside():
    model = nn.Linear(4, 4).double()

    def step(x):
        model.zero_grad()
        model(x).softmax(1).square().mean().backward()
        return model.weight.grad.clone()

    assert_same(Graphs().compile(step), step, gl.pack(randn([3, 5], 4)))


def test_a_hugging_face_decoder_gives_its_eager_answer():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes)).eval()
    compiled = Graphs().compile(model)
    assert_same(lambda ids: compiled(ids)[0], lambda ids: model(ids)[0], random_ids([3, 5, 9]))


def test_a_write_reaches_the_input_and_an_output_may_be_the_input():
    def function(x):
        x *= 2
        return x, x.transpose(0, 1)

    x = gl.pack(randn([3, 5], 4))
    expected = x.values() * 2
    same, view = Graphs("aot_eager").compile(function, fullgraph=True)(x)
    assert same is x and torch.equal(x.values(), expected)
    view.zero_()
    assert not x.values().any()


def test_a_write_shows_in_another_input_with_the_same_memory():
    def function(x, view):
        x.add_(1)
        return view.sum(2)

    x = gl.pack(randn([3, 5], 4))
    assert_close(Graphs("aot_eager").compile(function)(x, x.mT), x.sum(1))


def test_a_batch_of_another_form_gets_a_graph_of_its_own():
    compiled, x = Graphs().compile(lambda x: x.sum(1), fullgraph=True, dynamic=True), gl.pack(randn([3, 5], 4))
    for given in (x, x.mT, x.float(), x.padded()):
        assert_same(compiled, lambda x: x.sum(1), given)


def test_no_batch_is_kept():
    x = gl.pack(randn([3, 5], 4))
    compiled, reference = Graphs().compile(lambda x: x.sin(), fullgraph=True), weakref.ref(x)
    compiled(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("is_training", [True, False])
def test_a_stock_transformer_is_one_graph_under_autocast(is_training):
    model, graphs = nn.Transformer(16, 2, 1, 1, 24, 0.0, batch_first=True).train(is_training), Graphs()
    compiled = graphs.compile(model, fullgraph=True, dynamic=True)
    with torch.autocast("cpu"), torch.set_grad_enabled(is_training):
        for lengths in LENGTHS[:2]:
            source, target = (gl.pack([torch.randn(n + more, 16) for n in lengths]) for more in (0, 2))
            assert_same(compiled, model, source, target)
    assert len(graphs) == 1


@pytest.mark.parametrize("dynamic", [True, None])
def test_compile_gives_the_same_numbers_and_new_lengths_do_not_recompile(dynamic):
    torch.compiler.reset()
    model = Classifier()
    compiled = torch.compile(model, dynamic=dynamic, backend="aot_eager")
    for number, sizes in enumerate([[3, 5, 4], [7, 2, 6], [9, 4, 5], [2, 2, 11]]):
        x = gl.pack(randn(sizes, 16))
        with torch.compiler.set_stance("fail_on_recompile" if number and dynamic else "default"):
            ours, theirs = compiled(x), model(x)
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(y[:, 0].sum(), [*model.parameters()]) for y in (ours, theirs)))


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.RMSNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        B, T, C = x.size()
        q = self.project(self.norm(x)).view(B, T, 2, -1).transpose(1, 2)
        y = nn.functional.scaled_dot_product_attention(q, q, q * 2, is_causal=True)
        return x + 0.5 * y.transpose(1, 2).contiguous().view(B, T, C).tanh()


def compare_compiled(model, fn, **options):
    torch.compiler.reset()
    compiled = torch.compile(fn, dynamic=True, backend="aot_eager", **options)
    for number, sizes in enumerate([[3, 5, 6], [7, 0, 6, 2], [9, 4]]):
        x = gl.pack(randn(sizes, 16))
        with torch.compiler.set_stance("fail_on_recompile" if number and options else "default"):
            ours, theirs = (f(x.values(), x.offsets()) for f in (compiled, fn))
        assert_close(ours, theirs, equal_nan=True)
        assert_close(*(torch.autograd.grad(y[0].square().sum(), [*model.parameters()]) for y in (ours, theirs)))
    return compiled


@pytest.mark.long
@pytest.mark.parametrize("kind", ["stock", "hand-written"])
def test_from_packed_inside_compile_gives_one_graph_for_all_lengths(kind):
    model = (nn.Transformer(16, 2, 1, 1, 24, 0.0, batch_first=True) if kind == "stock" else HandWritten()).double()

    def fn(values, offsets):
        x = gl.from_packed(values, offsets)
        return (model(x, x, tgt_is_causal=True) if kind == "stock" else model(x)).sum(1)

    compiled = compare_compiled(model, fn, fullgraph=True)
    with pytest.raises(ValueError, match="item 1 ends at 9"):
        compiled(torch.randn(5, 16).double(), torch.tensor([0, 2, 9]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.cumsum(1).values(),
        lambda x: x.sum(1) / x.size(1),
        lambda x: (x * torch.arange(x.size(1))[:, None])[:, 1 : x.size(1) - 1].padded(),
        lambda x: (x @ x.mT).softmax(-1).sum((1, 2))[None],
    ],
)
def test_an_op_that_cannot_be_traced_goes_on_eagerly(fn):
    model = nn.Linear(16, 16).double()
    compare_compiled(model, lambda values, offsets: fn(model(gl.from_packed(values, offsets))))


def test_views_of_a_ragged_batch_are_ordinary_inputs_to_compile():
    torch.compiler.reset()
    compiled = torch.compile(lambda y: y.sin() * len(y), dynamic=True, fullgraph=True, backend="aot_eager")
    for sizes in ([3, 5], [4, 2, 7]):
        x = gl.pack(randn(sizes, 16)).requires_grad_() * 2
        for view in (x[1], x.values()):
            assert_close(compiled(view), view.sin() * len(view))
