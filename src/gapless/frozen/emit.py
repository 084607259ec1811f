"""Gives each kernel step its launch, for the sizes of one call."""

from collections.abc import Callable
from typing import Any, cast

import torch

from ..jit import Launch
from ..jit.sequence import Argument
from ..kernels.attention import cpu as attention
from ..kernels.attention.plan import UNLIMITED, Problem, Variant, pair_strides
from ..kernels.int8 import cpu as int8
from ..kernels.int8.weights import Int8Weights, joined_panels
from ..kernels.linear import Weights
from ..kernels.linear import cpu as linear
from ..kernels.offsets import of_lengths
from ..kernels.rowwise import Operand, Recipe
from ..kernels.rowwise import cpu as rowwise
from ..kernels.spmm import cpu as spmm
from ..kernels.window import cpu as window
from .masks import Sight
from .rows import Rows
from .sizes import value_of
from .steps import Attention, Channelwise, Kernel, Map, Mask, Product, RowIndex, Unfold, Weighing
from .views import Buffer, contiguous_strides
from .weights import Sparse

Emitted = tuple[Launch, list[Argument]]


class Emitter:
    """`place(buffer, offset)` says where a cell is. `lasting` keeps what is worked out for a step at any size."""

    def __init__(
        self, rows: Rows, sights: dict[Mask, Sight], place: Callable[[Buffer, int], Argument], lasting: dict[Any, Any]
    ) -> None:
        self._rows, self._sights, self._place, self._lasting = rows, sights, place, lasting
        self._launches: dict[Any, Launch] = {}  # a model's layers share theirs
        self._emitters: dict[type, Callable[[Any], Emitted]] = {
            Map: self._map,
            Product: self._product,
            Channelwise: self._channelwise,
            Unfold: self._unfold,
            Attention: self._attention,
        }

    def __call__(self, step: Kernel) -> Emitted:
        return self._emitters[type(step)](step)

    def _map(self, step: Map) -> Emitted:
        if step not in self._lasting:
            recipe = _recipe(step)
            self._lasting[step] = self._lasting.setdefault(recipe, recipe), step.formula.reads()
        recipe, reads = self._lasting[step]
        arguments: list[Argument] = []
        for read in reads:
            if read.index is not None:
                is_table = isinstance(read.index, RowIndex)
                arguments.append(self._rows.index(read.index) if is_table else self._place(read.index, 0))
            arguments.append(self._place(read.buffer, read.offset))
        key = id(recipe), step.out.space, step.pool
        if key not in self._launches and step.pool:
            self._launches[key] = rowwise.pool_launch(recipe, step.pool[0], self._rows.offsets(step.pool[1]))
        elif key not in self._launches:
            self._launches[key] = rowwise.rowwise_launch(recipe, self._rows.count(step.out.space))
        return self._launches[key], [*arguments, self._place(step.out, 0)]

    def _weighing(self, step: Weighing, weights: torch.Tensor | None) -> tuple[dict[str, Any], list[Argument]]:
        """The strides and the changing arguments."""
        buffers = {"x": step.x, "out": step.out} | dict(zip(step.epilogue.operands, step.operands, strict=True))
        strides = {f"{name}_stride": buffer.stride for name, buffer in buffers.items()}
        results = [self._place(buffer, 0) for buffer in (step.out, *step.operands)]
        return strides, [self._place(step.x, step.offset), weights, step.bias, *results]

    def _product(self, step: Product) -> Emitted:
        matrix, tokens = step.matrices[0], self._rows.count(step.out.space)
        strides, arguments = self._weighing(step, matrix.data)
        if isinstance(matrix, Sparse):
            stride = strides.pop("x_stride")
            launch = spmm.linear_launch(matrix.pattern, tokens, stride, step.out.dtype, step.epilogue, False, **strides)
            return launch, arguments
        if isinstance(matrix, Int8Weights):
            if step not in self._lasting:
                self._lasting[step] = joined_panels(cast(list[Int8Weights], step.matrices))
            fixed = strides | {"scale": step.scale}
            return int8.product_launch(matrix.format, step.epilogue, self._lasting[step], tokens, **fixed), arguments
        if not matrix.format.is_packed and step.scale is None:
            return linear.launch_of(matrix.shape, matrix.format, step.epilogue, tokens, **strides), arguments
        if step not in self._lasting:
            self._lasting[step] = self._panels(step.matrices)
        panels, fixed = self._lasting[step], strides | {"scale": step.scale}
        if step.window:
            geometry = self._rows.geometry(step.window)
            return window.convolution_launch(geometry, matrix, panels, step.epilogue, **fixed), arguments
        key = (matrix.format, step.epilogue, id(panels), matrix.shape.depth, tokens, id(step.scale), *strides.values())
        if key not in self._launches:
            self._launches[key] = linear.product_launch(
                matrix.format, step.epilogue, panels, matrix.shape.depth, tokens, **fixed
            )
        return self._launches[key], arguments

    def _panels(self, matrices: list[Any]) -> torch.Tensor:
        first: Weights = matrices[0]
        starts = tuple((x.data.data_ptr() - first.data.data_ptr()) // first.data.itemsize for x in matrices)
        key = tuple(x.shape for x in matrices), starts, first.format.width
        if key not in self._lasting:
            self._lasting[key] = linear.panel_table(*key)
        return self._lasting[key]

    def _channelwise(self, step: Channelwise) -> Emitted:
        assert step.window is not None
        (strides, arguments), geometry = self._weighing(step, step.weights), self._rows.geometry(step.window)
        out, fixed = step.out, strides | {"scale": step.scale}
        return window.channelwise_launch(
            geometry, out.dtype, step.how, out.width, step.epilogue, False, **fixed
        ), arguments

    def _unfold(self, step: Unfold) -> Emitted:
        assert step.x.whole is None
        launch = window.unfold_launch(self._rows.geometry(step.window), step.x.dtype, step.x.width)
        return launch, [self._place(step.x, 0), self._place(step.out, 0)]

    def _attention(self, step: Attention) -> Emitted:
        operands, bias = (step.query, step.key, step.value), step.mask.bias
        key = step.mask, step.scale, step.out.dtype, *((x.buffer.stride, *x[2:]) for x in operands)
        if key not in self._launches:
            self._launches[key] = self._attention_launch(step)
        places = [self._place(x.buffer, x.offset) for x in operands] + [
            self._place(x, 0) for x in (step.out, step.stats)
        ]
        given = self._place(bias, 0) if isinstance(bias, Buffer) else self._sights[step.mask].bias
        return self._launches[key], places + [given] * (given is not None)

    def _attention_launch(self, step: Attention) -> Launch:
        rows, mask, (bias, is_causal) = self._rows, step.mask, self._sights[step.mask]
        if isinstance(mask.bias, Buffer):
            shape = rows.shape(mask.shape)
            bias = torch.empty_strided(shape, contiguous_strides(shape), device="meta")
        variant = Variant(
            step.out.dtype, step.query.dim, step.value.dim, None if bias is None else torch.float32, False
        )
        queries, keys = (of_lengths(rows.sizes(grid)[:, 0].tolist()) for grid in (mask.queries, mask.keys))
        problem = Problem(
            queries, keys, step.query.heads, UNLIMITED, 0 if is_causal else UNLIMITED, torch.get_num_threads()
        )
        fixed = pair_strides("bias", bias) | {"out_row": step.out.stride, "out_head": step.value.dim}
        for name, x in (("query", step.query), ("key", step.key), ("value", step.value)):
            fixed |= {f"{name}_row": x.buffer.stride, f"{name}_head": x.stride}
        del fixed["bias"]
        scale, group = value_of(step.scale, rows.values), step.query.heads // step.key.heads
        return attention.forward_launch(variant, problem, scale=scale, group=group, **fixed)


def _recipe(step: Map) -> Recipe:
    reads = step.formula.reads()
    operands = [
        Operand(x.buffer.dtype, x.buffer.stride if x.buffer.space else 0, x.strides, x.index is not None) for x in reads
    ]
    return Recipe(step.formula.numbered(), tuple(operands), step.shape, step.out.dtype, step.out.stride)
