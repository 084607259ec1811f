"""What a program is made of: kernels on buffers, calls of torch, and the moves between the two."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..kernels.epilogue import Epilogue
from ..kernels.rowwise import Formula
from .graph import Node
from .sizes import Size
from .views import Buffer, Space, View
from .weights import Matrix


class Grid(NamedTuple):
    """A space's rows as so many items, each with these sizes."""

    space: Space
    items: Size
    sizes: tuple[Size, ...]


class Window(NamedTuple):
    cells: Grid
    windows: Grid
    size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]


class Pick(NamedTuple):
    """A position along an axis: `start`, counted as a slice does, plus `step` times the reader's along its `axis`."""

    axis: int | None
    start: Size = 0
    step: int = 1


@dataclass(frozen=True)
class RowIndex:
    """Which row of `source` each row of `target` reads."""

    source: Space
    target: Space
    picks: tuple[Pick, ...]


@dataclass(frozen=True)
class Read:
    """An operand of a formula. With no `index`, a row reads the same row, or the only one."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]
    index: RowIndex | Buffer | None = None


@dataclass(eq=False)
class Step:
    def reads(self) -> list[Buffer | Node]:
        raise NotImplementedError


@dataclass(eq=False)
class TorchOp(Step):
    node: Node

    def reads(self) -> list[Buffer | Node]:
        return list(self.node.operands())


@dataclass(eq=False)
class Import(Step):
    """A tensor becomes a buffer: it gets the `shape`, is expanded to `full`, and has its dims put in this `order`."""

    node: Node
    out: Buffer
    shape: tuple[Size, ...]
    full: tuple[Size, ...]
    order: tuple[int, ...]
    limit: int | None = None  # for ids: the rows of their table

    def reads(self) -> list[Buffer | Node]:
        return [self.node]


@dataclass(eq=False)
class Export(Step):
    node: Node
    view: View

    def reads(self) -> list[Buffer | Node]:
        return [self.view.buffer]


@dataclass(eq=False)
class Kernel(Step):
    out: Buffer


@dataclass(eq=False)
class Map(Kernel):
    """A formula on rows of this `shape`. With `pool`, its "sum", "mean" or "amax" over each item of the grid."""

    formula: Formula
    shape: tuple[int, ...]
    pool: tuple[str, Grid] | None = None

    def reads(self) -> list[Buffer | Node]:
        reads = self.formula.reads()
        return [x for read in reads for x in (read.buffer, read.index) if isinstance(x, Buffer)]


@dataclass(eq=False)
class Weighing(Kernel):
    """`epilogue(sums * scale + bias)`, where the sums are over the columns of `x` from `offset` on."""

    x: Buffer
    offset: int
    window: Window | None
    bias: torch.Tensor | None = field(default=None, kw_only=True)
    scale: torch.Tensor | None = field(default=None, kw_only=True)
    epilogue: Epilogue = field(default=Epilogue(), kw_only=True)
    operands: tuple[Buffer, ...] = field(default=(), kw_only=True)

    def reads(self) -> list[Buffer | Node]:
        return [self.x, *self.operands]


@dataclass(eq=False)
class Product(Weighing):
    """A linear layer or a convolution. The results of several matrices lie side by side."""

    matrices: list[Matrix]


@dataclass(eq=False)
class Channelwise(Weighing):
    """Pooling, or a depthwise convolution with `(taps, channels)` weights."""

    how: str
    weights: torch.Tensor | None


@dataclass(eq=False)
class Unfold(Kernel):
    x: Buffer
    window: Window

    def reads(self) -> list[Buffer | Node]:
        return [self.x]


class Heads(NamedTuple):
    """An operand of attention. The `stride` is from one head to the next."""

    buffer: Buffer
    offset: int
    heads: int
    stride: int
    dim: int


class Mask(NamedTuple):
    """Who sees whom. A bias that is a node needs no kernel, so it can be read before any runs."""

    queries: Grid
    keys: Grid
    bias: Node | Buffer | None
    shape: tuple[Size, ...]  # of the bias: `(items, heads, queries, keys)`, of which any may be 1
    is_causal: bool
    needs_a_key: bool  # whether a query that sees none would get NaN, not zeros


@dataclass(eq=False)
class Attention(Kernel):
    query: Heads
    key: Heads
    value: Heads
    mask: Mask
    scale: Size
    stats: Buffer  # which the kernel writes for a backward pass

    def reads(self) -> list[Buffer | Node]:
        bias = [self.mask.bias] if isinstance(self.mask.bias, Buffer) else []
        return [self.query.buffer, self.key.buffer, self.value.buffer, self.stats, *bias]
