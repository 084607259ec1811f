"""The table that gives each torch function its rule for ragged batches."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import torch
import torch.nn.functional as F

Op: TypeAlias = Callable[..., Any]
Rule = TypeVar("Rule", bound=Callable[..., Any])

# A rule takes the op and the op's arguments. It returns NotImplemented to have the op run item by item.
RULES: dict[Op, Callable[..., Any]] = {}
ELEMENTWISE: set[Op] = set()  # ops that can skip their rule when the operands need no aligning
BROADCASTING: set[Op] = set()  # all ops that treat each element alone, those in place too
# Ops on one batch whose rules take no sizes, call no other rule, and write only if `inplace` says so.
SELF_CONTAINED: set[Op] = set()
OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
# The keywords that are respelled before a rule sees them.
KEYWORD_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
FIRST_ARGUMENTS = ("input", "tensors", "self")
RESPELLED = frozenset((*KEYWORD_ALIASES, *FIRST_ARGUMENTS, "out"))
_WRITING = {"__setitem__", "__delitem__", "__set__", "__delete__", "__imatmul__"}
_WRITING |= {f"__i{name}__" for name in OPERATORS.split()}
_CHANGE_NO_VALUES = ("__set__", "__delete__", "requires_grad_", "detach_", "share_memory_")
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


def is_write(op: Op, kwargs: dict[str, Any]) -> bool:
    """Whether the call changes the values of an operand."""
    return _writes_values(op) or (bool(kwargs) and (bool(kwargs.get("inplace")) or kwargs.get("out") is not None))


@functools.lru_cache(maxsize=4096)
def _writes_values(op: Op) -> bool:
    return writes_first_operand(op, {}) and getattr(op, "__name__", "") not in _CHANGE_NO_VALUES


def mixes_items(op: Op | str, how: str) -> ValueError:
    """The error for an op that has no meaning on a ragged batch."""
    return ValueError(
        f"{op if isinstance(op, str) else name_of(op)} {how}.\n"
        "Call .padded() to get a dense batch, or .unbind() to get the items."
    )


ENGINE = frozenset((torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad))
_ARITHMETIC = (
    "add sub subtract rsub mul multiply div divide true_divide truediv floor_divide floordiv remainder mod fmod "
    "pow eq ne lt le gt ge greater less greater_equal less_equal not_equal and or xor lshift rshift"
)
# Ops whose second operand may be a number or a tensor.
ARITHMETIC = frozenset(
    op for root in _ARITHMETIC.split() for op in named(f"{root} {root}_ __{root}__ __r{root}__ __i{root}__")
)
# Ops that give a view in torch, or may do so. Those in `RESHAPES` keep a contiguous tensor contiguous.
SAME_SHAPE = frozenset(named("detach contiguous conj positive") + getters("data"))
RESHAPES = frozenset(
    named("view view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze atleast_1d atleast_2d atleast_3d")
)
VIEWS = {
    *SAME_SHAPE,
    *RESHAPES,
    *named("permute transpose swapaxes swapdims movedim moveaxis t adjoint real imag view_as_real view_as_complex"),
    *named("__getitem__ select narrow diagonal expand expand_as broadcast_to unbind"),
    *named("split split_with_sizes chunk tensor_split hsplit vsplit dsplit"),
    *getters("T mT H mH real imag"),
    torch.Tensor.unfold,
    torch.linalg.diagonal,
}
