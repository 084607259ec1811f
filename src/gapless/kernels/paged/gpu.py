"""The paged cache in Triton. A program takes `ROWS` queries of one key head, and streams its keys past them."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ...jit import gpu
from ...jit.gpu import Tile, gpu_kernel, power_of_two, tiles_in
from ..devices import on_device
from ..first_run import Draw, guarded
from ..memory import unit_stride
from . import plan, reference
from .plan import PAGE, PIECE, Layer, Memory, Reads, Variant

_PAGE, _FIELDS = tl.constexpr(PAGE), tl.constexpr(len(plan.FIELDS))
_EXAMPLES = [Variant(torch.bfloat16, 2, 3, 64, 64, True, False), Variant(torch.float32, 2, 1, 24, 8, True, True)]


@triton.jit
def _places(
    pages: tl.tensor, slot: tl.tensor, is_real: tl.tensor, start: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(pages + slot // _PAGE, is_real, 0) + start + (head * _PAGE + slot % _PAGE) * WIDTH


@gpu_kernel
def paged_append(
    key: tl.tensor, value: tl.tensor, memory: tl.tensor, pages: tl.tensor, slots: tl.tensor, key_stride: tl.int64,
    key_head_stride: tl.int64, value_stride: tl.int64, value_head_stride: tl.int64, start: tl.int64, tokens: tl.int64,
    heads: tl.int32, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) % heads).to(tl.int64)
    row = (tl.program_id(0) // heads).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_real = row < tokens
    target = memory + _places(pages, tl.load(slots + row, is_real, 0), is_real, start, head, DIM + VALUE_DIM)
    feature = tl.arange(0, triton.next_power_of_2(max(DIM, VALUE_DIM)))[None, :]
    of_key, of_value = is_real & (feature < DIM), is_real & (feature < VALUE_DIM)
    tl.store(target + feature, tl.load(key + row * key_stride + head * key_head_stride + feature, of_key), of_key)
    values = tl.load(value + row * value_stride + head * value_head_stride + feature, of_value)
    tl.store(target + DIM + feature, values, of_value)


@gpu_kernel
def paged_attention(
    query: tl.tensor, out: tl.tensor, memory: tl.tensor, pages: tl.tensor, pieces: tl.tensor, slots: tl.tensor,
    bias: tl.tensor, query_stride: tl.int64, query_head_stride: tl.int64, start: tl.int64, reach: tl.int64,
    window: tl.int32, parts: tl.int32, heads: tl.int32, scale: tl.float64, GROUP: tl.constexpr, DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, IS_CAUSAL: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The query heads that share a key head fill the rows of one product, so a decoding step uses the tensor cores."""
    number = tl.program_id(0)
    part, head = number % parts, (number // parts % heads).to(tl.int64)
    piece = pieces + 1 + (number // parts // heads).to(tl.int64) * _FIELDS
    first_row, first_slot = tl.load(piece), tl.load(piece + 2)
    tokens, keys = tl.load(piece + 1).to(tl.int32), tl.load(piece + 3).to(tl.int32)
    i = part * ROWS + tl.arange(0, ROWS)[:, None]
    row, query_head, is_query = first_row + i // GROUP, head * GROUP + i % GROUP, i < tokens * GROUP
    own = keys - tokens + i // GROUP
    feature = tl.arange(0, max(triton.next_power_of_2(DIM), 16))[None, :]
    value_feature = tl.arange(0, max(triton.next_power_of_2(VALUE_DIM), 16))[None, :]
    at = row * query_stride + query_head * query_head_stride + feature
    queries = tl.load(query + at, is_query & (feature < DIM), 0.0)

    peak, total = tl.full((ROWS, 1), -float("inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    result = tl.zeros((ROWS, max(triton.next_power_of_2(VALUE_DIM), 16)), tl.float32)
    lowest = tl.maximum(keys - tokens + 1 - window, 0) * IS_CAUSAL
    for first in range(lowest, tl.where(part * ROWS < tokens * GROUP, keys, 0), COLUMNS):
        j = first + tl.arange(0, COLUMNS)
        is_key = j[:, None] < keys
        slot = tl.load(slots + first_slot + j[:, None], is_key, 0)
        stored = memory + _places(pages, slot, is_key, start, head, DIM + VALUE_DIM)
        block = tl.load(stored + feature, is_key & (feature < DIM), 0.0)
        scores = tl.dot(queries, tl.trans(block), input_precision=PRECISION) * tl.full((), scale, tl.float32)
        is_seen = is_query & (j[None, :] < keys)
        if IS_CAUSAL:
            is_seen &= (j[None, :] <= own) & (j[None, :] > own - window)
        if bias is not None:
            scores += tl.load(bias + (query_head + 1) * reach - 1 - own + j[None, :], is_seen, 0.0)
        scores = tl.where(is_seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(higher == -float("inf"), 0.0, higher)
        weights, decay = tl.exp(scores - shift), tl.exp(peak - shift)
        values = tl.load(stored + DIM + value_feature, is_key & (value_feature < VALUE_DIM), 0.0)
        result = result * decay + tl.dot(weights.to(values.dtype), values, input_precision=PRECISION)
        peak, total = higher, total * decay + tl.sum(weights, 1, keep_dims=True)
    at = (row * heads * GROUP + query_head) * VALUE_DIM + value_feature
    tl.store(out + at, result / total, is_query & (value_feature < VALUE_DIM))


def _arguments(layer: Layer, memory: Memory, **tensors: torch.Tensor) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, x in zip(tensors, map(unit_stride, tensors.values()), strict=True):
        found |= {name: x, f"{name}_stride": x.stride(0), f"{name}_head_stride": x.stride(1)}
    found |= {"memory": memory.blocks[0], "pages": memory.pages, "start": layer.start, "heads": layer.variant.heads}
    return found | {"DIM": layer.variant.dim, "VALUE_DIM": layer.variant.value_dim}


def append(key: torch.Tensor, value: torch.Tensor, layer: Layer, memory: Memory, slots: torch.Tensor) -> None:
    paged_append.launch(
        [Tile(16)],
        0,
        lambda tile: tiles_in(len(key), tile.rows) * layer.variant.heads,
        **_arguments(layer, memory, key=key, value=value),
        slots=slots,
        tokens=len(key),
    )


def _sample(draw: Draw, variant: Variant) -> tuple[torch.Tensor, Layer, Memory, Reads]:
    """Some of its keys are appended, so that the check compiles that kernel too."""
    tokens, keys, heads = np.array([1, 50, 2]), np.array([70, 67, 2]), variant.heads * variant.group
    layer = Layer(variant, 0, variant.dim**-0.5, 60, draw(torch.float32, heads, 70) if variant.has_bias else None)
    memory = Memory([draw(variant.dtype, 3, variant.cells)], on_device(np.arange(3) * variant.cells, draw.device))
    tables = plan.piece_table(tokens, keys, variant.is_causal), np.arange(keys.sum()) * 7 % (3 * PAGE)
    reads = Reads(*(on_device(table, draw.device) for table in tables))
    key, value = (draw(variant.dtype, 19, variant.heads, dim) for dim in (variant.dim, variant.value_dim))
    append(key, value, layer, memory, reads.slots[:19])
    return draw(variant.dtype, int(tokens.sum()), heads, variant.dim), layer, memory, reads


@guarded(
    "attention on a paged cache",
    reference=reference.attend,
    kind=lambda query, layer, *_: (layer.variant,),
    sample=_sample,
    examples=[(variant,) for variant in _EXAMPLES],
)
def attend(query: torch.Tensor, layer: Layer, memory: Memory, reads: Reads) -> torch.Tensor:
    variant, count = layer.variant, len(reads.pieces) // len(plan.FIELDS)
    out = query.new_empty(*query.shape[:2], variant.value_dim)
    rows = min(len(query) - count + 1, PIECE) * variant.group  # of the largest piece, at most
    is_wide = max(variant.dim, variant.value_dim) * variant.dtype.itemsize > 256
    is_wide = is_wide or gpu.lacks_tensor_cores(query.device)
    tile = Tile(power_of_two(rows, 16, 32 if is_wide else 64), 16 if is_wide else 64, stages=1)
    parts = tiles_in(rows, tile.rows)
    paged_attention.launch(
        [tile],
        0,
        lambda _: count * variant.heads * parts,
        **_arguments(layer, memory, query=query) | reads._asdict(),
        out=out,
        bias=layer.bias,
        reach=0 if layer.bias is None else layer.bias.size(1),
        window=layer.window,
        parts=parts,
        scale=layer.scale,
        GROUP=variant.group,
        IS_CAUSAL=variant.is_causal,
    )
    return out
