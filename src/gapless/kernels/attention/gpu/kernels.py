"""Attention in Triton. A program keeps `ROWS` positions of one head, and streams the other side past them.

Backward has one kernel for the queries and one for the keys, so that each owns its results and nothing is atomic.
"""

import triton
import triton.language as tl

from ....jit.gpu import gpu_kernel
from ...dropout.gpu import dropout_factor

TASK_FIELDS = tl.constexpr(7)


@triton.jit
def _task(table: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """The head, then a row of `plan.tile_table`."""
    row = table + (tl.program_id(0) // heads).to(tl.int64) * TASK_FIELDS
    item, query_start, key_start, pair_start = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    queries, keys, first = tl.load(row + 4).to(tl.int32), tl.load(row + 5).to(tl.int32), tl.load(row + 6).to(tl.int32)
    return (tl.program_id(0) % heads).to(tl.int64), item, query_start, key_start, pair_start, queries, keys, first


@triton.jit
def _cells(at: tl.tensor, count: tl.tensor, stride: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """The places and the mask of these rows of a head, whose width is padded to what `tl.dot` takes."""
    feature = tl.arange(0, max(triton.next_power_of_2(DIM), 16))[None, :]
    return at[:, None].to(tl.int64) * stride + feature, (at[:, None] < count) & (feature < DIM)


@triton.jit
def _load(data: tl.tensor, at: tl.tensor, count: tl.tensor, stride: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    places, mask = _cells(at, count, stride, DIM)
    return tl.load(data + places, mask, 0.0)


@triton.jit
def _store(
    data: tl.tensor, at: tl.tensor, count: tl.tensor, heads: tl.tensor, DIM: tl.constexpr, tile: tl.tensor
) -> None:
    places, mask = _cells(at, count, heads * DIM, DIM)
    tl.store(data + places, tile, mask)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, WIDE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, input_precision=PRECISION, out_dtype=WIDE)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on results below the least normal number."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _span(at: tl.tensor, count: tl.tensor, others: tl.tensor, before: tl.tensor, after: tl.tensor) -> tl.tuple:
    """For each of a program's positions: the first one of the other side that it meets, and how many."""
    first = tl.maximum(at - before, 0)
    size = tl.where(at < count, tl.maximum(tl.minimum(at + after + 1, others) - first, 0), 0)
    return first[:, None], size.to(tl.uint32)[:, None]


@triton.jit
def _restricted(
    scores: tl.tensor, own: tl.tensor, other: tl.tensor, span: tl.tuple, bias: tl.tensor, bias_steps: tl.tuple
) -> tl.tensor:
    """The scores with their bias, and -inf outside the span. Unsigned, one comparison tests both its ends."""
    seen = (other[None, :] - span[0]).to(tl.uint32, bitcast=True) < span[1]
    if bias is not None:
        start, own_step, other_step = bias_steps
        places = start + own[:, None] * own_step + other[None, :] * other_step
        scores += tl.load(bias + places, seen, 0.0).to(scores.dtype)
    return tl.where(seen, scores, -float("inf"))


@gpu_kernel
def attention_forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, stats: tl.tensor, table: tl.tensor,
    query_stride: tl.int64, query_head_stride: tl.int64, key_stride: tl.int64, key_head_stride: tl.int64,
    value_stride: tl.int64, value_head_stride: tl.int64, total: tl.int64, heads: tl.int32, group: tl.int32,
    scale: tl.float64, before: tl.int32, after: tl.int32, bias: tl.tensor, bias_item: tl.int64, bias_head: tl.int64,
    bias_query: tl.int64, bias_key: tl.int64, bias_pair: tl.int64, seed: tl.int64, threshold: tl.int32,
    gain: tl.float64, DROPS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDE: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    head, item, query_start, key_start, pair_start, queries, keys, first = _task(table, heads)
    i, factor = first + tl.arange(0, ROWS), tl.full((), scale, WIDE)
    span = _span(i, queries, keys, before, after)
    steps = item * bias_item + head * bias_head + pair_start * bias_pair, bias_query + keys * bias_pair, bias_key
    q = _load(query + query_start * query_stride + head * query_head_stride, i, queries, query_stride, DIM)
    key += key_start * key_stride + head // group * key_head_stride
    value += key_start * value_stride + head // group * value_head_stride
    peak, weight_sum = tl.full((ROWS,), -float("inf"), WIDE), tl.zeros((ROWS,), WIDE)
    mixed = tl.zeros((ROWS, max(triton.next_power_of_2(VALUE_DIM), 16)), WIDE)
    for start in range(tl.maximum(first - before, 0), tl.minimum(first + ROWS + after, keys), COLUMNS):
        j = start + tl.arange(0, COLUMNS)
        scores = _dot(q, tl.trans(_load(key, j, keys, key_stride, DIM)), WIDE, PRECISION) * factor
        scores = _restricted(scores, i, j, span, bias, steps)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(higher == -float("inf"), 0.0, higher)
        weights, decay = _exp(scores - shift[:, None]), _exp(peak - shift)
        peak, weight_sum = higher, weight_sum * decay + tl.sum(weights, 1)
        if DROPS:
            row = (query_start + i[:, None]) * heads + head
            weights *= dropout_factor(row, j[None, :], seed, threshold, tl.full((), gain, WIDE))
        mixed = mixed * decay[:, None] + _dot(weights, _load(value, j, keys, value_stride, VALUE_DIM), WIDE, PRECISION)
    inverse = tl.where(weight_sum == 0, 0.0, 1 / weight_sum)
    _store(out + (query_start * heads + head) * VALUE_DIM, i, queries, heads, VALUE_DIM, mixed * inverse[:, None])
    stats += 2 * head * total + query_start
    tl.store(stats + i, tl.where(peak == -float("inf"), 0.0, peak), i < queries)
    tl.store(stats + total + i, inverse, i < queries)


@gpu_kernel
def attention_backward_queries(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, stats: tl.tensor, table: tl.tensor,
    grad: tl.tensor, deltas: tl.tensor, query_grad: tl.tensor, pair_grad: tl.tensor,
    query_stride: tl.int64, query_head_stride: tl.int64, key_stride: tl.int64, key_head_stride: tl.int64,
    value_stride: tl.int64, value_head_stride: tl.int64, total: tl.int64, heads: tl.int32, group: tl.int32,
    scale: tl.float64, before: tl.int32, after: tl.int32, bias: tl.tensor, bias_item: tl.int64, bias_head: tl.int64,
    bias_query: tl.int64, bias_key: tl.int64, bias_pair: tl.int64, seed: tl.int64, threshold: tl.int32,
    gain: tl.float64, DROPS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDE: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """It also writes the bias's gradient, and for the keys' kernel each query's `deltas`: its output times its grad."""
    head, item, query_start, key_start, pair_start, queries, keys, first = _task(table, heads)
    i, factor = first + tl.arange(0, ROWS), tl.full((), scale, WIDE)
    span = _span(i, queries, keys, before, after)
    steps = item * bias_item + head * bias_head + pair_start * bias_pair, bias_query + keys * bias_pair, bias_key
    q = _load(query + query_start * query_stride + head * query_head_stride, i, queries, query_stride, DIM)
    key += key_start * key_stride + head // group * key_head_stride
    value += key_start * value_stride + head // group * value_head_stride
    own = query_start * heads + head
    g = _load(grad + own * VALUE_DIM, i, queries, heads * VALUE_DIM, VALUE_DIM)
    delta = tl.sum(g.to(WIDE) * _load(out + own * VALUE_DIM, i, queries, heads * VALUE_DIM, VALUE_DIM).to(WIDE), 1)
    tl.store(deltas + head * total + query_start + i, delta, i < queries)
    stats += 2 * head * total + query_start
    peak, inverse = tl.load(stats + i, i < queries, 0.0), tl.load(stats + total + i, i < queries, 0.0)
    summed = tl.zeros(q.shape, WIDE)
    for start in range(tl.maximum(first - before, 0), tl.minimum(first + ROWS + after, keys), COLUMNS):
        j = start + tl.arange(0, COLUMNS)
        k = _load(key, j, keys, key_stride, DIM)
        scores = _dot(q, tl.trans(k), WIDE, PRECISION) * factor
        scores = _restricted(scores, i, j, span, bias, steps)
        weight_grad = _dot(g, tl.trans(_load(value, j, keys, value_stride, VALUE_DIM)), WIDE, PRECISION)
        if DROPS:
            row = (query_start + i[:, None]) * heads + head
            weight_grad *= dropout_factor(row, j[None, :], seed, threshold, tl.full((), gain, WIDE))
        score_grad = _exp(scores - peak[:, None]) * inverse[:, None] * (weight_grad - delta[:, None])
        if pair_grad is not None:
            pair = pair_start + i[:, None].to(tl.int64) * keys + j[None, :]
            tl.store(pair_grad + pair * heads + head, score_grad, (i[:, None] < queries) & (j[None, :] < keys))
        summed += _dot(score_grad, k, WIDE, PRECISION)
    _store(query_grad + own * DIM, i, queries, heads, DIM, summed * factor)


@gpu_kernel
def attention_backward_keys(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, stats: tl.tensor, table: tl.tensor,
    grad: tl.tensor, deltas: tl.tensor, key_grad: tl.tensor, value_grad: tl.tensor,
    query_stride: tl.int64, query_head_stride: tl.int64, key_stride: tl.int64, key_head_stride: tl.int64,
    value_stride: tl.int64, value_head_stride: tl.int64, total: tl.int64, heads: tl.int32, group: tl.int32,
    scale: tl.float64, before: tl.int32, after: tl.int32, bias: tl.tensor, bias_item: tl.int64, bias_head: tl.int64,
    bias_query: tl.int64, bias_key: tl.int64, bias_pair: tl.int64, seed: tl.int64, threshold: tl.int32,
    gain: tl.float64, DROPS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDE: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are `(keys, queries)` here. A program serves all the query heads that share its key head."""
    key_head, item, query_start, key_start, pair_start, queries, keys, first = _task(table, heads // group)
    j, factor = first + tl.arange(0, ROWS), tl.full((), scale, WIDE)
    span = _span(j, keys, queries, after, before)
    k = _load(key + key_start * key_stride + key_head * key_head_stride, j, keys, key_stride, DIM)
    v = _load(value + key_start * value_stride + key_head * value_head_stride, j, keys, value_stride, VALUE_DIM)
    of_keys, of_values = tl.zeros(k.shape, WIDE), tl.zeros(v.shape, WIDE)
    for member in range(group):
        head = key_head * group + member
        steps = item * bias_item + head * bias_head + pair_start * bias_pair, bias_key, bias_query + keys * bias_pair
        own_query = query + query_start * query_stride + head * query_head_stride
        own_grad, own_stats = grad + (query_start * heads + head) * VALUE_DIM, stats + 2 * head * total + query_start
        for start in range(tl.maximum(first - after, 0), tl.minimum(first + ROWS + before, queries), COLUMNS):
            i = start + tl.arange(0, COLUMNS)
            q = _load(own_query, i, queries, query_stride, DIM)
            g = _load(own_grad, i, queries, heads * VALUE_DIM, VALUE_DIM)
            peak, inverse = tl.load(own_stats + i, i < queries, 0.0), tl.load(own_stats + total + i, i < queries, 0.0)
            scores = _dot(k, tl.trans(q), WIDE, PRECISION) * factor
            scores = _restricted(scores, j, i, span, bias, steps)
            weights = _exp(scores - peak[None, :]) * inverse[None, :]
            kept, weight_grad = weights, _dot(v, tl.trans(g), WIDE, PRECISION)
            if DROPS:
                row = (query_start + i[None, :]) * heads + head
                drop = dropout_factor(row, j[:, None], seed, threshold, tl.full((), gain, WIDE))
                kept, weight_grad = weights * drop, weight_grad * drop
            delta = tl.load(deltas + head * total + query_start + i, i < queries, 0.0)
            of_values += _dot(kept, g, WIDE, PRECISION)
            of_keys += _dot(weights * (weight_grad - delta[None, :]), q, WIDE, PRECISION)
    own = key_start * (heads // group) + key_head
    _store(key_grad + own * DIM, j, keys, heads // group, DIM, of_keys * factor)
    _store(value_grad + own * VALUE_DIM, j, keys, heads // group, VALUE_DIM, of_values)
