"""The backward kernel."""

from types import SimpleNamespace

from ....jit import Builder, Value, exp, kernel, maximum, minimum, where
from ....jit.tiles import clear_tile, multiply, new_tile, store_tile
from ..plan import Variant
from .steps import Attention, Block, Heads, Pairs


@kernel
def attention_backward(k: Builder, variant: Variant, bias_grad: bool) -> None:
    """Keys and their gradients stay resident while tiles of queries stream past. Weights are recomputed."""
    a = Attention(k, variant, operands=2)
    dim, value_dim, dtype, lanes = variant.dim, variant.value_dim, a.dtype, a.lanes
    tile, key_tile, resident = a.tiling
    grad, key_grad, value_grad = (Heads(k, name, variant.dtype) for name in ("grad", "key_grad", "value_grad"))
    query_grad = Heads(k, "query_grad", dtype)  # summed across blocks of keys, so never a half
    pair_grad = Pairs(k, "bias_grad", dtype) if bias_grad else None
    f = a.factors
    keys, values = f.new_across(resident, dim), f.new_across(resident, value_dim)
    keys_down = f.new_down(resident, dim) if a.is_paired else keys
    key_sums, value_sums = new_tile(k, dtype, resident, dim), new_tile(k, dtype, resident, value_dim)
    queries, query_panel, query_sums = f.new_down(tile, dim), f.new_down(dim, tile), new_tile(k, dtype, tile, dim)
    grads, grad_panel = f.new_down(tile, value_dim), f.new_down(value_dim, tile)
    score_grads, deltas = new_tile(k, dtype, key_tile, tile), k.scratch(dtype, tile)

    def load_queries(row: Value, head: Value, count: Value) -> None:
        """Queries and output gradients, each both ways round, and each query's `grad . out`."""
        given = a.query.at(row, head), grad.at(row, head)
        f.load_down(queries, given[0], count, dim, a.early_scale)
        f.load_down(grads, given[1], count, value_dim)
        query_rows, grad_rows = given if a.is_paired else (queries, grads)
        f.load_transposed(query_panel, query_rows, count, dim)
        f.load_transposed(grad_panel, grad_rows, count, value_dim)
        with k.loop(0, count) as i:
            dot = k.variable(k.vector(0, dtype))
            for j, tail in k.strips(value_dim, lanes):
                dot.fma(grad_rows.at(i).data.load(j, tail), a.out.at(row + i, head).data.load(j, tail))
            deltas[i] = dot.reduce(Value.__add__)

    def differentiate_softmax(row: Value, head: Value, block: Block) -> None:
        """Turns scores into dropped weights, and the weights' gradients into the scores'."""
        peaks, inverses = a.stats(row, head)
        with k.loop(0, block.queries, lanes) as i:
            peak, inverse, delta = (source.load(i, block.queries - i) for source in (peaks, inverses, deltas))
            row_key = a.dropout_key(row + i, head)
            with k.loop(0, block.keys, unroll=2) as j:
                score, score_grad = a.scores.at(j, i).data, score_grads.at(j, i).data
                weight = exp(score.load() - peak) * inverse
                kept, weight_grad = a.dropped(row_key, j, weight, score_grad.load())
                score.store(0, kept)
                score_grad.store(0, weight * (weight_grad - delta))

    def visit(task: SimpleNamespace, head: Value, at: Value, count: Value, start: Value, span: Value) -> None:
        """A tile of queries against the resident keys."""
        row, (low, high) = task.query_start + at, a.visible(at, count, start, start + span)
        clear_tile(k, query_sums, count)
        with k.when(low < high):
            load_queries(row, head, count)
        with k.blocks(low, high, key_tile) as (first, size):
            block, j = Block(at, count, first, size), first - start
            a.score(task, head, keys.at(j), query_panel, block)
            multiply(k, score_grads, values.at(j), grad_panel, size, value_dim, count, False)
            differentiate_softmax(row, head, block)
            multiply(k, value_sums.at(j), f.left(a.scores, key_tile, size, count), grads, size, count, value_dim, True)
            multiply(k, key_sums.at(j), f.left(score_grads, key_tile, size, count), queries, size, count, dim, True)
            by_query = f.left(score_grads, key_tile, size, count, transposed=True)
            multiply(k, query_sums, by_query, keys_down.at(j // f.step), count, size, dim, True)
            if pair_grad:
                store_tile(k, pair_grad.of(task, head).at(first, at), score_grads, size, count)
        target, is_first = query_grad.at(task.grad_start + at, head), start.equals(task.first)
        with k.when(is_first):
            store_tile(k, target, query_sums, count, dim, a.scale)
        with k.when(~is_first):
            store_tile(k, target, query_sums, count, dim, a.scale, True)

    with a.tasks() as task, k.loop(task.head, task.head_stop) as key_head:
        # The first block of keys writes every query's gradient, so there is one even without keys.
        with k.loop(task.first, maximum(task.last, task.first + 1), resident) as start:
            row, span = task.key_start + start, minimum(task.last - start, resident)
            f.load_across(keys, a.key.at(row, key_head), span, dim)
            if a.is_paired:
                f.load_down(keys_down, a.key.at(row, key_head), span, dim)
            f.load_across(values, a.value.at(row, key_head), span, value_dim)
            clear_tile(k, key_sums, span)
            clear_tile(k, value_sums, span)
            is_first = start.equals(task.first)
            low = where(is_first, 0, maximum(start - a.after, 0))
            high = where(is_first, task.queries, minimum(start + span + a.before, task.queries))
            with k.loop(key_head * a.group, (key_head + 1) * a.group) as head, k.blocks(low, high, tile) as (at, count):
                visit(task, head, at, count, start, span)
            store_tile(k, key_grad.at(row, key_head), key_sums, span, dim, a.late_scale)
            store_tile(k, value_grad.at(row, key_head), value_sums, span, value_dim)
