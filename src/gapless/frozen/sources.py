"""What each node depends on, which says when it can be computed."""

from typing import NamedTuple

from .graph import Node


class Sources(NamedTuple):
    inputs: frozenset[int] = frozenset()
    symbols: frozenset[str] = frozenset()
    is_late: bool = False  # it is random, or needs a kernel's result

    @property
    def is_constant(self) -> bool:
        return not (self.inputs or self.symbols or self.is_late)

    @property
    def is_of_sizes(self) -> bool:
        """Whether sizes and constants alone decide it."""
        return not (self.inputs or self.is_late)


def sources_of(node: Node, known: dict[Node, Sources]) -> Sources:
    """Its operands are among the known ones."""
    inputs = frozenset(() if node.number is None else [node.number])
    symbols, is_late = node.own_symbols(), node.is_random
    for operand in map(known.__getitem__, node.operands()):
        inputs, symbols, is_late = inputs | operand.inputs, symbols | operand.symbols, is_late or operand.is_late
    return Sources(inputs, symbols, is_late)
