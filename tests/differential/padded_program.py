"""Random programs on a tensor whose padding is unknown. The same program on the whole tensor is the oracle."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from gapless.padded import Attempt, Modes, PaddedTensor, ReadsPadding, Side
from gapless.padded.outputs import final_value, lazy
from gapless.padded.values import as_dense
from tests.differential.map_check import Square


class Draws:
    """The choices of one step. They depend only on its seed and on shapes, so both runs make the same."""

    def __init__(self, seed, pool, real):
        self.rng, self.pool, self.real = random.Random(seed), pool, real
        self.generator = torch.Generator().manual_seed(seed)

    def dim(self, x):
        return self.rng.randrange(-x.dim(), x.dim())

    def tensor(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def like(self, x):
        """Broadcasts to `x`."""
        shape = [self.rng.choice([1, size]) for size in x.shape]
        return self.tensor(*shape[self.rng.randrange(x.dim()) :])

    def other(self, x):
        return self.rng.choice([y for y in self.pool if y.shape == x.shape] + [self.like(x)])

    def mask(self, x):
        """The real positions if `x` has dims for them, else any."""
        (batch, length), shape = self.real.shape, list(x.shape)
        places = [dim for dim in range(1, x.dim()) if shape[dim] == length]
        if shape[0] != batch or not places or self.rng.random() < 0.1:
            return self.like(x) > 0
        place = self.rng.choice(places)
        return self.real.view([size if dim in (0, place) else 1 for dim, size in enumerate(shape)])

    def index(self, x):
        def entry(size):
            start = self.rng.randrange(size)
            return self.rng.choice(
                [slice(None), slice(None), start, -1, slice(start, None), slice(None, -1), slice(0, None, 2)]
            )

        entries = [entry(size) for size in x.shape[: self.rng.randint(1, x.dim())]]
        entries.insert(self.rng.randint(0, len(entries)), self.rng.choice([None, ...]))
        return tuple(entries)

    def places(self, x, dim, shape=None):
        return torch.randint(x.size(dim), shape or (3,), generator=self.generator)


def attention(d, x, is_spelled_out):
    q, k, v = (
        F.linear(y, d.tensor(4, x.size(-1))).unflatten(2, (2, 2)).transpose(1, 2)
        for y in (x, d.other(x).expand(x.shape), x)
    )
    length = x.size(1)
    band = torch.ones(length, length, dtype=torch.bool).tril(d.rng.choice([0, 1, 9])).triu(-d.rng.choice([0, 2, 9]))
    seen = d.rng.choice(
        [
            d.real[:, None, None],
            d.real[:, None, None] & band,
            band,
            (d.tensor(length, length) > 0) & d.real[:, None, None],
        ]
    )
    bias = (
        d.rng.choice([0, d.tensor(2, length, length)])
        + torch.where(seen, 0, d.rng.choice([-1e4, torch.finfo(x.dtype).min])).double()
    )
    if is_spelled_out:
        scores = q @ k.mT / 2
        scores = d.rng.choice([lambda: scores + bias, lambda: scores.masked_fill(~seen, -1e30)])()
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
    options = d.rng.choice([{"attn_mask": seen}, {"attn_mask": bias}, {"is_causal": True}, {}])
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


def loss(d, x):
    labels = d.places(x, -1, x.shape[:-1]).masked_fill(~d.mask(x[..., 0]), -100)
    reduction = d.rng.choice(["sum", "none"])
    if d.rng.random() < 0.5:
        return F.cross_entropy(x.movedim(-1, 1), labels, reduction=reduction)
    return F.cross_entropy(x.reshape(-1, x.size(-1)), labels.flatten(), reduction=reduction)


def assign(d, x):
    index = d.index(x)
    x[index] = d.rng.choice([lambda: 1.5, lambda: d.other(x).expand(x.shape)[index].clone()])()
    return x


def fill_fresh(d, x):
    out, index = d.rng.choice([lambda: torch.zeros(x.shape, dtype=x.dtype), lambda: torch.zeros_like(x)])(), d.index(x)
    out[index] = x[index]
    return out


STEPS = [
    lambda d, x: x.tanh(),
    lambda d, x: x + d.other(x),
    lambda d, x: d.other(x) * x,
    lambda d, x: 1 - x / (2 + d.other(x).square()),
    lambda d, x: x * d.mask(x),
    lambda d, x: d.mask(x).double() * x,
    lambda d, x: x.masked_fill(~d.mask(x), 0.5),
    lambda d, x: torch.where(d.mask(x), x, d.other(x)),
    lambda d, x: torch.where(x > 0, d.other(x), x),
    lambda d, x: (x + (~d.mask(x)).double() * -1e300).softmax(d.dim(x)),
    lambda d, x: F.linear(x, d.tensor(4, x.size(-1)), d.tensor(4)),
    lambda d, x: x @ d.tensor(x.size(-1), 3),
    lambda d, x: x @ d.tensor(x.size(-1)),
    lambda d, x: d.tensor(x.size(-2), x.size(-2)).tril() @ x,
    lambda d, x: x @ d.other(x).expand(x.shape).mT,
    lambda d, x: x.mT @ (d.other(x) * d.mask(x)),
    lambda d, x: torch.baddbmm(d.tensor(x.size(1)), x, x.mT, alpha=0.5),
    lambda d, x: torch.einsum(d.rng.choice(["btd,bsd->bts", "btd,btd->bd", "...d,...d->..."]), x, x * d.mask(x)),
    lambda d, x: F.conv1d(x.mT, d.tensor(2, x.size(2), 3), padding=2)[..., : x.size(1)].mT,
    lambda d, x: torch.linalg.solve_triangular(x @ x.mT / 9, x, upper=False, unitriangular=True),
    lambda d, x: F.layer_norm(x, x.shape[-1:], d.tensor(x.size(-1)), eps=0.1),
    lambda d, x: F.normalize(x, dim=d.dim(x), eps=0.1),
    lambda d, x: x.sum(d.dim(x), keepdim=d.rng.random() < 0.5),
    lambda d, x: x.mean(),
    lambda d, x: x.amax((0, -1)),
    lambda d, x: torch.logsumexp(x, d.dim(x)),
    lambda d, x: x.cumsum(d.dim(x)),
    lambda d, x: x.log_softmax(dim=d.dim(x)),
    lambda d, x: x.transpose(d.dim(x), d.dim(x)),
    lambda d, x: x.permute(d.rng.sample(range(x.dim()), x.dim())).contiguous(),
    lambda d, x: x.flatten(*sorted(d.rng.sample(range(x.dim()), 2))),
    lambda d, x: x.reshape(d.rng.choice([(-1,), (*d.real.shape, -1), (-1, x.size(-1)), (x.size(0), -1, 2)])),
    lambda d, x: x.unsqueeze(d.dim(x)),
    lambda d, x: x.squeeze(),
    lambda d, x: x[:, None].expand(-1, 2, *x.shape[1:]).clone(),
    lambda d, x: x[d.index(x)],
    lambda d, x: x[d.index(x)],
    lambda d, x: x[d.real],
    lambda d, x: x[torch.arange(len(x)), d.places(x, 1, (len(x),))],
    lambda d, x: x.index_select(dim := d.dim(x), d.places(x, dim)),
    lambda d, x: x.gather(dim := d.dim(x), d.places(x, dim, x.shape)),
    lambda d, x: d.rng.choice(x.chunk(2, d.dim(x))).clone(),
    lambda d, x: d.rng.choice(x.unbind(d.dim(x))).clone(),
    lambda d, x: torch.cat([x, d.other(x).expand(x.shape)], d.dim(x)),
    lambda d, x: torch.stack([x, d.other(x).expand(x.shape)], dim=d.dim(x)),
    lambda d, x: F.pad(x, d.rng.choice([(1, 0), (0, 0, 2, -1)]), value=1),
    lambda d, x: x.roll(1, d.dim(x)),
    lambda d, x: x.flip(d.dim(x)),
    lambda d, x: x.repeat_interleave(2, d.dim(x)),
    lambda d, x: x.detach(),
    lambda d, x: torch.fft.fft(x, dim=d.dim(x)).real.clone(),
    lambda d, x: Square.apply(x),
    lambda d, x: x.mul_(1.5),
    lambda d, x: x.add_(d.other(x).clone()),
    lambda d, x: x[d.index(x)].sub_(1),
    lambda d, x: x.masked_fill_(~d.mask(x), 2),
    lambda d, x: x.copy_(d.other(x).clone()),
    lambda d, x: F.relu(x, inplace=True),
    lambda d, x: attention(d, x, False),
    lambda d, x: attention(d, x, True),
    assign,
    fill_fresh,
    loss,
]


def run(x, real, steps):
    pool = [x]
    for step, operand, seed in steps:
        pool.append(STEPS[step](Draws(seed, pool, real), pool[operand]))
    return pool


def weighted_sum(tensors, known):
    generator = torch.Generator().manual_seed(0)
    terms = [
        x.where(mask, 0) * torch.randn(x.shape, generator=generator) for x, mask in zip(tensors, known, strict=True)
    ]
    return sum(term.sum() for term in terms)


def draw_program(rng, whole, real, needs_gradient):
    """Steps that plain torch can run and differentiate."""
    steps = []
    for _ in range(10):
        step = rng.randrange(len(STEPS)), rng.choice([-1, -1, 0, rng.randrange(len(steps) + 1)]), rng.randrange(2**31)
        try:
            pool = run(whole * 1, real, [*steps, step])
            if needs_gradient:
                torch.autograd.grad(sum(x.sum() for x in pool), whole)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if 0 < pool[-1].numel() < 500 and pool[-1].abs().max() < 1e3:
            steps.append(step)
    return steps


def check(seed):
    """Gives how many cells the program could compute inside a call, with no padding."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batch, length, needs_gradient = rng.choice([1, 2, 3, 4]), rng.choice([2, 4, 5]), rng.random() < 0.5
    real = torch.arange(length) < torch.tensor([rng.randint(1, length - (not n)) for n in range(batch)])[:, None]
    real = rng.choice([real, real, real.flip(1), real.roll(1, 1)])
    whole = torch.randn(batch, length, 4, generator=generator, dtype=torch.float64).requires_grad_(needs_gradient)
    steps, side = draw_program(rng, whole, real, needs_gradient), Side(real.numpy(), real.numpy())

    def compare(found, expected, known):
        assert_close(*([x.where(mask, 0) for x, mask in zip(each, known, strict=True)] for each in (found, expected)))
        if needs_gradient and (total := weighted_sum(found, known)).requires_grad:
            grads = [torch.zeros_like(whole), torch.zeros_like(whole)]
            for grad, each in zip(grads, (total, weighted_sum(expected, known)), strict=True):
                whole.grad = grad
                each.backward(retain_graph=True)
            assert_close(*grads)

    # As an output, it has every value.
    value = final_value(Attempt(None, None).pack(whole * 1, side))
    output = lazy(value, lambda: whole * 1, Modes.now(whole.device))
    found, expected = run(output, real, steps), run(whole * 1, real, steps)
    compare(found, expected, [torch.ones_like(x, dtype=torch.bool) for x in expected])

    # Inside a call, it has the right values wherever it claims to have any.
    while True:
        attempt = Attempt(None, lambda tensor: None)
        try:
            pool = attempt.run(lambda: run(attempt.pack(whole * 1, side), real, steps))  # noqa: B023
            values = [as_dense(final_value(x)) if type(x) is PaddedTensor else None for x in pool]
            break
        except ReadsPadding:
            steps = steps[:-1]
    found = [x if value is None else value.data for x, value in zip(pool, values, strict=True)]
    known = [
        torch.ones_like(x, dtype=torch.bool) if value is None or value.is_known else ~value.unknown.expand(x.shape)
        for x, value in zip(found, values, strict=True)
    ]
    compare(found, run(whole * 1, real, steps), known)
    return int(np.sum([mask.sum() for mask in known[1:]]))
