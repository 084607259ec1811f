"""Recasts a channel-wise convolution for its own kernel, and moves the nodes' rows to and from that kernel's layout.

A node that edges reach in any order has its components put into rows of whole vectors once, not once for each edge.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ....jit import Builder, Matrix, described_kernel, minimum
from ...memory import new_result
from ..plan import RECEIVER, SAMPLE, SENDER, Block, Contraction, Factor, Operand, Path
from .staging import Shape, copy_in, copy_out, strips

_NODES = 16  # of a task


class Relayout(NamedTuple):
    """An operand's blocks, each with its offset. In the kernel's layout they follow each other in this order."""

    size: int
    blocks: tuple[tuple[int, Shape], ...]

    def staged(self, lanes: int) -> Iterator[tuple[int, int, Shape]]:
        """Each block's new offset too."""
        start = 0
        for offset, shape in self.blocks:
            yield start, offset, shape
            start += shape.dim * shape.width(lanes)

    def staged_size(self, lanes: int) -> int:
        return sum(shape.dim * shape.width(lanes) for _, shape in self.blocks)


class Recast(NamedTuple):
    contraction: Contraction
    operands: dict[int, Relayout]
    results: dict[int, Relayout]
    moved: int  # elements for each node


def _kinds(contraction: Contraction, factor: Factor) -> set[str]:
    ends = ((factor.source, contraction.operands), (factor.result, contraction.results))
    return {among[number].rows for number, among in ends if number is not None}


def is_channelwise(contraction: Contraction, held: str) -> bool:
    """Whether each path has one factor of the held node and one of the edge's scalars. All others need channels."""
    for path in contraction.paths:
        kinds = [(_kinds(contraction, factor), bool(factor.block.channel)) for factor in path.factors]
        results = [(factor.result, factor.block.offset) for factor in path.factors if factor.result is not None]
        if path.mixed or path.repeats > 1 or len(set(results)) < len(results) or any(len(k) > 1 for k, _ in kinds):
            return False
        if kinds.count(({held}, True)) != 1 or [kind for kind, is_vector in kinds if not is_vector] != [{SAMPLE}]:
            return False
    return True


def recast(contraction: Contraction, held: str, lanes: int) -> Recast:
    """Splits each path into one for the held node's result and one for the others, and groups them by their blocks."""
    other = SENDER if held == RECEIVER else RECEIVER
    operands, results = (_relayouts(contraction, other, field, lanes) for field in ("source", "result"))
    bundles = defaultdict(list)
    for path in contraction.paths:
        # A factor's values and its result share one block, so either both move or neither does.
        factors = [f._replace(block=_moved(path, f, operands, results, lanes)) for f in path.factors]
        for of_held in (False, True):
            kept = [f if (_kinds(contraction, f) == {held}) == of_held else f._replace(result=None) for f in factors]
            if any(factor.result is not None for factor in kept):
                bundles[of_held, *(f.block for f in kept)].append(path._replace(factors=tuple(kept)))
    sides = (
        tuple(Operand(x.rows, moved[n].staged_size(lanes)) if n in moved else x for n, x in enumerate(among))
        for among, moved in ((contraction.operands, operands), (contraction.results, results))
    )
    recast = Contraction(next(sides), next(sides), tuple(itertools.chain(*bundles.values())))
    return Recast(recast, operands, results, sum(x.staged_size(lanes) for x in (*operands.values(), *results.values())))


def _block_of(path: Path, block: Block) -> tuple[int, Shape]:
    return block.offset, Shape(block.dim, block.component, path.channels, block.channel, 1, 0)


def _relayouts(contraction: Contraction, kind: str, field: str, lanes: int) -> dict[int, Relayout]:
    """The new layouts of the operands or results of one kind. All have the same, so a block has one offset in all."""
    factors = [(path, factor) for path, factor in contraction.factors() if _kinds(contraction, factor) == {kind}]
    blocks = tuple(sorted({_block_of(path, factor.block) for path, factor in factors}))
    if all(shape.is_staged_form(lanes) for _, shape in blocks):
        return {}
    among = contraction.operands if field == "source" else contraction.results
    return {n: Relayout(among[n].size, blocks) for _, f in factors if (n := getattr(f, field)) is not None}


def _moved(
    path: Path, factor: Factor, operands: dict[int, Relayout], results: dict[int, Relayout], lanes: int
) -> Block:
    relayout = operands.get(factor.source) or results.get(factor.result)  # type: ignore[arg-type]
    for start, offset, shape in relayout.staged(lanes) if relayout else ():
        if (offset, shape) == _block_of(path, factor.block):
            return Block(start, shape.dim, shape.width(lanes), 1)
    return factor.block


@described_kernel
def move_nodes(k: Builder, relayout: Relayout, dtype: torch.dtype, is_result: bool) -> None:
    """A result is the sum of the threads' copies."""
    lanes = k.lanes(dtype)
    rows = Matrix(k.pointer("rows", dtype), k.integer("stride"))
    staged, nodes = Matrix(k.pointer("staged", dtype), relayout.staged_size(lanes)), k.integer("nodes")
    copies = k.integer("copies")
    with k.tasks() as task, k.loop(task * _NODES, minimum(task * _NODES + _NODES, nodes)) as node:
        ours, theirs = staged.at(node).data, rows.at(node).data
        if is_result:
            with k.loop(1, copies) as copy, k.loop(0, staged.row, lanes) as at:
                ours.store(at, ours.load(at) + staged.at(node + copy * nodes).data.load(at))
            for first, count in strips(k, relayout.size, lanes):
                theirs.store(first, k.vector(0, dtype), count)
        for start, offset, shape in relayout.staged(lanes):
            if offset + (shape.dim - 1) * shape.component + (shape.channels - 1) * shape.channel >= relayout.size:
                continue  # it is another operand's
            if is_result:
                copy_out(k, theirs + offset, ours + start, shape, True)
            else:
                copy_in(k, ours + start, theirs + offset, shape)


def to_kernel(x: torch.Tensor, relayout: Relayout, lanes: int) -> torch.Tensor:
    staged = new_result((x.size(0), relayout.staged_size(lanes)), x.dtype)
    _move(relayout, x, staged, 0)
    return staged


def from_kernel(staged: torch.Tensor, relayout: Relayout) -> torch.Tensor:
    """`staged` is `(nodes, size)` or `(copies, nodes, size)`, and is used up."""
    x = new_result((staged.size(-2), relayout.size), staged.dtype)
    _move(relayout, x, staged, staged.size(0) if staged.dim() == 3 else 1)
    return x


def _move(relayout: Relayout, x: torch.Tensor, staged: torch.Tensor, copies: int) -> None:
    nodes = x.size(0)
    move_nodes(relayout, x.dtype, copies > 0).launch(
        -(-nodes // _NODES), staged.numel(), rows=x, stride=x.stride(0), staged=staged, nodes=nodes, copies=copies
    )
