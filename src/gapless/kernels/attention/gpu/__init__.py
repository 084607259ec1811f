"""Launches attention on GPUs. Arguments are checked before they come here."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from ....dtypes import compute_dtype
from ....jit import gpu
from ....jit.gpu import GpuKernel, Tile, power_of_two, wide
from ...devices import on_device, queue_of
from ...dropout.reference import gain, threshold
from ...first_run import Draw, guarded
from ...memory import unit_stride
from ...offsets import Offsets, of_lengths
from .. import reference
from ..plan import UNLIMITED, AttentionArguments, Variant, pair_strides, tile_table
from .kernels import attention_backward_keys, attention_backward_queries, attention_forward

_LONGEST = 2**29  # of an item: positions within it are 32 bits wide
_HALF, _SINGLE = Variant(torch.bfloat16, 64, 64, None, True), Variant(torch.float32, 64, 64, torch.float32, False)
_EXAMPLES = [_HALF, _SINGLE, Variant(torch.float16, 128, 128, None, False), Variant(torch.float64, 24, 8, None, False)]


def _tiles(variant: Variant, backward: bool, device: torch.device) -> list[Tile]:
    """By the registers that a row takes. Backward holds twice as much, and fp32 on tensor cores is split in two."""
    if gpu.lacks_tensor_cores(device):
        return [Tile(16, 16, stages=1), Tile(32, 16, warps=8, stages=1)]
    row = power_of_two(max(variant.dim, variant.value_dim), 16) * variant.dtype.itemsize
    row *= (1 + backward) * (1 + (variant.dtype == torch.float32))
    if row <= 128:
        return [Tile(64, 64), Tile(128, 64, warps=8, stages=3), Tile(32, 32, warps=2)]
    if row <= 256:
        return [Tile(64, 32), Tile(32, 32, stages=1)]
    if row <= 512:
        return [Tile(64, 16), Tile(32, 32, stages=1)]
    return [Tile(32, 16, stages=1), Tile(16, 16, stages=1)]


@functools.lru_cache(maxsize=32)
def _table(
    queries: Offsets, keys: Offsets, of_keys: bool, rows: int, device: torch.device, _: Hashable
) -> torch.Tensor:
    return on_device(tile_table(queries, keys, of_keys, rows), device)


def _launch(kernel: GpuKernel, call: AttentionArguments, **tensors: torch.Tensor | None) -> None:
    (total, heads, dim), device, of_keys = call.query.shape, call.query.device, kernel is attention_backward_keys
    if max(call.queries.longest, call.keys.longest) > _LONGEST:
        raise ValueError(f"attention on a GPU takes items of at most {_LONGEST} positions. Cut the longer ones.")
    arguments: dict[str, Any] = {}
    for name, x in zip(("query", "key", "value"), map(unit_stride, call[:3]), strict=True):
        arguments |= {name: x, f"{name}_stride": x.stride(0), f"{name}_head_stride": x.stride(1)}

    def table(tile: Tile) -> torch.Tensor:
        return _table(call.queries, call.keys, of_keys, tile.rows, device, queue_of(device))

    kernel.launch(
        _tiles(call.variant, kernel is not attention_forward, device),
        call.pairs * heads * dim,
        lambda tile: len(table(tile)) * (call.key.size(1) if of_keys else heads),
        **arguments | tensors | pair_strides("bias", call.bias),
        table=table,
        total=total,
        heads=heads,
        group=heads // call.key.size(1),
        scale=call.scale,
        before=min(call.before, _LONGEST),
        after=min(call.after, _LONGEST),
        seed=0 if call.seed is None else int(call.seed),
        threshold=threshold(call.p),
        gain=gain(call.p),
        DROPS=call.seed is not None,
        DIM=dim,
        VALUE_DIM=call.value.size(2),
        WIDE=wide(call.query.dtype),
    )


def sample_call(draw: Draw, variant: Variant) -> AttentionArguments:
    queries, keys = of_lengths([3, 0, 70, 2]), of_lengths([9, 2, 67, 0])
    shapes = (queries.total, 2, variant.dim), (keys.total, 1, variant.dim), (keys.total, 1, variant.value_dim)
    q, k, v = (draw(variant.dtype, *shape) for shape in shapes)
    bias = draw(variant.bias, 1, 2, 70, 67) if variant.bias else None
    seed = torch.tensor(2**62 + 12345, device="cpu") if variant.dropout else None
    return AttentionArguments(
        q, k, v, queries, keys, bias, seed, max(variant.dim, 1) ** -0.5, 60, UNLIMITED, 0.25 * variant.dropout
    )


def _new_stats(call: AttentionArguments) -> torch.Tensor:
    total, heads, _ = call.query.shape
    return call.query.new_empty((heads, 2, total), dtype=compute_dtype(call.query.dtype))


def _reference_forward(call: AttentionArguments) -> tuple[torch.Tensor, None]:
    return reference.attention(*call.plain).contiguous(), None


@guarded(
    "attention",
    reference=_reference_forward,
    kind=lambda call: (call.variant,),
    sample=lambda draw, variant: [sample_call(draw, variant)],
    examples=[(variant,) for variant in _EXAMPLES],
)
def _forward(call: AttentionArguments) -> tuple[torch.Tensor, torch.Tensor]:
    out, stats = call.query.new_empty((*call.query.shape[:2], call.value.size(2))), _new_stats(call)
    _launch(attention_forward, call, out=out, stats=stats)
    return out, stats


def run_forward(call: AttentionArguments) -> tuple[torch.Tensor, torch.Tensor]:
    """The reference leaves no statistics. With zeros for them, backward fails its own check and needs none."""
    out, stats = _forward(call)
    return out, _new_stats(call).zero_() if stats is None else stats


def _sample_backward(draw: Draw, variant: Variant, bias_grad: bool, _: bool) -> tuple[Any, ...]:
    out, stats = run_forward(call := sample_call(draw, variant))
    return call, draw(out.dtype, *out.shape), out, stats, bias_grad


@guarded(
    "attention's gradient",
    reference=lambda call, grad, out, stats, bias_grad: reference.gradients(grad, out, bias_grad, *call.plain),
    kind=lambda call, *rest: (call.variant, rest[-1], _forward.is_sound((call.variant,), call.query.device)),
    sample=_sample_backward,
    examples=[(variant, variant.bias is not None, True) for variant in _EXAMPLES],
)
def run_backward(
    call: AttentionArguments, grad: torch.Tensor, out: torch.Tensor, stats: torch.Tensor, bias_grad: bool
) -> tuple[torch.Tensor, ...]:
    """The gradients of query, key, value and, as `(pairs, heads)`, the bias. The last is empty unless asked for."""
    query_grad, key_grad, value_grad = (x.new_empty(x.shape) for x in call[:3])
    pair_grad = stats.new_zeros((call.pairs * bias_grad, len(stats)))
    both = {"grad": grad.contiguous(), "stats": stats, "deltas": stats.new_empty(stats.shape[::2])}
    results = {"query_grad": query_grad, "pair_grad": pair_grad if bias_grad else None}
    _launch(attention_backward_queries, call, out=out.contiguous(), **results, **both)
    _launch(attention_backward_keys, call, key_grad=key_grad, value_grad=value_grad, **both)
    return query_grad, key_grad, value_grad, pair_grad
