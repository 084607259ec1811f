"""The allow-list: the ops that can run on values with unknown cells, each with its rule."""

from collections.abc import Callable, Sequence
from typing import Any

from ..ragged.dispatch import Op, Rule, spelled_out
from ..ragged.trees import leaves, mapped
from .values import Deferred, Value, data_of, settled

# A rule takes the op and its arguments, with a `Value` for each padded tensor. It gives values and plain tensors, or
# NotImplemented if it would have to read an unknown cell.
RULES: dict[Op, Callable[..., Any]] = {}
ON_KNOWN: set[Op] = set()  # ops whose rule is wanted even if nothing is unknown
MOVES: set[Op] = set()  # ops that only move the cells of their first operand
VIEWS: set[Op] = set()  # ops whose results share that operand's memory
MAYBE_VIEWS: set[Op] = set()  # ops for which that depends on its strides
REDUCTIONS: set[Op] = set()
IN_SCRATCH: set[Op] = set()  # ops that may overwrite a first operand which `is_scratch`


def rule(*ops: Op | str, among: Sequence[set[Op]] = ()) -> Callable[[Rule], Rule]:
    """Registers a rule. A string holds names, each of which stands for all its spellings."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(spelled_out(ops), function))
        for group in among:
            group.update(spelled_out(ops))
        return function

    return register


def apply(op: Op, args: Sequence[Any], kwargs: dict[str, Any], values: Sequence[Value] | None = None) -> Any:
    """Runs an op on values. `values` are those among the arguments, if the caller has them at hand."""
    if values is None:
        values = [x for x in leaves((args, kwargs)) if isinstance(x, Value)]
    for value in values:
        if value.is_scratch and not (op in IN_SCRATCH and value is args[0]):
            value.is_scratch = False
        if isinstance(value, Deferred):
            result = value.extended(op, args, kwargs)
            return apply(op, *mapped(settled, (args, kwargs))) if result is NotImplemented else result
    if (op not in ON_KNOWN or not values) and all(value.is_known for value in values):
        return op(*mapped(data_of, args), **mapped(data_of, kwargs))
    function = RULES.get(op)
    result = NotImplemented if function is None else function(op, *args, **kwargs)
    if result is NotImplemented and all(value.is_known for value in values):
        return op(*mapped(data_of, args), **mapped(data_of, kwargs))
    return result
