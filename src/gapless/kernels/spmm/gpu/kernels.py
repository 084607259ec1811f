"""Sparse products in Triton. Values stay in row-major order, so no plan holds a copy of them.

Unstructured products work on *panels*: activations as `(features, tokens)`, with the tokens padded to whole tiles.
"""

import triton
import triton.language as tl

from ....jit.gpu import gpu_kernel


@triton.jit
def _finish(x: tl.tensor, bias: tl.tensor, row: tl.tensor, live: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if bias is not None:
        x += tl.load(bias + row, live, 0.0).to(x.dtype)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu":
        x *= 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "silu":
        x /= 1 + tl.exp(-x)
    return x


@triton.jit
def _block(down: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A program's features and tokens. Neighbours share their tokens, so those stay in cache."""
    tiles = tl.cdiv(down, ROWS)
    first_row, first_token = tl.program_id(0) % tiles * ROWS, (tl.program_id(0) // tiles).to(tl.int64) * COLUMNS
    return (first_row + tl.arange(0, ROWS))[:, None], (first_token + tl.arange(0, COLUMNS))[None, :]


@gpu_kernel
def rows_to_panel(
    x: tl.tensor, panel: tl.tensor, feature_stride: tl.int32, tokens: tl.int64, x_stride: tl.int64,
    panel_stride: tl.int64, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    feature, token = _block(feature_stride, ROWS, COLUMNS)
    value = tl.load(x + token * x_stride + feature, (feature < feature_stride) & (token < tokens), 0.0)
    tl.store(panel + feature * panel_stride + token, value, feature < feature_stride)


@triton.jit
def _cell(window: tl.tensor, tap: tl.tensor, axis: tl.tuple, ADJOINT: tl.constexpr) -> tl.tuple:
    cells, stride, padding, dilation = axis
    if ADJOINT:
        shifted = window + padding - tap * dilation
        cell, hit = shifted // stride, (shifted >= 0) & (shifted % stride == 0)
    else:
        cell = window * stride - padding + tap * dilation
        hit = cell >= 0
    return cell, hit & (cell < cells)


@gpu_kernel
def windows_to_panel(
    x: tl.tensor, panel: tl.tensor, features: tl.int32, tokens: tl.int64, panel_stride: tl.int64, plane: tl.int32,
    across: tl.int32, x_image: tl.int64, x_channel: tl.int64, x_down: tl.int64, x_across: tl.int64, cells0: tl.int32,
    stride0: tl.int32, padding0: tl.int32, dilation0: tl.int32, cells1: tl.int32, stride1: tl.int32, padding1: tl.int32,
    dilation1: tl.int32, SIZE0: tl.constexpr, SIZE1: tl.constexpr, ADJOINT: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A feature is a channel and a tap, and a token is an image and a window."""
    feature, token = _block(features, ROWS, COLUMNS)
    window = (token % plane).to(tl.int32)
    down, inside = _cell(window // across, feature // SIZE1 % SIZE0, (cells0, stride0, padding0, dilation0), ADJOINT)
    along, also = _cell(window % across, feature % SIZE1, (cells1, stride1, padding1, dilation1), ADJOINT)
    places = token // plane * x_image + feature // (SIZE0 * SIZE1) * x_channel + down * x_down + along * x_across
    value = tl.load(x + places, (feature < features) & (token < tokens) & inside & also, 0.0)
    tl.store(panel + feature * panel_stride + token, value, feature < features)


@gpu_kernel
def from_panel(
    out: tl.tensor, panel: tl.tensor, bias: tl.tensor, feature_stride: tl.int32, tokens: tl.int64, plane: tl.int64,
    panel_stride: tl.int64, PLANES: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """To `(tokens, features)`, or with `PLANES` to `(images, features, plane)`."""
    feature, token = _block(feature_stride, ROWS, COLUMNS)
    live = feature < feature_stride
    value = _finish(tl.load(panel + feature * panel_stride + token, live, 0.0), bias, feature, live, ACTIVATION)
    if PLANES:
        places = (token // plane * feature_stride + feature) * plane + token % plane
    else:
        places = token * feature_stride + feature
    tl.store(out + places, value, live & (token < tokens))


@gpu_kernel
def sparse_panel(
    panel: tl.tensor, values: tl.tensor, out: tl.tensor, offsets: tl.tensor, indices: tl.tensor, order: tl.tensor,
    groups: tl.int32, panel_stride: tl.int64, HEIGHT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A nonzero costs a vector load along the tokens, which the `HEIGHT` rows of a group share.

    Groups are sorted by length, so that those of a program end together.
    """
    group, token = _block(groups, ROWS, COLUMNS)
    row = tl.load(order + group, group < groups, 0)
    start = tl.load(offsets + row)
    length = tl.where(group < groups, tl.load(offsets + row + 1) - start, 0)
    sums = (tl.zeros((ROWS, COLUMNS), out.dtype.element_ty),) * HEIGHT
    for n in tl.range(0, tl.max(length), loop_unroll_factor=4):
        column = tl.load(indices + start + n, n < length, 0)
        x = tl.load(panel + column * panel_stride + token, n < length, 0.0).to(out.dtype.element_ty)
        added = ()
        for member in tl.static_range(HEIGHT):
            weight = tl.load(values + start + member * length + n, n < length, 0.0).to(x.dtype)
            added += (sums[member] + weight * x,)  # type: ignore[assignment]
        sums = added
    for member in tl.static_range(HEIGHT):
        tl.store(out + (row + member) * panel_stride + token, sums[member], group < groups)


@gpu_kernel
def sparse_few(
    x: tl.tensor, values: tl.tensor, bias: tl.tensor, out: tl.tensor, offsets: tl.tensor, indices: tl.tensor,
    rows: tl.int32, x_step: tl.int64, WIDE: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """With few tokens, a row's nonzeros lie along the lanes, and nothing is transposed."""
    row, token = _block(rows, ROWS, 1)
    start, stop = tl.load(offsets + row, row < rows, 0), tl.load(offsets + row + 1, row < rows, 0)
    total = tl.zeros((ROWS, DEPTH), WIDE)
    for first in range(0, tl.max(stop - start), DEPTH):
        at = start.to(tl.int64) + first + tl.arange(0, DEPTH)[None, :]
        read = tl.load(x + token * x_step + tl.load(indices + at, at < stop, 0), at < stop, 0.0)
        total += tl.load(values + at, at < stop, 0.0).to(WIDE) * read.to(WIDE)
    tl.store(
        out + token * rows + row, _finish(tl.sum(total, 1)[:, None], bias, row, row < rows, ACTIVATION), row < rows
    )


@gpu_kernel
def sparse_blocks(
    x: tl.tensor, values: tl.tensor, bias: tl.tensor, out: tl.tensor, offsets: tl.tensor, indices: tl.tensor,
    order: tl.tensor, groups: tl.int32, tokens: tl.int64, x_stride: tl.int64, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    WIDE: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`ROWS` tokens times one row of blocks, on tensor cores."""
    first = tl.multiple_of(tl.load(order + tl.program_id(0) % groups), HEIGHT)
    token = ((tl.program_id(0) // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    start = tl.multiple_of(tl.load(offsets + first), WIDTH)
    length = tl.multiple_of(tl.load(offsets + first + 1) - start, WIDTH)
    member, along = tl.arange(0, HEIGHT)[None, :], tl.arange(0, WIDTH)
    total = tl.zeros((ROWS, HEIGHT), WIDE)
    for n in range(0, length, WIDTH):
        column = tl.multiple_of(tl.load(indices + start + n), WIDTH)
        read = tl.load(x + token * x_stride + column + along[None, :], token < tokens, 0.0)
        block = tl.load(values + start + n + member * length + along[:, None])
        total = tl.dot(read, block, total, input_precision=PRECISION, out_dtype=WIDE)
    total = _finish(total, bias, first + member, member < HEIGHT, ACTIVATION)
    tl.store(out + token * (groups * HEIGHT) + first + member, total, token < tokens)


@gpu_kernel
def sampled_panels(
    grad: tl.tensor, x: tl.tensor, out: tl.tensor, owners: tl.tensor, indices: tl.tensor, count: tl.int32,
    panel_stride: tl.int64, WIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of `ROWS` neighbouring values: each is a dot product along the tokens."""
    at = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    grad += tl.load(owners + at, at < count, 0) * panel_stride + tl.arange(0, COLUMNS)[None, :]
    x += tl.load(indices + at, at < count, 0) * panel_stride + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), WIDE)
    for first in range(0, panel_stride, COLUMNS):
        total += tl.load(grad + first).to(WIDE) * tl.load(x + first).to(WIDE)
    tl.store(out + at, tl.sum(total, 1)[:, None], at < count)


@gpu_kernel
def sampled_blocks(
    grad: tl.tensor, x: tl.tensor, out: tl.tensor, offsets: tl.tensor, indices: tl.tensor, corners: tl.tensor,
    blocks: tl.int32, parts: tl.int32, tokens: tl.int64, grad_stride: tl.int64, x_stride: tl.int64,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of one block, over one part of the tokens. `corners` has each block's first row and first value."""
    block, part = tl.program_id(0) % blocks, (tl.program_id(0) // blocks).to(tl.int64)
    row, start = tl.multiple_of(tl.load(corners + 2 * block), HEIGHT), tl.load(corners + 2 * block + 1)
    column, length = (
        tl.multiple_of(tl.load(indices + start), WIDTH),
        tl.load(offsets + row + 1) - tl.load(offsets + row),
    )
    member, along = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((HEIGHT, WIDTH), out.dtype.element_ty)
    for first in range(part * DEPTH, tokens, parts * DEPTH):
        token = first + tl.arange(0, DEPTH)
        left = tl.load(grad + token[None, :] * grad_stride + row + member, token[None, :] < tokens, 0.0)
        right = tl.load(x + token[:, None] * x_stride + column + along, token[:, None] < tokens, 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=out.dtype.element_ty)
    tl.store(out + part * blocks * (HEIGHT * WIDTH) + start + member * length + along, total)


@gpu_kernel
def sparse_move(
    values: tl.tensor, dense: tl.tensor, offsets: tl.tensor, indices: tl.tensor, columns: tl.int64,
    TO_DENSE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One row's values, to their places in a matrix of zeros or from them."""
    row = tl.program_id(0)
    stop = tl.load(offsets + row + 1).to(tl.int64)
    for first in range(tl.load(offsets + row).to(tl.int64), stop, COLUMNS):
        at = first + tl.arange(0, COLUMNS)
        cell = dense + row * columns + tl.load(indices + at, at < stop, 0)
        if TO_DENSE:
            tl.store(cell, tl.load(values + at, at < stop), at < stop)
        else:
            tl.store(values + at, tl.load(cell, at < stop), at < stop)
