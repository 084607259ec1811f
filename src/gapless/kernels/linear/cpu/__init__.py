"""Cuts a dense product into tasks. Arguments are checked before they come here."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....jit import Launch, current_target
from ...devices import host_tensor
from ...epilogue import Epilogue
from ..weights import Format, Shape
from .few import FEW_ROWS, FEW_TOKENS, dense_product_of_few
from .product import MOST_TOKENS, dense_product, tile_height

CHANGING = ("x", "values", "bias", "out")
_FEW_ELSEWHERE = 12  # tokens, up to which transposing a plain weight costs more than it saves. Intel's CPUs take more
_TASK_COST = 0.1  # in panels: a task's first weights and its tokens are not in cache


def panel_table(shapes: Sequence[Shape], starts: Sequence[int], width: int) -> torch.Tensor:
    """A row of `PANEL_FIELDS` for each panel of some weights, whose results lie side by side.

    `starts` says where each weight is, in elements from the one that the launch is given.
    """
    tables, output = [], 0
    for (groups, outputs, taps, channels), start in zip(shapes, starts, strict=True):
        panels = -(-outputs // width)
        group, panel = np.divmod(np.arange(groups * panels), panels)
        weights = start + (group * panels + panel) * width * taps * channels
        columns = weights, group * channels, output + group * outputs + panel * width
        tables.append(np.stack((*columns, np.minimum(outputs - panel * width, width)), axis=1))
        output += groups * outputs
    return host_tensor(np.concatenate(tables))


def product_arguments(format: Format, panels: torch.Tensor, depth: int, tokens: int) -> tuple[int, int, dict[str, Any]]:
    """The tasks, the work, and the arguments of `write_product` other than tensors and their strides."""
    count, height = panels.size(0), tile_height(current_target(), format)
    blocks, block, parts = cut_into_tasks(tokens, count, height, MOST_TOKENS, torch.get_num_threads())
    sizes = {"tokens": tokens, "block": block, "parts": parts, "panel_count": count, "depth": depth}
    return blocks * parts, max(tokens, 4) * count * format.width * depth // 4, sizes | {"panels": panels}


@functools.lru_cache(maxsize=4096)
def cut_into_tasks(tokens: int, panels: int, height: int, most: int, threads: int) -> tuple[int, int, int]:
    """The blocks of tokens, their size, and the parts of the panels with which the last thread ends soonest."""
    if not tokens:
        return 0, 1, 1
    tiles = -(-tokens // height)
    fewest = -(-tiles // (most // height))

    def finish(choice: tuple[int, int]) -> float:
        blocks, parts = choice
        # One more tile stands for the wait for weights, which each block reads anew.
        return -(-blocks * parts // threads) * (-(-tiles // blocks) + 1) * (-(-panels // parts) + _TASK_COST)

    counts = range(fewest, min(fewest + threads, tiles + 1))
    blocks, parts = min(((n, parts) for n in counts for parts in range(1, min(panels, threads) + 1)), key=finish)
    block = -(-tiles // blocks) * height
    return -(-tokens // block), block, parts


def product_launch(
    format: Format, epilogue: Epilogue, panels: torch.Tensor, depth: int, tokens: int, **fixed: Any
) -> Launch:
    """It takes `CHANGING`, then the epilogue's operands. `fixed` has their strides, and the sums' `scale` or None."""
    tasks, work, arguments = product_arguments(format, panels, depth, tokens)
    return Launch(dense_product(format, epilogue), tasks, work, CHANGING + epilogue.operands, **arguments, **fixed)


def launch_of(shape: Shape, format: Format, epilogue: Epilogue, tokens: int, **strides: int) -> Launch:
    """The fastest launch for one weight."""
    is_few = tokens <= (FEW_TOKENS if current_target().is_intel_avx512 else _FEW_ELSEWHERE)
    if format.is_packed or not is_few:
        panels = panel_table([shape], [0], format.width)
        return product_launch(format, epilogue, panels, shape.depth, tokens, scale=None, **strides)
    code, tasks = dense_product_of_few(format.dtype, format.activations, epilogue), -(-shape.outputs // FEW_ROWS)
    sizes = {"rows": shape.outputs, "depth": shape.depth, "tokens": tokens}
    return Launch(code, tasks, shape.outputs * shape.depth * tokens, CHANGING + epilogue.operands, **sizes, **strides)
