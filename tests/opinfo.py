"""Drives PyTorch's own OpInfo samples through a library's ragged batches, forward and backward.

A sample's dim 0 is the batch, or a batch dim is put in front of it; then dim 1, or the last dim, is ragged.
With all lengths equal, the answer must be the dense one. With different lengths, it must be that of each
item alone, wherever the dense op treats the items alone too.
"""

import contextlib
import itertools
import os
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gapless as gl
from gapless.kernels import devices

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the profiler quiet
OPS = {info.name + f".{info.variant_test_name}" * bool(info.variant_test_name): info for info in op_db}
PACKED, LOOPED, RAISES, WRONG = "packed", "item by item", "raises", "wrong"


class Gapless:
    def pack(self, items, dim):
        return gl.pack(items, dim - 1)

    def items(self, result):
        return result.unbind(0)

    def dense(self, result):
        return result.padded() if isinstance(result, gl.RaggedTensor) else result


class Trial(NamedTuple):
    """One call: its flattened arguments, and which of them are ragged or have a row for each item."""

    op: object
    leaves: list
    spec: object
    dim: int
    ragged: list[int]
    per_item: list[int]

    def call(self, changes):
        first, args, kwargs = tree_unflatten([changes.get(n, _copy(x)) for n, x in enumerate(self.leaves)], self.spec)
        return [x for x in tree_leaves(self.op(first, *args, **kwargs), _is_tensor) if _is_tensor(x)]

    def items(self, lengths):
        """Fresh leaves for each ragged argument's items."""
        return {
            n: [_leaf(row.narrow(self.dim - 1, 0, size)) for row, size in zip(itertools.cycle(self.leaves[n]), lengths)]
            for n in self.ragged
        }

    def alone(self, items):
        calls = (
            {n: rows[i][None].clone() for n, rows in items.items()}
            | {n: self.leaves[n][i : i + 1].clone() for n in self.per_item}
            for i in range(len(items[self.ragged[0]]))
        )
        return list(zip(*map(self.call, calls), strict=True))

    def packed(self, library, items):
        return {n: library.pack(rows, self.dim) for n, rows in items.items()}


def _is_tensor(x):
    return hasattr(x, "requires_grad")


def _copy(x):
    return x.clone() if isinstance(x, torch.Tensor) else x


def _leaf(x):
    return x.detach().clone().requires_grad_(x.is_floating_point())


def trials(info, limit):
    dtypes = info.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float64, torch.float32, torch.int64, torch.bool) if d in dtypes), None)
    if dtype is None or getattr(info, "has_nondeterministic_output", False) or "empty" in info.name:
        return
    if info.variant_test_name == "singular":  # pinv at its cut-off: any two ways of rounding disagree
        return
    if info.name == "lu_unpack":  # torch itself writes out of bounds when its operands are cut to other sizes
        return
    samples = list(info.sample_inputs("cpu", dtype))
    for sample, lift in itertools.product(samples[:: -(-len(samples) // limit) or 1], (False, True)):
        leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
        if tensors[:1] != [0] or any(leaves[n].layout != torch.strided for n in tensors):
            continue
        if lift:
            for n in [n for n in tensors if leaves[n].shape == leaves[0].shape]:
                x = leaves[n]
                leaves[n] = torch.stack([x, x * 0.9, x * 0.8] if x.is_floating_point() else [x, x, x])
        first = leaves[0]
        for dim in sorted({1, first.dim() - 1}) if first.dim() > 1 and first.numel() and len(first) > 1 else ():
            batched = [n for n in tensors if leaves[n].dim() == first.dim() and len(leaves[n]) == len(first)]
            ragged = [n for n in batched if leaves[n].size(dim) == first.size(dim)]
            if first.size(dim) > 1:
                yield Trial(info, leaves, spec, dim, ragged, [n for n in batched if n not in ragged])


class _NoticesRandomness(TorchDispatchMode):
    random = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.random |= torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op)
        return op(*args, **kwargs or {})


def _close(ours, theirs):
    tolerance = {} if all(x.dtype != torch.float32 for x in theirs) else {"rtol": 1e-4, "atol": 1e-4}
    try:
        # A batch of no items has no longest length, so only a shape with elements can be compared.
        pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.numel() or b.numel()]
        torch.testing.assert_close([a for a, _ in pairs], [b for _, b in pairs], equal_nan=True, **tolerance)
    except (AssertionError, TypeError, ValueError):
        return False
    return True


def _agree(ours, theirs, items):
    """In values and, where torch has them, gradients. A missing gradient counts as wrong; an error does not."""
    if not _close(ours, theirs):
        return False
    if any(y.isnan().any() for y in theirs):  # the gradient of NaN means nothing
        return True
    tracked = [n for n, y in enumerate(theirs) if y.requires_grad]
    inputs = [x for rows in items.values() for x in rows if x.requires_grad]
    if not inputs:
        return True
    seeds = [torch.randn_like(theirs[n]) for n in tracked]

    def gradients(results):
        return torch.autograd.grad([results[n] for n in tracked], inputs, seeds, materialize_grads=True)

    try:
        expected = gradients(theirs)
    except RuntimeError:
        return True
    finite = [x.isfinite() for x in expected]
    found = gradients(ours) if all(ours[n].requires_grad for n in tracked) else None
    return found is not None and _close(*([x[ok] for x, ok in zip(g, finite, strict=True)] for g in (found, expected)))


def _aten_calls(trial, library, lengths):
    operands = trial.packed(library, trial.items(lengths))
    times = len(lengths) // len(trial.leaves[0])
    operands |= {n: torch.cat([trial.leaves[n]] * times) for n in trial.per_item}
    with torch.no_grad():
        trial.call(operands)
        with torch.autograd.profiler.profile(use_kineto=False) as profile:
            trial.call(operands)
    return sum(event.name.startswith("aten::") and event.cpu_parent is None for event in profile.function_events)


def _is_packed(trial, library, lengths):
    """Whether the number of torch calls stays the same when the batch grows. The same test for any library."""
    with contextlib.suppress(Exception):
        return _aten_calls(trial, library, lengths * 3) < _aten_calls(trial, library, lengths) + len(lengths)
    return False


def judge(trial, library, want_packed):
    """The outcomes of one trial: none if the sample can't be used."""
    size, count = trial.leaves[0].size(trial.dim), len(trial.leaves[0])
    full, lengths = trial.items([size] * count), [max(size - i % 3, 1) for i in range(count)]
    try:
        with _NoticesRandomness() as mode, torch.no_grad():
            trial.call({})
        dense = trial.call({n: torch.stack(rows) for n, rows in full.items()})
    except Exception:
        return
    if mode.random or not dense:
        return
    with contextlib.suppress(Exception):  # raising is never wrong
        if not _agree([library.dense(y) for y in trial.call(trial.packed(library, full))], dense, full):
            yield WRONG
    try:
        if not _close([torch.cat(column) for column in trial.alone(full)], dense):
            return
        items = trial.items(lengths)
        expected = [y.squeeze(0) for column in trial.alone(items) for y in column]
        if any(len(y) != 1 for column in trial.alone(items) for y in column):
            return
    except Exception:
        return
    try:
        right = _agree([x for y in trial.call(trial.packed(library, items)) for x in library.items(y)], expected, items)
    except Exception:
        yield RAISES
    else:
        yield WRONG if not right else PACKED if want_packed and _is_packed(trial, library, lengths) else LOOPED


def outcomes_with_a_size(name, limit):
    """Each number among the arguments is replaced, in turn, by one that differs between the items."""
    found, library = Counter(), Gapless()
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        for trial in trials(OPS[name], limit):
            size = trial.leaves[0].size(trial.dim)
            lengths = [size - i % 2 for i in range(len(trial.leaves[0]))]
            for at in [n for n, x in enumerate(trial.leaves) if type(x) in (int, float)]:
                items = trial.items(lengths)
                try:
                    with _NoticesRandomness() as mode:
                        singles = [_alone_with(trial, items, item, at, size - n) for item, n in enumerate(lengths)]
                    operands = trial.packed(library, items)
                    number = trial.leaves[at] + (size - operands[0].size(trial.dim))
                    ours = [x for y in trial.call(operands | {at: number}) for x in library.items(y)]
                except Exception:
                    continue
                if len(set(map(len, singles))) > 1:  # the items get different numbers of results
                    found[WRONG] += 1
                    continue
                expected = [y for column in zip(*singles, strict=True) for y in column]
                if not mode.random and all(y.shape[:1] == (1,) for y in expected) and len(ours) == len(expected):
                    found[LOOPED if _close(ours, [y[0] for y in expected]) else WRONG] += 1
    devices._warned.clear()
    return found


def _alone_with(trial, items, item, at, more):
    operands = {n: rows[item][None].clone() for n, rows in items.items()}
    operands |= {n: trial.leaves[n][item : item + 1].clone() for n in trial.per_item}
    return trial.call(operands | {at: trial.leaves[at] + more})


def outcomes(name, library, limit, count_calls=False, in_place=False):
    """How many trials of an op ended each way. Without `count_calls`, every right one counts as LOOPED."""
    found = Counter()
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for trial in trials(OPS[name], limit):
            if in_place:
                trial = trial._replace(op=OPS[name].inplace_variant)
            # Counting calls is slow, so only a few trials spread over the samples get it.
            wanted = count_calls and not found[PACKED] and (found[LOOPED] < 4 or found[LOOPED] % 5 == 0)
            found.update(judge(trial, library, wanted))
    devices._warned.clear()
    return found
