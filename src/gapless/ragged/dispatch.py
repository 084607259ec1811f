"""The table that gives each torch function its rule for ragged batches."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import torch
import torch.nn.functional as F

Op: TypeAlias = Callable[..., Any]
Rule = TypeVar("Rule", bound=Callable[..., Any])

# A rule takes the op and the op's arguments. It returns NotImplemented to have the op run item by item.
RULES: dict[Op, Callable[..., Any]] = {}
ELEMENTWISE: set[Op] = set()  # ops that can skip their rule when the operands need no aligning
OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
# The keywords that are respelled before a rule sees them.
KEYWORD_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
FIRST_ARGUMENTS = ("input", "tensors", "self")
RESPELLED = frozenset((*KEYWORD_ALIASES, *FIRST_ARGUMENTS, "out"))
_WRITING = {"__setitem__", "__delitem__", "__set__", "__delete__", "__imatmul__"}
_WRITING |= {f"__i{name}__" for name in OPERATORS.split()}
_NAMESPACES = [(space, frozenset(dir(space))) for space in (torch, torch.Tensor, F, torch.special)]


def rule(*ops: Op | str) -> Callable[[Rule], Rule]:
    """Registers a rule. A string holds names, each of which stands for all its spellings (see `named`)."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(spelled_out(ops), function))
        return function

    return register


def spelled_out(ops: Iterable[Op | str]) -> list[Op]:
    return [op for entry in ops for op in (named(entry) if isinstance(entry, str) else [entry])]


def named(names: str) -> list[Op]:
    """The functions and methods with these names in `torch`, `Tensor`, `F` and `torch.special`."""
    found = (getattr(space, name) for name in names.split() for space, known in _NAMESPACES if name in known)
    return [op for op in found if callable(op) and not isinstance(op, type)]


def getters(names: str) -> list[Op]:
    """What `__torch_function__` is given when one of these attributes of a tensor is read."""
    return [getattr(torch.Tensor, name).__get__ for name in names.split() if hasattr(torch.Tensor, name)]


def setters(names: str) -> list[Op]:
    return [getattr(torch.Tensor, name).__set__ for name in names.split() if hasattr(torch.Tensor, name)]


def name_of(op: Op) -> str:
    name = getattr(op, "__name__", repr(op))
    return getattr(getattr(op, "__self__", None), "__name__", name) if name in ("__get__", "__set__") else name


def writes_first_operand(op: Op, kwargs: dict[str, Any]) -> bool:
    """Whether the op's name, or its `inplace` argument, says so."""
    name = getattr(op, "__name__", "")
    return name in _WRITING or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def mixes_items(op: Op | str, how: str) -> ValueError:
    """The error for an op that has no meaning on a ragged batch."""
    return ValueError(
        f"{op if isinstance(op, str) else name_of(op)} {how}.\n"
        "Call .padded() to get a dense batch, or .unbind() to get the items."
    )
