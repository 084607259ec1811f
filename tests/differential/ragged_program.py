"""A program of ragged ops that runs, line by line as it is written, on a batch and on each item alone."""

import functools
import gc
import linecache
import math
import random
import re
import traceback
import warnings
from collections import Counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import gapless as gl
from gapless.ragged.numbers import Number
from gapless.ragged.stand_ins import StandIn, as_batch
from gapless.ragged.watch import SizeMode
from gapless.torch_private import has_mode
from tests.functions import FUNCTIONS

B = "B"  # in a list of sizes, the batch dim. A tuple is a ragged dim's lengths, and an int is a static size.
TOLERANCE = {"rtol": 1e-7, "atol": 1e-8}


class Variable(NamedTuple):
    name: str
    sizes: list
    dtype: torch.dtype

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.sizes)

    @property
    def batch(self):
        return self.sizes.index(B)

    @property
    def ragged(self):
        return [dim for dim, size in enumerate(self.sizes) if isinstance(size, tuple)]

    @property
    def inner(self):
        """All dims but the batch's."""
        return [dim for dim, size in enumerate(self.sizes) if size != B]


def is_refusal(error):
    """Whether gapless raised it on purpose, where a crash comes from torch, NumPy or a failed assertion."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = last.filename.startswith(gl.__path__[0])
    if "Raised for item" in str(getattr(error, "__notes__", "")):  # torch's, for an op that ran item by item
        return True
    return is_ours and linecache.getline(last.filename, last.lineno).lstrip().startswith("raise ")


def assert_same(ours, theirs, what):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (
        f"{what} is {ours.dtype} {tuple(ours.shape)}, but {theirs.dtype} {tuple(theirs.shape)} alone"
    )
    is_close = torch.equal(ours, theirs) or torch.allclose(ours, theirs, equal_nan=True, **TOLERANCE)
    assert is_close, f"{what} is\n{ours}\nbut alone\n{theirs}"


@functools.cache
def library():
    """The names that every program has."""
    torch.manual_seed(0)
    layers = nn.Module()
    layers.attention = nn.MultiheadAttention(2, 1, batch_first=True)
    layers.lstm, layers.gru = nn.LSTM(2, 2, batch_first=True, bidirectional=True), nn.GRU(2, 2, batch_first=True)
    return {"torch": torch, "F": F, "layers": layers.double(), "math": math, **FUNCTIONS}


def repeated(x, dim, count):
    """With the same order of dims in memory, and the batch dim outermost."""
    if dim is None:
        return x
    order = [dim, *sorted(set(range(x.dim())) - {dim}, key=lambda d: -x.stride(d))]
    return torch.cat([x.permute(order)] * count).contiguous().movedim(list(range(x.dim())), order)


class Program:
    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.count = self.random.choice([1, 2, 2, 3, 3, 4])
        self.together, *self.alone = (dict(library()) for _ in range(1 + self.count))
        self.repeated = [dict(library()) for _ in self.alone]  # dense batches of one item, which show what is a view
        self.notes, self.lines, self.variables, self.leaves, self.tally = {}, [], [], [], Counter()
        self._inputs, self._batch_dims, self._read_only = {}, {}, set()

    def __str__(self):
        used = set(re.findall(r"\w+", " ".join(self.lines)))
        return "\n".join([f"# {name}: {note}" for name, note in self.notes.items() if name in used] + self.lines)

    def lengths(self, longest=5):
        shortest = self.random.choice([0, 1, 1, 2, 3])
        drawn = tuple(self.random.randint(shortest, longest) for _ in range(self.count))
        return drawn[:1] * self.count if self.random.random() < 0.12 else drawn

    def _draw(self, shape, kind):
        """`kind` is float, bool, or the bound of integers."""
        if kind is not float:
            drawn = torch.randint(2 if kind is bool else kind, shape, generator=self.generator)
            return drawn.bool() if kind is bool else drawn
        self.leaves.append(torch.randn(shape, dtype=torch.float64, generator=self.generator).requires_grad_())
        return self.leaves[-1]

    def dense(self, sizes, kind=float):
        """An operand that is as long as the longest item, or longer. An item alone gets its own part of it.

        It is never longer where that length is 1, which could as well mean a broadcast.
        """
        return self._input("d", self._make_dense, sizes, kind)

    def packed(self, sizes, kind=float):
        """A batch with these sizes, whose dims may have been in another order when it was packed."""
        return self._input("x", self._make_packed, sizes, kind)

    def _input(self, letter, make, sizes, kind):
        """It is made once a line uses it."""
        dtype = {float: torch.float64, bool: torch.bool}.get(kind, torch.int64)
        x = Variable(f"{letter}{len(self._inputs)}", list(sizes), dtype)
        self._inputs[x.name] = (x, make, kind)
        return x

    def make(self, name):
        x, make, kind = self._inputs[name]
        self.together[name], parts, how = make(x.sizes, kind)
        self.notes[name], self._batch_dims[name] = f"{x.dtype} {x.sizes}, {how}", x.batch if B in x.sizes else None
        for names, part in zip(self.alone, parts, strict=True):
            names[name] = part
        for names, part in zip(self.repeated, parts, strict=True):
            names[name] = repeated(part.detach(), self._batch_dims[name], self.count)

    def _make_dense(self, sizes, kind):
        spare = self.random.choice([0, 0, 0, 2])
        shape = [self.count if n == B else max(n) + spare * (max(n) != 1) if isinstance(n, tuple) else n for n in sizes]
        whole = self._draw(shape, kind)
        parts = [
            whole[tuple(slice(i, i + 1) if n == B else slice(n[i] if isinstance(n, tuple) else n) for n in sizes)]
            for i in range(self.count)
        ]
        return whole, parts, f"dense {shape}"

    def _make_packed(self, sizes, kind):
        order = [dim for dim, n in enumerate(sizes) if n != B]
        if self.random.random() < 0.25:
            self.random.shuffle(order)
        held, back = [sizes[dim] for dim in order], [[sizes.index(B), *order].index(d) for d in range(len(sizes))]
        items = [self._draw([n[i] if isinstance(n, tuple) else n for n in held], kind) for i in range(self.count)]
        ragged = [dim for dim, n in enumerate(held) if isinstance(n, tuple)]
        whole = gl.pack(items, ragged) if ragged else torch.stack(items)
        return whole.permute(back), [item[None].clone().permute(back) for item in items], f"packed as {[B, *held]}"

    def _storage(self, name):
        return self.alone[0][name].untyped_storage()

    def is_writable(self, x):
        return self._storage(x.name) not in self._read_only

    def _try(self, code, names, copies):
        """Runs on copies of the operands, with each item repeated."""
        trial = dict(library())
        for name in self._batch_dims.keys() & code.co_names:
            x, dim = names[name].detach(), self._batch_dims[name]
            trial[name] = x if dim is None else torch.cat([x] * copies, dim)
        exec(code, trial)
        return trial

    def _note_views(self, name, code):
        """Whether torch's `reshape` copies can depend on the sizes. Then no answer is the right one after a write."""
        for names in self.repeated:
            exec(code, names)
        for operand in self._batch_dims.keys() & code.co_names:
            worlds = (*self.alone, *self.repeated)
            if len({names[name].untyped_storage() is names[operand].untyped_storage() for names in worlds}) > 1:
                self._read_only.update((self._storage(name), self._storage(operand)))
            if (
                self._storage(operand) in self._read_only
                and self.repeated[0][name].untyped_storage() is self.repeated[0][operand].untyped_storage()
            ):
                self._read_only.add(self._storage(name))

    def run(self, line):
        """Adds `line`, which assigns to `y` or works in place, unless an item alone can't run it."""
        name, is_new = f"v{len(self.lines)}", line.startswith("y = ")
        line = name + line[1:] if is_new else line
        code = compile(line, "<program>", "exec")
        for operand in code.co_names:
            if operand in self._inputs and operand not in self.notes:
                self.make(operand)
        try:
            for names in self.alone:
                exec(code, names) if is_new else self._try(code, names, 1)
            doubled = self._try(code, self.alone[0], 2)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            return False
        self.tally["ops"] += 1
        self.lines.append(line)
        try:
            exec(code, self.together)
        except Exception as error:
            if not is_refusal(error):
                raise
            self.tally["ops refused"] += 1
            self.tally["programs with a refusal"] = 1
            self.lines[-1] = f"# refused: {line}  # {str(error).splitlines()[0]}"
            return True
        if is_new:
            self._add(name, doubled[name].shape)
            self._note_views(name, code)
        else:
            for names in self.alone:
                exec(code, names)
        for x in self.variables[-1:] if is_new else self.variables:
            self._compare(x)
        return True

    def _add(self, name, doubled):
        whole, single = self.together[name], self.alone[0][name].shape
        (batch,) = (dim for dim, size in enumerate(doubled) if size != single[dim])
        assert whole.dim() == len(single), f"{name} has shape {whole.shape}, but {single} alone"
        each = zip(*(names[name].shape for names in self.alone), strict=True)
        sizes = [n if isinstance(size, Number) else n[0] for size, n in zip(whole.shape, each, strict=True)]
        sizes[batch], self._batch_dims[name] = B, batch
        self.variables.append(Variable(name, sizes, whole.dtype))

    def _pairs(self, x):
        singles = [names[x.name].squeeze(x.batch) for names in self.alone]
        whole = self.together[x.name]
        if isinstance(whole, StandIn):  # such as `pooled.repeat(1, T)`, of which each item reads its own row
            whole = as_batch(torch.unbind, whole, x.batch, self.count)
        return zip(whole.unbind(x.batch), singles, strict=True)

    def _compare(self, x):
        with torch.no_grad():
            for item, (ours, theirs) in enumerate(self._pairs(x)):
                assert_same(ours, theirs, f"item {item} of {x}")

    def compare_gradients(self):
        """Where an item alone has a gradient that is not finite, any will do."""
        pairs = [pair for x in self.variables for pair in self._pairs(x) if pair[1].requires_grad]
        assert all(ours.requires_grad for ours, _ in pairs), "a result has lost its gradient"
        weights = [torch.randn(single.shape, dtype=single.dtype, generator=self.generator) for _, single in pairs]
        found = []
        for side in (1, 0):
            try:
                results = [pair[side] for pair in pairs]
                found.append(torch.autograd.grad(results, self.leaves, weights, True, materialize_grads=True))
            except RuntimeError as error:
                if side == 0 and "modified by an inplace operation" not in str(error):
                    raise
                self.tally["backward passes refused"] += side == 0
                return
        self.tally["backward passes"] += 1
        for number, (expected, grad) in enumerate(zip(*found, strict=True)):
            assert_same(grad.where(expected.isfinite(), expected), expected, f"the gradient of input {number}")


def check(seed, write):
    """Has `write` fill a program, and returns its counts. A failure shows the program."""
    if has_mode(SizeMode):  # a refusal's traceback holds a size
        gc.collect()
    program = Program(seed)
    program.size = gl.pack([torch.ones(1)]).size(1) if seed % 2 else None  # while one is held, dense ops are watched
    try:
        with warnings.catch_warnings(action="ignore"):
            write(program)
            program.compare_gradients()
    except Exception as error:
        if re.search(r"view .* modified inplace", str(error)):  # a part of a split, or a Function's result
            return program.tally + Counter(["programs that torch stopped"])
        error.add_note(f"GAPLESS_FIRST_SEED={seed} GAPLESS_CASES=1, a batch of {program.count}:\n{program}")
        raise
    finally:
        program.size = None
        for names in (program.together, *program.alone):
            names.clear()  # a checkpoint's lambda holds them from inside autograd's graph
    return program.tally
