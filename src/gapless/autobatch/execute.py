"""Runs a group: each step as one batched call where a rule allows, else shape by shape, else one by one."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..kernels.devices import on_device
from ..kernels.offsets import running_sum
from ..quiet import no_warnings
from ..ragged import RaggedTensor
from .batches import Batch, Column, gathered, joined, ragged_dims, rows_of, runs, sizes_of
from .calls import Call, current_state, in_state, tensors_in
from .draws import BatchDraw, Draw, generator_at, generator_state
from .graph import Node, Program, Step, Value, located_all
from .randomness import Randomness
from .report import MapReport
from .rules import RULES, Each, Group, Unbatchable
from .weights import Weights

_KINDS = 3  # of last dims, up to which they are taken for different features, not for lengths
_LARGE = 4096  # elements: a tensor this large that many calls use is a weight, and is not worth copying for each
_LONG_RUN = 8  # items
_Failure = (Unbatchable, RuntimeError, ValueError, TypeError, IndexError, AssertionError, NotImplementedError)
_TOO_LATE = "The call ran later, so no `except` in the function can catch this. Check its operands before it instead."


class Executor:
    def __init__(self, report: MapReport) -> None:
        self._report, self._state, self._weights = report, current_state(), Weights()
        self._draws: dict[Node, Draw] = {}  # of the current step, if it is random

    def run(self, nodes: list[Node]) -> None:
        programs = [node.program for node in nodes]
        first, size = programs[0], len(nodes)
        columns: list[Any] = list(map(_column, zip(*[node.inputs for node in nodes], strict=True)))
        is_one = programs.count(first) == size
        variants = [] if is_one else list(zip(*[program.steps for program in programs], strict=True))
        for at, (step, spent) in enumerate(zip(first.steps, _spent(first), strict=True)):
            operands = [columns[n] if isinstance(n, int) else Batch(n, None) for n in step.operands]
            if is_one or variants[at].count(step) == size:
                calls = [step.call] * size
            else:
                calls = [each.call for each in variants[at]]
                _hold_own_tensors(variants[at], operands)
            if step.call.is_random:
                self._draws = {node: node.draws[at] for node in nodes if node.draws}
            if step.call.state == self._state:
                columns += self._step(nodes, calls, operands)
            else:
                with in_state(step.call.state):
                    columns += self._step(nodes, calls, operands)
            for n, column in zip(step.operands, operands, strict=True):
                if type(n) is int:  # what was gathered serves the later steps too
                    columns[n] = column
            for n in spent:
                columns[n] = None
        results = [columns[n] for n in first.results]
        for row, node in enumerate(nodes):
            node.columns = results
            node.row = row

    def _step(self, nodes: list[Node], calls: list[Call], operands: list[Column]) -> list[Column]:
        """Replaces the columns in `operands` by what it gathers."""
        call = calls[0]
        if call.first_entry is not None and (found := _entries(calls, operands[0])):
            return [found]
        if call.is_random and any(self._draws[node].batch for node in nodes):
            return self._as_drawn(nodes, calls, operands)
        if len(calls) == 1:
            return self._one_by_one(nodes, calls, operands, "no other call like it was ready")
        if call.promotes_differently:
            return self._one_by_one(nodes, calls, operands, "it mixes dtypes with a tensor of no dims")
        if calls.count(call) == len(calls):
            shapes, is_alike = {call.shapes}, True
        else:
            distinct = set(calls)
            shapes = {each.shapes for each in distinct}
            is_alike = len(shapes) == 1 and len({each.constants for each in distinct}) == 1
            if len(shapes) > 1 and _has_few_kinds(shapes):
                return self._in_parts(nodes, calls, operands, lambda n: _last_dims(calls[n].shapes))
        is_gathered = list not in map(type, operands)
        if not is_gathered and (key := _reason_to_part(call, operands)):
            return self._in_parts(nodes, calls, operands, key)
        rule, reason = RULES.get(call.op), "it has no batched rule"
        attempts = [rule] if rule else []
        if is_alike and not call.is_random:
            attempts.append(_vectorised)
        if attempts:
            group = Group(calls, len(shapes) == 1, self._weights)
            for attempt in attempts:
                try:
                    if not is_gathered:
                        self._gather(call, operands, shapes)
                    if call.is_random:
                        return _randomly(attempt, group, operands, [self._draws[node] for node in nodes])
                    return _checked(group, _apply(attempt, group, operands))
                except _Failure as error:
                    reason = f"{next(iter(str(error).splitlines()), type(error).__name__)}".rstrip(".")
        if is_alike:
            return self._one_by_one(nodes, calls, operands, reason)
        return self._in_parts(nodes, calls, operands, lambda n: (calls[n].shapes, calls[n].constants), reason)

    def _as_drawn(self, nodes: list[Node], calls: list[Call], operands: list[Column]) -> list[Column]:
        """In a replay: the batch that these calls drew in, with zeros for its other calls, gives the same numbers."""
        draws = [self._draws[node] for node in nodes]
        if len({id(draw.batch) for draw in draws}) > 1:
            return self._in_parts(nodes, calls, operands, lambda n: id(draws[n].batch))
        drawn: Any = draws[0].batch
        batches = []
        for place, column in enumerate(operands):
            rows = [batch.row(row) for batch, row in rows_of(column, len(nodes))]
            if drawn.is_shared[place]:
                batches.append(Batch(rows[0], None))
                continue
            parts = [rows[0].new_zeros(call.inputs[place].shape) for call in drawn.calls]
            for draw, row in zip(draws, rows, strict=True):
                parts[draw.row] = row
            batches.append(joined(parts))
        group = Group(drawn.calls, len({call.shapes for call in drawn.calls}) == 1, self._weights)
        with generator_at(calls[0].inputs[0].device, drawn.state):
            found = _checked(group, _apply(RULES[calls[0].op], group, batches))
        return [[rows_of(column, group.size)[draw.row] for draw in draws] for column in found]

    def _gather(self, call: Call, operands: list[Column], shapes: set[tuple[torch.Size, ...]]) -> None:
        """With gradients, which later steps may need. torch refuses that for some views taken under `no_grad`."""
        with torch.enable_grad() if not call.state[0] and self._state[0] else contextlib.nullcontext():
            operands[:] = [gathered(x, len({s[n] for s in shapes}) == 1) for n, x in enumerate(operands)]

    def _in_parts(
        self,
        nodes: list[Node],
        calls: list[Call],
        operands: list[Column],
        key: Callable[[int], Hashable],
        reason: str = "",
    ) -> list[Column]:
        parts: dict[Hashable, list[int]] = {}
        for n in range(len(calls)):
            parts.setdefault(key(n), []).append(n)
        rows = [rows_of(column, len(calls)) for column in operands]
        outputs: list[Any] = [[None] * len(calls) for _ in calls[0].outputs]
        for members in parts.values():
            own_nodes, own_calls = [nodes[n] for n in members], [calls[n] for n in members]
            own_rows: list[Column] = [[column[n] for n in members] for column in rows]
            if len(members) == 1 and reason:
                found = self._one_by_one(own_nodes, own_calls, own_rows, f"{reason}, and no other call had its shapes")
            else:
                found = self._step(own_nodes, own_calls, own_rows)
            for output, column in zip(outputs, found, strict=True):
                for n, row in zip(members, rows_of(column, len(members)), strict=True):
                    output[n] = row
        return outputs

    def _one_by_one(self, nodes: list[Node], calls: list[Call], operands: list[Column], reason: str) -> list[Column]:
        outputs: list[Any] = [[] for _ in calls[0].metas]
        self._report.alone[calls[0].name, reason] += len(calls)
        for n, call in enumerate(calls):
            try:
                tensors = [x.row(n) if isinstance(x, Batch) else x[n][0].lone_row(x[n][1]) for x in operands]
                if call.is_random:
                    results = self._draws[nodes[n]].run_alone(tensors)
                else:
                    results = _alone(call, tensors, self._weights)
                for column, result in zip(outputs, results, strict=True):
                    column.append((Batch(result, None), 0))
            except Exception as error:
                who = f"{call.name} for item {nodes[n].item} of gapless.map"
                error.add_note(f"Raised by {who}, called at\n  {nodes[n].site()}\n{_TOO_LATE}")
                raise
        return outputs


def _alone(call: Call, operands: list[torch.Tensor], weights: Weights) -> list[torch.Tensor]:
    if call.op is torch.Tensor.view:  # a row of a batch need not have the strides that it would have alone
        x, meta = operands[0], call.metas[0]
        return [x.reshape(meta.shape) if x.dtype == meta.dtype else x.contiguous().view(meta.dtype)]
    if call.op is F.linear and not call.kwargs:
        return [weights.linear(*operands)]
    if call.op is F.embedding and not call.kwargs["scale_grad_by_freq"]:
        return [weights.embedding(*operands, **call.kwargs)]
    return call(operands)


def _spent(program: Program) -> list[list[int]]:
    """For each step, the columns that nothing after it needs."""
    spent = program.signature.spent
    if spent is None:
        last = {n: at for at, step in enumerate(program.steps) for n in step.operands if type(n) is int}
        spent = program.signature.spent = [[] for _ in program.steps]
        for n in last.keys() - program.results:
            spent[last[n]].append(n)
    return spent


def _hold_own_tensors(steps: Sequence[Step], operands: list[Column]) -> None:
    """Programs of one signature may each hold a tensor of their own, such as a mask that they made."""
    distinct = {id(step.operands): step.operands for step in steps}.values()
    for place, held in enumerate(steps[0].operands if len(distinct) > 1 else ()):
        if type(held) is not int and any(other[place] is not held for other in distinct):
            operands[place] = [(Batch(step.operands[place], None), 0) for step in steps]  # type: ignore[arg-type]


def _column(values: Sequence[Value]) -> Column:
    """The batch itself, if the values are its rows in order."""
    first: Any = values[0]
    if type(first) is tuple:
        columns, number = first[0].columns, first[1]
        batch = columns[number]
        if type(batch) is Batch and batch.size == len(values):
            for row, value in enumerate(values):
                if type(value) is not tuple or value[1] != number:
                    break
                if (node := value[0]).row != row or node.columns is not columns:
                    break
            else:
                return batch
    elif values.count(first) == len(values):
        return first
    return located_all(values)


def _last_dims(shapes: tuple[torch.Size, ...]) -> Hashable:
    return tuple([shape[-1] for shape in shapes if shape])


def _has_few_kinds(shapes: set[tuple[torch.Size, ...]]) -> bool:
    return 1 < len(set(map(_last_dims, shapes))) <= _KINDS


def _reason_to_part(call: Call, operands: list[Column]) -> Callable[[int], Hashable] | None:
    """What tells apart the calls that should not be gathered into one batch, if any."""
    for column, meta in zip(operands, call.inputs, strict=True):
        if _holds_weights(column, meta.shape.numel()):
            return lambda n: id(column[n][0].tensor)  # type: ignore[index]
    return (lambda n: id(operands[0][n][0])) if _is_in_long_runs(operands[0]) else None  # type: ignore[index]


def _holds_weights(column: Column, elements: int) -> bool:
    if isinstance(column, Batch) or elements < _LARGE or any(batch.size is not None for batch, _ in column):
        return False
    return 1 < len({id(batch.tensor) for batch, _ in column}) <= len(column) // 2


def _is_in_long_runs(column: Column) -> bool:
    """Whether it is all of a few ragged batches. A call on each costs less than packing their items again."""
    if isinstance(column, Batch) or type(column[0][0].tensor) is not RaggedTensor:
        return False
    sizes = [batch.size or 1 for batch in {batch for batch, _ in column}]
    return len(sizes) > 1 and min(sizes) >= _LONG_RUN and sum(sizes) == len(column)


def _entries(calls: list[Call], column: Column) -> Column | None:
    """Indexing along the first dim. A single entry is only an address, and copies nothing."""
    rows, starts = rows_of(column, len(calls)), []
    for call, (batch, row) in zip(calls, rows, strict=True):
        if (entries := batch.entries) is None:
            return None
        starts.append((entries[0], (entries[1][row] if entries[1] else 0) + call.first_entry))  # type: ignore[operator]
    sources, is_single = dict.fromkeys(batch for batch, _ in starts), len(calls[0].shapes[1]) < len(calls[0].shapes[0])
    if is_single and not (len(sources) == 1 and rows[0][0].size is None and len(calls) > 1):
        return starts if calls[0].state[0] or not calls[0].inputs[0].requires_grad else None
    if len(calls) == 1 or len({batch.tensor.shape[1:] for batch in sources}) > 1:
        return None
    offsets = dict(zip(sources, running_sum(np.array([batch.size for batch in sources])).tolist(), strict=False))
    places = np.array([offsets[batch] + start for batch, start in starts])
    whole = torch.cat([batch.tensor for batch in sources]) if len(sources) > 1 else starts[0][0].tensor
    if is_single:  # of a table, which may be far too long to make a view of each entry
        return Batch(whole[on_device(places, whole.device)], len(calls))
    return runs(whole, places, np.array([call.shapes[1] for call in calls]))


def _apply(rule: Any, group: Group, batches: Sequence[Any]) -> list[torch.Tensor]:
    operands: list[Any] = [batch.tensor if batch.size is None else Each(batch.tensor) for batch in batches]
    if Each not in map(type, operands):  # each call may still draw its own random numbers
        operands[0] = Each(group.every(operands[0]))
    if rule is _vectorised:
        return _vectorised(group, operands)
    args, kwargs = group.first.bound(operands)
    return tensors_in(rule(group.first.op, group, *args, **kwargs))


def _randomly(rule: Any, group: Group, batches: Sequence[Any], draws: list[Draw]) -> list[Column]:
    """With each call's own mask; or, if no call has drawn yet, with the numbers that the batched call draws."""
    has_one_order = all(
        type(x.tensor) is not RaggedTensor or len(ragged_dims(sizes_of(x.tensor))) == 1 for x in batches
    )
    if has_one_order and not any(draw.is_made for draw in draws):
        drawn = BatchDraw(group.calls, [x.size is None for x in batches], generator_state(group.first.inputs[0].device))
        dense = [Batch(x.tensor.contiguous(), x.size) if x.is_dense else x for x in batches]  # as a replay has them
        found = _checked(group, _apply(rule, group, dense))
        for row, draw in enumerate(draws):
            draw.batch, draw.row = drawn, row
        return found
    if group.first.randomness is not Randomness.MASK:
        raise Unbatchable("it must draw the loop's random numbers")
    for draw in draws:
        draw.make()
    group.keep = joined([draw.keep for draw in draws if draw.keep is not None]).tensor
    return _checked(group, _apply(rule, group, batches))


def _vectorised(group: Group, operands: list[Any]) -> list[torch.Tensor]:
    dims = tuple(0 if isinstance(x, Each) else None for x in operands)
    with no_warnings():  # torch warns where it loops itself
        run = torch.func.vmap(lambda *tensors: group.first(tensors), dims)
        return run(*(x.tensor if isinstance(x, Each) else x for x in operands))


def _checked(group: Group, results: list[torch.Tensor]) -> list[Column]:
    """A rule's results must have the very shapes and dtypes that the calls would give alone."""
    found: list[Column] = []
    for n, (x, meta) in enumerate(zip(results, group.first.metas, strict=True)):
        if type(x) is RaggedTensor:
            shapes = group.shapes(n)
            sound = x._form.batch_dim == 0 and np.array_equal(sizes_of(x), shapes)
        else:
            sound = x.shape == (group.size, *meta.shape) and (group.is_uniform or not ragged_dims(group.shapes(n)))
        if not sound or x.dtype != meta.dtype:
            raise Unbatchable("its operands broadcast or promote differently in a batch")
        x = x if group.first.state[0] or not x.requires_grad else x.detach()
        if type(x) is RaggedTensor and x._form.layout.axes != len(ragged_dims(shapes)):
            found.append(joined(x.unbind()))
        else:
            found.append(Batch(x, group.size))
    return found
