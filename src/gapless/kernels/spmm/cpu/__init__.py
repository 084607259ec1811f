"""Chooses a kernel for a product, and cuts it into tasks. Arguments are checked before they come here."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....dtypes import compute_dtype
from ....jit import Launch, amx, current_target
from ...epilogue import Epilogue
from ...linear.cpu import CHANGING, launch_of
from ...linear.weights import Shape, format_for
from ...memory import LARGE_BYTES, new_result, unit_stride
from ..call import Product, grouped
from ..pattern import Pattern
from ..plan import plan_of
from ..window import Window
from .few import sparse_product_of_few, sparse_product_of_one
from .moves import REORDER_TASK, sparse_move, sparse_read, sparse_reorder
from .product import sparse_product
from .sampled import sparse_sampled
from .tasks import cut, matrix_depth, walking
from .walk import Access, sizes_for

_FEW_VECTORS = 3  # of tokens, up to which slabs cost more than they save
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROWS, _PAIRS, _PLANES = Access("rows"), Access("pairs"), Access("planes")


def multiply(call: Product) -> torch.Tensor:
    pattern, order = call.matrix()
    values = call.values if order is None else _reorder(call.values, order)
    if call.window is None:
        return linear(call.x, values, call.bias, pattern, call.epilogue)
    return convolve(call.x, values, call.bias, pattern, call.window, *call[5:])


def linear(
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    pattern: Pattern,
    epilogue: Epilogue,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x` is `(..., columns)`. `values`, `bias` and the memory of `out` are contiguous.

    In fp32, the values may include the zeros.
    """
    shape, dtype, stride = x.shape[:-1], x.dtype, pattern.columns
    tokens, full = math.prod(shape), values.numel() > pattern.count
    if not x.is_contiguous():
        x = unit_stride(x.reshape(tokens, stride))
        stride = x.stride(0)
    launch = _remembered_launch(pattern, full, tokens, stride, dtype, epilogue)
    out = new_result((*shape, pattern.rows), dtype) if out is None else out
    launch(x.float() if tokens == 1 and dtype.itemsize < 4 and not full else x, values, bias, out)
    return out


def prepared_linear(
    x: torch.Tensor, values: torch.Tensor, pattern: Pattern, epilogue: Epilogue
) -> Callable[..., torch.Tensor]:
    """`linear` as a function of `x`, the values and the bias, for tensors of the same forms as these."""
    shape, full = (*x.shape[:-1], pattern.rows), values.numel() > pattern.count
    if not x.is_contiguous() or x.dtype.itemsize < 4 or math.prod(shape) * x.dtype.itemsize >= LARGE_BYTES:
        return lambda x, values, bias: linear(x, values, bias, pattern, epilogue)
    launch = _remembered_launch(pattern, full, math.prod(shape[:-1]), pattern.columns, x.dtype, epilogue)

    def run(x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        out = x.new_empty(*shape)
        launch(x, values, bias, out)
        return out

    return run


def _remembered_launch(pattern: Pattern, full: bool, *key: Any) -> Launch:
    return pattern.remember(
        (key, full, torch.get_num_threads()),
        lambda: _full_launch(pattern, *key) if full else linear_launch(pattern, *key),
    )


def _full_launch(pattern: Pattern, tokens: int, stride: int, dtype: torch.dtype, epilogue: Epilogue) -> Launch:
    """For values that are stored with their zeros."""
    shape = Shape(1, pattern.rows, 1, pattern.columns)
    format = format_for(shape, dtype, is_packed=False)
    return launch_of(shape, format, epilogue, tokens, x_stride=stride, out_stride=pattern.rows)


def linear_launch(
    pattern: Pattern,
    tokens: int,
    stride: int,
    dtype: torch.dtype,
    epilogue: Epilogue,
    is_widened: bool = True,
    **strides: int,
) -> Launch:
    """It takes `CHANGING`, then the epilogue's operands, which need `strides`. With `is_widened`, one token is fp32."""
    plan, lanes = plan_of(pattern), current_target().vector_bytes // compute_dtype(dtype).itemsize
    constants, vectors = (dtype, plan.index_dtype, plan.heights), -(-tokens // lanes)
    sizes = {"x_stride": stride, "out_stride": pattern.rows} | strides
    has_pairs = dtype == torch.bfloat16 and current_target().multiplies_pairs and stride % 2 == 0
    if tokens > 1 and has_pairs and (paired := pattern.paired()):
        return _panel_launch(paired, dtype, 1, tokens, _PAIRS, _ROWS, epilogue, sizes | {"x_stride": stride // 2})
    if tokens == 1 and (is_widened or dtype.itemsize >= 4):
        code = sparse_product_of_one(*constants, math.gcd(pattern.block[1], pattern.columns, lanes, 8), epilogue)
    elif 0 < vectors <= _FEW_VECTORS and pattern.columns <= 2**16:
        code = sparse_product_of_few(*constants, vectors, max(1 << (pattern.columns - 1).bit_length(), 4096), epilogue)
    else:
        return _panel_launch(pattern, dtype, 1, tokens, _ROWS, _ROWS, epilogue, sizes)
    sizes |= {"tokens": tokens, "columns": pattern.columns}
    return Launch(
        code,
        len(plan.bands) - 1,
        pattern.count * lanes * vectors,
        CHANGING + epilogue.operands,
        **plan.arguments,
        **sizes,
    )


def convolve(
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    pattern: Pattern,
    window: Window,
    shape: Sequence[int],
    adjoint: bool,
    channels_last: bool,
    epilogue: Epilogue,
) -> torch.Tensor:
    """`x` is `(images, channels, height, width)`, and the result has `shape`."""
    images, rows, height, width = shape
    out = new_result(shape, x.dtype, torch.channels_last if channels_last else torch.contiguous_format)
    if channels_last and window.is_pointwise and x.shape[2:] == (height, width):
        return linear(x.permute(0, 2, 3, 1), values, bias, pattern, epilogue, out)
    x = x.contiguous()

    def prepare() -> Launch:
        reads, arguments = _reading(x, window, shape, adjoint)
        arguments["out_stride"] = rows if channels_last else rows * height * width
        writes = _ROWS if channels_last else _PLANES
        return _panel_launch(pattern, x.dtype, images, height * width, reads, writes, epilogue, arguments)

    key = (x.shape, height, width, window, adjoint, channels_last, x.dtype, epilogue, torch.get_num_threads())
    pattern.remember(key, prepare)(x, values, bias, out)
    return out


def sampled(grad: torch.Tensor, x: torch.Tensor, pattern: Pattern, window: Window | None) -> torch.Tensor:
    pattern = grouped(pattern, window)
    if window is None:
        images, tokens = 1, math.prod(x.shape[:-1])
        grad, x = (unit_stride(t.reshape(tokens, t.size(-1))) for t in (grad, x))
        reads, grads, arguments = _ROWS, _ROWS, {"x_stride": x.stride(0), "grad_stride": grad.stride(0)}
    else:
        grad, x, images, tokens = grad.contiguous(), x.contiguous(), len(x), math.prod(grad.shape[2:])
        grads, (reads, arguments) = _PLANES, _reading(x, window, grad.shape, adjoint=False)
        arguments["grad_stride"] = pattern.rows * tokens
    plan = plan_of(pattern)
    parts, shares = cut(pattern, plan, x.dtype, None)
    arguments |= walking(pattern, plan, x.dtype, tokens, parts)
    out = torch.zeros(pattern.count, dtype=compute_dtype(x.dtype), device=x.device)
    sparse_sampled(x.dtype, plan.index_dtype, plan.heights, reads, grads).launch(
        arguments["part_count"] * shares,
        pattern.count * images * tokens,
        x=x,
        grad=grad,
        out=out,
        images=images,
        shares=shares,
        **arguments,
    )
    return out.to(x.dtype)


def move(source: torch.Tensor, pattern: Pattern, to_dense: bool) -> torch.Tensor:
    """Flat dense values from compact ones, or the reverse."""
    plan, bits = plan_of(pattern), _BITS[source.element_size()]
    out = new_result((pattern.rows * pattern.columns if to_dense else pattern.count,), source.dtype)
    values, dense = (t.detach().contiguous().view(bits) for t in ((source, out) if to_dense else (out, source)))
    sparse_move(bits, plan.index_dtype, to_dense).launch(
        len(plan.bands) - 1, dense.numel(), values=values, dense=dense, columns=pattern.columns, **plan.arguments
    )
    return out


def read(matrix: torch.Tensor, pattern: Pattern) -> tuple[torch.Tensor, int, int]:
    """The pattern's values in a contiguous matrix, how many nonzeros that has, and how many of those are left out."""
    launch, bands = pattern.derive(("read", matrix.dtype), lambda: _read_launch(pattern, matrix.dtype))
    values, counts = matrix.new_empty(pattern.count), matrix.new_empty(2 * bands, dtype=torch.int64)
    launch(matrix, values, counts)
    found = counts.tolist()
    return values, sum(found[::2]), sum(found[::2]) - sum(found[1::2])


def _read_launch(pattern: Pattern, dtype: torch.dtype) -> tuple[Launch, int]:
    plan = plan_of(pattern)
    code, bands = sparse_read(dtype, _BITS[dtype.itemsize], plan.index_dtype), len(plan.bands) - 1
    changing, work = ("dense", "values", "counts"), pattern.rows * pattern.columns
    return Launch(code, bands, work, changing, columns=pattern.columns, **plan.arguments), bands


def _reorder(values: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    out, count = torch.empty_like(values), len(values)
    sparse_reorder(values.dtype).launch(
        -(-count // REORDER_TASK), 8 * count, values=values, order=order, out=out, count=count
    )
    return out


def _reading(x: torch.Tensor, window: Window, shape: Sequence[int], adjoint: bool) -> tuple[Access, dict[str, Any]]:
    """How a kernel reads the images `x` for a result of `shape`."""
    arguments = {"x_stride": math.prod(x.shape[1:]), "across": shape[3]}
    if window.is_pointwise and x.shape[2:] == tuple(shape[2:]):
        return _PLANES, arguments
    for name, pair in zip(("cells", "stride", "padding", "dilation"), (x.shape[2:], *window[1:4]), strict=True):
        arguments |= {f"{name}0": pair[0], f"{name}1": pair[1]}
    return Access("adjoint" if adjoint else "windows", window.size), arguments


def _panel_launch(
    pattern: Pattern,
    dtype: torch.dtype,
    images: int,
    tokens: int,
    reads: Access,
    writes: Access,
    epilogue: Epilogue,
    arguments: dict[str, Any],
) -> Launch:
    depth = matrix_depth(pattern) if reads == _PAIRS and amx.is_usable(current_target()) else 0
    plan = plan_of(pattern, (amx.SIDE,)) if depth else plan_of(pattern)
    panels = images * -(-tokens // sizes_for(current_target(), dtype).width)
    arguments = arguments | walking(pattern, plan, dtype, tokens, cut(pattern, plan, dtype, panels)[0])
    code = sparse_product(dtype, plan.index_dtype, plan.heights, reads, writes, epilogue, depth)
    work = (pattern.count + pattern.rows) * images * tokens
    return Launch(code, panels * arguments["part_count"], work, CHANGING + epilogue.operands, **arguments)
