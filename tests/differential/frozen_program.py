"""Random forward passes. Frozen, each must give the stock outputs: at other sizes, padded and ragged."""

import random
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

import gapless as gl

WIDTHS = (4, 6, 16, 24, 70)
POINTWISE = [
    "{x}.relu()", "F.gelu({x})", "F.gelu({x}, approximate='tanh')", "F.silu({x})", "{x}.tanh()", "{x}.sigmoid()",
    "{x} * 0.5", "1 - {x}", "{x} + 2", "-{x}", "{x}.abs().add(1).rsqrt()", "{x}.pow(2)", "{x}.clamp(-0.5, 0.7)",
    "F.hardswish({x})", "F.leaky_relu({x}, 0.1)", "F.relu6({x})", "{x} * {x}.sigmoid()", "{x}.sin()", "{x}.clone()",
    "0.5 * {x} * (1 + torch.tanh(0.7978845608028654 * ({x} + 0.044715 * {x} ** 3)))", "{x}.contiguous()",
    "{x}.double().float()", "{x} / {x}.size({d})", "F.dropout({x}, 0.5, False)", "{x} + {y}", "{x} * {y}", "{x} - {y}",
    "torch.add({x}, {y}, alpha=2)", "torch.maximum({x}, {y})", "{x} / ({y}.abs() + 1)", "({x} + {y}).relu()",
    "{x} + self.vector({c})", "{x} * self.vector({c})", "{x} * keep[..., None]", "{x}.masked_fill(~keep[..., None], 0)",
    "{x} + self.table({c})[: {x}.size(-2)]", "torch.where(keep[..., None], {x}, {y})",
]  # fmt: skip
VIEWS = [
    "{x}.transpose({d}, {e})", "{x}.unsqueeze({d})", "{x}.squeeze({d})", "{x}.flatten({d}, {e})",
    "{x}.movedim({d}, {e})", "torch.stack(({x}, {y}), {d})",
    "{x}.unflatten(-1, (2, -1))", "{x}.reshape({x}.size(0), {x}.size(1), -1)", "{x}.select({d}, {i})",
    "{x}.narrow({d}, 1, {x}.size({d}) - 1)", "{x}[..., ::2]", "{x}[:, 1::2]", "{x}[:, :-1]", "{x}[:, -2:]", "{x}[:, 0]",
    "{x}.chunk(2, {d})[1]", "{x}.unbind({d})[0]", "{x}.reshape(-1, {c}).view_as({x})",
    "{x}.unsqueeze(-2).expand(*{x}.shape[:-1], 3, {c})",
]  # fmt: skip
ALONG = [
    "{x}.softmax({d})", "{x}.mean({d})", "{x}.sum({d}, keepdim=True)", "{x}.amax({d})", "{x} - {x}.mean({d}, True)",
    "F.layer_norm({x}, ({c},), self.vector({c}), self.vector({c}))", "F.rms_norm({x}, ({c},), eps=1e-3)", "F.glu({x})",
    "{x} * ({x}.pow(2).mean(-1, True) + 1e-3).rsqrt()", "torch.cat(({x}, {y}), {d})", "{x}.cumsum({d})",
    "{x} * 0.3 + torch.cat((-{x}[..., {c} // 2 :], {x}[..., : {c} // 2]), -1) * self.table({c})[: {x}.size(-2)]",
]  # fmt: skip
LAYERS = [
    "self.layer({n}, nn.Linear, {c}, {w})({x})", "self.layer({n}, nn.Linear, {c}, {c}, False)({x})",
    "{x} + self.layer({n}, nn.Linear, {c}, {c})({x})", "self.layer({n}, pruned, {c}, 300)({x})[..., :{w}]",
    "F.silu(self.layer({n}, nn.Linear, {c}, {w})({x})) * self.layer(-{n}, nn.Linear, {c}, {w})({x})",
    "{x} @ self.table({c})[:{w}].T", "self.layer({n}, nn.Conv1d, {c}, {w}, {k}, {s}, {k} // 2)({x}.mT).mT",
    "self.layer({n}, nn.Conv1d, {c}, {c}, {k}, 1, 'same', {s}, {g})({x}.mT).mT", "F.max_pool1d({x}.mT, 3, {s}, 1).mT",
    "self.layer({n}, with_statistics, {c})({x}.mT).mT", "F.avg_pool1d({x}.mT, 3, {s}, 1).mT",
    "self.layer({n}, nn.GroupNorm, 2, {c})({x}.mT).mT", "F.adaptive_avg_pool1d({x}.mT, 1).mT",
]  # fmt: skip
ATTENTION = [
    "attend({x}, {y}, {mask})", "attend({x}, {x}, {mask})", "attend({x}, {x}, is_causal=True)",
    "spell({x}, {x}, {mask})",
    "self.layer({n}, nn.MultiheadAttention, {c}, 2)(*[{x}.transpose(0, 1)] * 3, ~keep, {k} > 1)[0].transpose(0, 1)",
]  # fmt: skip
MASKS = [
    "None", "keep[:, None, None]", "(~keep)[:, None, None] * -1e9",
    "keep[:, None, None] & torch.ones(keep.size(1), keep.size(1), dtype=torch.bool).tril()",
    "(~keep)[:, None, None] * -1e9 + self.table(64)[: keep.size(1), : keep.size(1)]",
]  # fmt: skip
WRITES = ["{x}.mul_(2)", "{x}.add_({y} * 1)", "{x}.relu_()", "{x}[..., 0].zero_()", "{x}[:, :1].copy_({y}[:, -1:] + 1)"]
FAMILIES = {
    "pointwise": POINTWISE,
    "view": VIEWS,
    "along": ALONG,
    "layer": LAYERS,
    "attention": ATTENTION,
    "write": WRITES,
}


def heads(x):
    return x.unflatten(2, (2, -1)).transpose(1, 2)


def attend(x, y, mask=None, **options):
    return F.scaled_dot_product_attention(heads(x), heads(y), heads(y), mask, **options).transpose(1, 2).flatten(2)


def spell(x, y, mask):
    scores = heads(x) @ heads(y).mT / 3
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1) @ heads(y)).transpose(1, 2).flatten(2)


def pruned(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    layer.weight.data *= torch.rand(layer.weight.shape) < 0.2
    return layer


def with_statistics(width):
    norm = nn.BatchNorm1d(width)
    for x in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        x.uniform_(0.5, 1.5)
    return norm


class Program(nn.Module):
    """Its layers are made as its lines first run."""

    def __init__(self):
        super().__init__()
        self.lines, self.outputs, self.layers, self.tensors = [], [], nn.ModuleDict(), nn.ParameterDict()

    def layer(self, number, make, *args):
        if str(number) not in self.layers:
            self.layers[str(number)] = make(*args).eval()
        return self.layers[str(number)]

    def vector(self, width):
        return self.table(width)[0]

    def table(self, width):
        if str(width) not in self.tensors:
            self.tensors[str(width)] = nn.Parameter(torch.randn(64, width))
        return self.tensors[str(width)]

    def run(self, x, keep):
        names = globals() | {"self": self, "v0": x, "keep": keep}
        for line in self.lines:
            exec(line, names)
        return names

    def forward(self, x, keep=None):
        names = self.run(x, keep)
        return [names[name] for name in self.outputs]


def write(rng, width, has_mask):
    program, x, number = Program().eval(), torch.randn(3, 11, width), 0
    keep, names = torch.ones(3, 11, dtype=torch.bool) if has_mask else None, {"v0": x}
    program.lines.append("v1 = self.layer(0, nn.Linear, v0.size(2), v0.size(2))(v0)")
    variables, wanted = ["v1"], rng.randint(3, 9)
    names = program.run(x, keep)
    while len(variables) < wanted and (number := number + 1) < 200:
        name, other = rng.choice(variables[-2:]), rng.choice(variables)
        family, shape = rng.choices(list(FAMILIES), (5, 3, 2, 4, 3, 1))[0], names[name].shape
        numbers = {letter: rng.randrange(-len(shape), len(shape)) for letter in "de"}
        numbers |= {
            "i": rng.choice((0, 1, -1)),
            "k": rng.randint(1, 4),
            "s": rng.randint(1, 2),
            "w": rng.choice(WIDTHS),
        }
        numbers |= {"n": number, "c": shape[-1], "g": rng.choice((2, shape[-1])), "mask": rng.choice(MASKS)}
        source = rng.choice(FAMILIES[family]).format(x=name, y=other, **numbers)
        program.lines.append(f"v{len(variables) + 1} = {source}")
        try:
            found = program.run(x, keep)
            result = found[f"v{len(variables) + 1}"]
            assert result.dim() > 1 and 0 < result.numel() < 10**5 and result.abs().max() < 1e3
            assert family != "write" or 0 not in names[name].stride()
        except Exception:
            program.lines.pop()
            continue
        names = found
        variables.append(f"v{len(variables) + 1}")
    program.outputs = sorted({variables[-1], rng.choice(variables)})
    return program


def calls(rng, width, has_mask):
    for batch, length in ((3, 11), (2, rng.randint(2, 40)), (1, 11), (rng.randint(1, 5), rng.randint(1, 9))):
        lengths = torch.randint(1, length + 1, (batch, 1))
        keep = torch.arange(length) < lengths
        keep = rng.choice((keep, keep, keep.flip(1), torch.ones_like(keep), keep[:, torch.randperm(length)]))
        yield (torch.randn(batch, length, width), keep) if has_mask else (torch.randn(batch, length, width),)
    if not has_mask:
        for _ in range(2):
            yield (gl.pack([torch.randn(rng.randint(2, 20), width) for _ in range(rng.randint(2, 4))]),)


def assert_same(found, expected):
    assert isinstance(found, gl.RaggedTensor) == isinstance(expected, gl.RaggedTensor)
    if isinstance(expected, gl.RaggedTensor):
        for ours, theirs in zip(*(x.unbind(x._form.batch_dim) for x in (found, expected)), strict=True):
            assert_same(ours, theirs)
        return
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    torch.testing.assert_close(found + 0, expected, rtol=1e-3, atol=1e-4 * max(scale, 1), equal_nan=True)


@torch.no_grad()
def check(seed):
    """Returns how the calls ran. A failure shows the program."""
    rng, report, tally = random.Random(seed), gl.FreezeReport(), Counter()
    torch.manual_seed(seed)
    width, has_mask = rng.choice(WIDTHS), rng.random() < 0.5
    with warnings.catch_warnings(action="ignore"):
        program = write(rng, width, has_mask)
        fast = gl.freeze(program, report=report)
        for args in calls(rng, width, has_mask):
            kind = "ragged" if isinstance(args[0], gl.RaggedTensor) else "dense"
            try:
                expected = program(*args)
            except Exception:
                continue
            before = report.eager_calls.copy()
            try:
                for found, x in zip(fast(*args), expected, strict=True):
                    tally["outputs with padding left out"] += type(found).__name__ == "PaddedTensor"
                    assert_same(found, x)
            except Exception as error:
                shape = args[0].lengths() if kind == "ragged" else args[0].shape
                error.add_note(
                    "\n".join([f"GAPLESS_FIRST_SEED={seed} on {shape}:", *program.lines, str(program.outputs)])
                )
                raise
            reasons = [reason for name, reason in report.eager_calls - before if name == "Program"]
            tally[f"{kind}: {reasons[0] if reasons else 'captured'}"] += 1
    tally["programs captured over four times"] += sum(x.module == "Program" for x in report.programs) > 4
    return +tally
