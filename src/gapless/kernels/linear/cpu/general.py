"""A product of two matrices with any strides, for training: both are copied to fp32 in blocks, as BLAS does.

That costs a few percent, and in return halves are widened once for each block, and not at each use.
"""

import functools

import torch

from ....dtypes import compute_dtype
from ....jit import Builder, Matrix, Pointer, Value, current_target, kernel, minimum, round_up, routine
from ....jit.tiles import load_tile, multiply, new_tile, register_tile, store_tile

_ROWS, _COLUMNS = 576, 512  # of a task, at most
_DEPTH = 256  # of a block. A panel of `b` that deep takes half of L1
_HEIGHT = 144  # of a block of `a`, which stays in L2
_PADDING = 16  # after a row of scratch memory, so that rows don't compete for the same sets of the cache


@kernel
def general_product(k: Builder, dtype: torch.dtype, out_dtype: torch.dtype) -> None:
    """`out = a @ b + bias`. A task is `height` rows and `width` columns of it."""
    a, b = (Matrix(k.pointer(name, dtype), k.integer(f"{name}_row"), k.integer(f"{name}_column")) for name in "ab")
    rows, depth, columns, height, width = map(k.integer, ("rows", "depth", "columns", "height", "width"))
    bias, out = k.pointer("bias", dtype), Matrix(k.pointer("out", out_dtype), columns)
    sums, block = new_tile(k, dtype, _ROWS, _COLUMNS + _PADDING), new_tile(k, dtype, _HEIGHT, _DEPTH + _PADDING)
    panels, panel_width = k.scratch(compute_dtype(dtype), _DEPTH * _COLUMNS), _panel_width(k, dtype)
    across = (columns + width - 1) // width
    with k.tasks() as task:
        top, left = task // across * height, task % across * width
        own_rows, own_columns = minimum(rows - top, height), minimum(columns - left, width)
        with k.blocks(0, depth, _DEPTH) as (first, deep):
            _load_panels(k, panels, b.at(first, left), deep, own_columns)
            with k.blocks(0, own_rows, _HEIGHT) as (row, tall):
                load_tile(k, block, a.at(top + row, first), tall, deep)
                with k.blocks(0, own_columns, panel_width) as (column, wide):
                    panel, target = Matrix(panels + column * _DEPTH, panel_width), sums.at(row, column)
                    for is_later in k.cases(minimum(first, 1), range(2)):
                        multiply(k, target, block, panel, tall, deep, wide, bool(is_later))
        with k.when(bias.is_given()), k.loop(0, own_rows) as row:
            for at, count in k.strips(own_columns, k.lanes(dtype)):
                sums.at(row).data.store(at, sums.at(row).data.load(at) + bias.load(left + at, count))
        store_tile(k, out.at(top, left), sums, own_rows, own_columns)


def _panel_width(k: Builder, dtype: torch.dtype) -> int:
    return register_tile(k.target)[1] * k.lanes(dtype)


@routine
def _load_panels(k: Builder, panels: Pointer, b: Matrix, rows: Value, columns: Value) -> None:
    """It reads `b` in the order of its memory."""
    assert isinstance(b.column, Value)
    width = _panel_width(k, panels.dtype)
    with k.when(b.column.equals(1)), k.loop(0, rows) as row:
        for at, count in k.strips(columns, k.lanes(panels.dtype)):
            panels.store((at - at % width) * _DEPTH + row * width + at % width, b.at(row).data.load(at, count))
    with k.when(b.column.differs(1)), k.blocks(0, columns, width) as (column, wide):
        load_tile(k, Matrix(panels + column * _DEPTH, width), b.at(0, column), rows, wide)


@functools.lru_cache(maxsize=4096)
def _task_size(rows: int, columns: int, threads: int) -> tuple[int, int]:
    """The one with which the last thread ends soonest. Copying a row or a column costs about as 20 products with it."""
    tile_rows, vectors = register_tile(current_target())
    tile_columns = vectors * current_target().vector_bytes // 4

    def sizes(total: int, most: int, multiple: int) -> set[int]:
        fewest = -(-total // most)
        return {round_up(-(-total // count), multiple) for count in range(fewest, fewest + threads + 1)}

    def finish(size: tuple[int, int]) -> int:
        height, width = size
        tasks = -(-rows // height) * -(-columns // width)
        return -(-tasks // threads) * (height + 20) * (width + 20)

    return min(
        ((h, w) for h in sizes(rows, _ROWS, tile_rows) for w in sizes(columns, _COLUMNS, tile_columns)), key=finish
    )


def launch(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    """No size may be 0. `bias` and `out` are contiguous."""
    (rows, depth), columns = a.shape, b.size(1)
    height, width = _task_size(rows, columns, torch.get_num_threads())
    strides = dict(zip(("a_row", "a_column", "b_row", "b_column"), a.stride() + b.stride(), strict=True))
    sizes = {"rows": rows, "depth": depth, "columns": columns, "height": height, "width": width}
    tasks = -(-rows // height) * -(-columns // width)
    general_product(a.dtype, out.dtype).launch(
        tasks, rows * depth * columns, a=a, b=b, bias=bias, out=out, **strides, **sizes
    )
