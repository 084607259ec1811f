"""The forward kernel."""

import torch

from ....jit import Builder, Value, exp, kernel, maximum, round_up, where
from ....jit.tiles import clear_tile, multiply, new_tile, store_tile
from ..plan import Variant
from .steps import Attention, Block, finite


@kernel
def attention_forward(k: Builder, variant: Variant) -> None:
    """A task's queries stay resident while blocks of keys stream past, with a running softmax."""
    a = Attention(k, variant, operands=1)
    dim, value_dim, dtype, lanes = variant.dim, variant.value_dim, a.dtype, a.lanes
    tile, key_tile, resident = a.tiling
    f = a.factors
    panel_rows = round_up(dim, f.step * lanes) // f.step
    panels = f.new_down(resident // tile * panel_rows * f.step, tile)  # each tile's queries, transposed
    keys, values = f.new_across(key_tile, dim), f.new_down(key_tile, value_dim)
    outputs = new_tile(k, dtype, resident, value_dim)
    peaks, sums, decays = k.scratch(dtype, resident), k.scratch(dtype, resident), k.scratch(dtype, tile)

    def soften(row: Value, head: Value, at: Value, block: Block) -> None:
        """Turns scores into weights, and leaves in `decays` what the earlier outputs must shrink by."""
        with k.loop(0, block.queries, lanes) as i:
            column, old = a.scores.at(0, i), peaks.load(at + i)
            peak, total = k.variable(old), k.variable(k.vector(0, dtype))
            with k.loop(0, block.keys, unroll=4) as j:
                peak.set(maximum(column.at(j).data.load(), peak))
            shift, row_key = finite(peak), a.dropout_key(row + i, head)
            with k.loop(0, block.keys, unroll=2) as j:
                weight = exp(column.at(j).data.load() - shift)
                total.set(total + weight)
                column.at(j).data.store(0, *a.dropped(row_key, j, weight))
            decay = exp(old - shift)
            decays.store(i, decay)
            peaks.store(at + i, peak)
            sums.store(at + i, sums.load(at + i) * decay + total)

    with a.tasks() as task, k.loop(task.head, task.head_stop) as head:
        row, count = task.query_start + task.first, task.last - task.first
        with k.blocks(0, count, tile) as (at, size):
            f.load_transposed(panels.at(at // tile * panel_rows), a.query.at(row + at, head), size, dim, a.early_scale)
        clear_tile(k, outputs, count)
        with k.loop(0, count, lanes) as i:
            peaks.store(i, k.vector(-torch.inf, dtype))
            sums.store(i, k.vector(0, dtype))

        with k.blocks(*a.visible(task.first, count, k.value(0, torch.int64), task.keys), key_tile) as (start, span):
            f.load_across(keys, a.key.at(task.key_start + start, head // a.group), span, dim)
            f.load_down(values, a.value.at(task.key_start + start, head // a.group), span, value_dim)
            with k.blocks(0, count, tile) as (at, size):
                low, high = a.visible(task.first + at, size, start, start + span)
                with k.when(low < high):
                    block = Block(task.first + at, size, low, high - low)
                    a.score(task, head, keys.at(low - start), panels.at(at // tile * panel_rows), block)
                    soften(row + at, head, at, block)
                    weights = f.left(a.scores, key_tile, block.keys, size, transposed=True)
                    seen = values.at((low - start) // f.step)
                    multiply(k, outputs.at(at), weights, seen, size, block.keys, value_dim, decays)

        saved_peaks, saved_inverses = a.stats(row, head)
        for n, tail in k.strips(count, lanes):
            total = sums.load(n)
            inverse = where(total.equals(0), 0.0, 1 / total)
            sums.store(n, inverse)
            saved_peaks.store(n, finite(peaks.load(n)), tail)
            saved_inverses.store(n, inverse, tail)
        store_tile(k, a.out.at(row, head), outputs, count, value_dim, sums)
