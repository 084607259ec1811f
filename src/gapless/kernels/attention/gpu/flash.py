"""PyTorch's own variable-length flash kernel, for the calls that it gives our answer on."""

import numpy as np
import torch
from torch.nn.attention import varlen

from ...first_run import Draw, guarded
from ...memory import unit_stride
from ...offsets import of_lengths
from .. import reference
from ..plan import UNLIMITED, AttentionArguments

EXAMPLES = [(torch.bfloat16, 64, UNLIMITED, UNLIMITED), (torch.float16, 128, UNLIMITED, 0), (torch.float16, 32, 5, 5)]
_WIDEST = 128  # head: past it, some GPUs have no flash backward


def is_available(device: torch.device) -> bool:
    """Its backward sums with atomics, so it is passed over when results must repeat."""
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and not torch.are_deterministic_algorithms_enabled()
    )


def applies(call: AttentionArguments) -> bool:
    """It counts a window from an item's end, not its start. The two agree where there are as many keys as queries."""
    (_, heads, dim), queries, keys = call.query.shape, call.queries, call.keys
    return (
        call.query.dtype in (torch.float16, torch.bfloat16)
        and call.bias is None
        and call.seed is None
        and call.value.shape[1:] == (heads, dim)
        and 0 < dim <= _WIDEST
        and dim % 8 == 0
        and call.scale > 0
        and 0 < queries.count < 2**16
        and max(call.query.numel(), call.key.numel()) < 2**31
        and bool(queries.lengths.all() and keys.lengths.all())
        and (queries is keys or call.before == call.after == UNLIMITED)
        and is_available(call.query.device)
        and attend.is_sound(_kind(call), call.query.device)
    )


def _kind(call: AttentionArguments) -> tuple[torch.dtype, int, int, int]:
    """Each side of the window is nothing, something or unlimited."""
    before, after = (limit if limit in (0, UNLIMITED) else 5 for limit in (call.before, call.after))
    return call.query.dtype, call.query.size(2), before, after


def _sample(draw: Draw, dtype: torch.dtype, dim: int, before: int, after: int) -> list[AttentionArguments]:
    offsets = of_lengths([3, 70, 1])
    q, k, v = (draw(dtype, offsets.total, 2, dim) for _ in range(3))
    return [AttentionArguments(q, k, v, offsets, offsets, None, None, 0.5 * dim**-0.5, before, after, 0.0)]


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """It reads 16 bytes at a time, and does not check that it may."""
    x = unit_stride(x)
    return x.clone(memory_format=torch.contiguous_format) if (x.storage_offset() | x.stride(0) | x.stride(1)) % 8 else x


@guarded(
    "attention through torch's flash kernel",
    reference=lambda call: reference.attention(*call.plain),
    kind=_kind,
    sample=_sample,
    examples=[],  # it is no Triton kernel, and not every GPU has it
)
def attend(call: AttentionArguments) -> torch.Tensor:
    """Differentiable."""
    (q, k, v), queries, keys = map(_aligned, call[:3]), call.queries, call.keys
    before, after = (-1 if limit >= keys.longest else limit for limit in (call.before, call.after))
    offsets = queries.on(q.device, np.int32), keys.on(q.device, np.int32)
    out = varlen.varlen_attn(
        q, k, v, *offsets, queries.longest, keys.longest, scale=call.scale, window_size=(before, after)
    )
    assert isinstance(out, torch.Tensor)
    return out
