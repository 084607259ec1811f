"""A call of attention, and how it is cut into tasks. A plan is plain data, worked out once for each batch."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from ..devices import host_tensor
from ..offsets import Integers, Offsets, running_sum, spans

# The columns of a task table. A task covers heads [head, head_stop) and positions [first, last) of one item:
# query heads and queries in forward, key heads and keys in backward.
FIELDS = (
    "item", "query_start", "queries", "key_start", "keys", "pair_start",
    "head", "head_stop", "first", "last", "grad_start",
)  # fmt: skip
_TASKS_PER_THREAD = 8  # the last task then idles the other threads for at most an eighth of the time
_ROW_COST = 16  # copying a row in and out costs about as much as this many scores
UNLIMITED = 2**40  # a window wider than any item, whose sums stay far from overflow
PAIR_STRIDES = ("item", "head", "query", "key", "pair")


class Variant(NamedTuple):
    """What a model fixes, and so what the code is specialised on."""

    dtype: torch.dtype
    dim: int
    value_dim: int
    bias: torch.dtype | None
    dropout: bool

    def __str__(self) -> str:
        dims = str(self.dim) if self.dim == self.value_dim else f"{self.dim} and {self.value_dim}"
        return f"{self.dtype}, heads of {dims}" + ", bias" * (self.bias is not None) + ", dropout" * self.dropout


class AttentionArguments(NamedTuple):
    """The checked arguments of one attention."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    queries: Offsets
    keys: Offsets
    bias: torch.Tensor | None
    seed: torch.Tensor | None
    scale: float
    before: int
    after: int
    p: float

    @property
    def variant(self) -> Variant:
        bias = None if self.bias is None else self.bias.dtype
        return Variant(self.query.dtype, self.query.size(2), self.value.size(2), bias, self.seed is not None)

    @property
    def pairs(self) -> int:
        return int(self.queries.lengths @ self.keys.lengths)

    @property
    def plain(self) -> tuple[Any, ...]:
        """As the operator and the reference take them."""
        return *self[:3], self.queries.tensor, self.keys.tensor, *self[5:]


def pair_strides(name: str, tensor: torch.Tensor | None) -> dict[str, Any]:
    """A kernel's arguments for an entry of each query and key: dense with four dims, or packed as `(pairs, heads)`."""
    strides = [0] * len(PAIR_STRIDES)
    if tensor is not None:
        strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        strides = [*strides, 0] if tensor.dim() == 4 else [0, strides[1], 0, strides[0], strides[0]]
    return {name: tensor} | {f"{name}_{s}": stride for s, stride in zip(PAIR_STRIDES, strides, strict=True)}


class Problem(NamedTuple):
    queries: Offsets
    keys: Offsets
    heads: int  # those that tasks divide
    before: int
    after: int
    threads: int


class Plan(NamedTuple):
    tasks: torch.Tensor  # (tasks, FIELDS), the costliest first
    scores: int  # about how many are computed
    spare_rows: torch.Tensor  # backward: the query that each row past the end of the query gradient adds to


@functools.lru_cache(maxsize=16)
def forward_plan(problem: Problem, tile: int, most: int) -> Plan:
    """Tasks of at most `most` queries, in multiples of `tile`. Short items keep their heads together."""
    lengths, cost = problem.queries.lengths, _cost_of_a_head(problem)
    share = _share(problem, cost, _TASKS_PER_THREAD)
    size = np.clip(_divide_up(_divide_up(lengths, _divide_up(cost, share)), tile) * tile, tile, most)
    item, part = spans(_divide_up(lengths, size))
    first = part * size[item]
    last = np.minimum(first + size[item], lengths[item])
    seen = np.minimum(last + problem.after, problem.keys.lengths[item]) - np.maximum(first - problem.before, 0)
    part_cost = (last - first) * (np.maximum(seen, 0) + _ROW_COST)
    return _plan(problem, item, first, last, part_cost, share, problem.queries.starts[item], item[:0])


@functools.lru_cache(maxsize=16)
def backward_plan(problem: Problem, tile: int) -> Plan:
    """Tasks own their keys' gradients. All the keys of a head are one task unless that would idle threads.

    Where a head is split, each part after the first writes its share of the query gradient to spare rows,
    to be added afterwards. Unlike atomics, that gives the same bits on every run.
    """
    queries, lengths, cost = problem.queries, problem.keys.lengths, _cost_of_a_head(problem)
    share = _share(problem, cost, 2)
    parts = np.clip(_divide_up(cost, share), 1, np.maximum(lengths // tile, 1))
    item, part = spans(parts)
    # Under a causal mask, key j is seen by n - j queries: equal areas of that triangle balance the parts.
    triangular = (problem.after < queries.lengths // 2) & (problem.before >= queries.lengths // 2)
    first, last = (
        np.rint(np.where(triangular[item], 1 - np.sqrt(1 - done), done) * lengths[item]).astype(np.int64)
        for done in (part / parts[item], (part + 1) / parts[item])
    )
    spare = np.where(part > 0, queries.lengths[item], 0)
    grad_start = np.where(part > 0, queries.total + running_sum(spare)[:-1], queries.starts[item])
    owner, position = spans(spare)
    small = _share(problem, cost, _TASKS_PER_THREAD)
    spare_rows = queries.starts[item[owner]] + position
    return _plan(problem, item, first, last, (cost // parts)[item], small, grad_start, spare_rows)


def tile_table(queries: Offsets, keys: Offsets, of_keys: bool, rows: int) -> Integers:
    """For GPUs, whose tasks all take `rows` queries or keys. Those that stream the most past them come first.

    A task is its item, where that one's queries, keys and pairs start, its numbers of queries and keys, and the first
    position.
    """
    own, other = (keys, queries) if of_keys else (queries, keys)
    item, part = spans(_divide_up(own.lengths, rows))
    of_item = queries.starts, keys.starts, running_sum(queries.lengths * keys.lengths), queries.lengths, keys.lengths
    table = np.stack((item, *(column[item] for column in of_item), part * rows), axis=1)
    return table[np.argsort(-other.lengths[item], kind="stable")]


def _cost_of_a_head(problem: Problem) -> Integers:
    queries, keys = problem.queries.lengths, problem.keys.lengths
    return queries * np.minimum(keys, problem.before + problem.after + 1) + _ROW_COST * (queries + keys) + 1


def _share(problem: Problem, cost: Integers, tasks_per_thread: int) -> int:
    """The most that one task should cost."""
    total = int(cost.sum()) * problem.heads
    return max(total // (problem.threads * tasks_per_thread) if problem.threads > 1 else total, 1)


def _plan(
    problem: Problem,
    item: Integers,
    first: Integers,
    last: Integers,
    cost: Integers,
    share: int,
    grad_start: Integers,
    spare_rows: Integers,
) -> Plan:
    """Gives each part of an item as many heads to a task as fit in `share`."""
    queries, keys = problem.queries, problem.keys
    together = np.clip(share // np.maximum(cost, 1), 1, problem.heads)
    part, group = spans(_divide_up(problem.heads, together))
    head = group * together[part]
    head_stop = np.minimum(head + together[part], problem.heads)
    pair_starts = running_sum(queries.lengths * keys.lengths)
    of_item = (queries.starts, queries.lengths, keys.starts, keys.lengths, pair_starts)
    columns = (item[part], *(column[item[part]] for column in of_item), head, head_stop)
    table = np.stack((*columns, first[part], last[part], grad_start[part]), axis=1)
    task_cost = cost[part] * (head_stop - head)
    order = np.argsort(-task_cost, kind="stable")
    return Plan(host_tensor(table[order]), int(task_cost.sum()), host_tensor(spare_rows))


def _divide_up(a: Integers | int, b: Integers | int) -> Integers:
    return -(-np.asarray(a) // b)
