"""The recorded calls, and the lazy tensors that stand for their results."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..torch_private import as_subclass, become, without_torch_function
from .batches import Batch, Column, Row
from .calls import Call, Meta
from .draws import Draw


class _Current(threading.local):
    recorder: Any = None  # on a thread that runs an item
    size_reads = 0  # counts the times that Python learns of a size, and so may act on it


current = _Current()


class Step:
    """A call in a program. An operand is the number of an input or of an earlier output, or a tensor."""

    __slots__ = ("call", "operands")

    def __init__(self, call: Call, operands: tuple[int | torch.Tensor, ...]) -> None:
        self.call, self.operands = call, operands


class Program:
    """What a node runs: one call, or all those of a module. `signature` is what nodes must share to run together.

    held: the tensors in its steps.
    random: which of its steps draw random numbers.
    """

    __slots__ = ("held", "metas", "random", "results", "signature", "steps")

    def __init__(
        self, steps: Sequence[Step], results: Sequence[int], metas: Sequence[Meta], signature: Signature
    ) -> None:
        self.steps, self.results, self.metas, self.signature = steps, results, metas, signature
        self.held = [x for step in steps for x in step.operands if not isinstance(x, int)]
        self.random = [at for at, step in enumerate(steps) if step.call.is_random]

    def resized(self, steps: Sequence[Step], metas: Sequence[Meta]) -> Program:
        """The same steps on other sizes."""
        found = Program((), self.results, metas, self.signature)
        found.steps, found.held, found.random = steps, self.held, self.random
        return found


class Signature:
    """With the scheduler's count of the nodes that have yet to run, and the columns that each step is last to use."""

    __slots__ = ("depth", "flows", "left", "ready", "spent")

    def __init__(self) -> None:
        self.left, self.depth, self.ready = 0, 0, list[Node]()
        self.spent: list[list[int]] | None = None
        self.flows: dict[tuple[int, ...], Any] = {}  # by the outputs that have a gradient


class Node:
    """`code` and `offset` are the user's instruction that made the call. Its outputs are numbered from `number` on."""

    __slots__ = (
        "code", "columns", "depth", "draws", "inputs", "item", "missing", "number", "offset", "program", "row", "users",
    )  # fmt: skip
    row: int
    depth: int
    missing: int
    users: list[Node]

    def __init__(self, program: Program, inputs: Sequence[Value], item: int, number: int, frame: Any) -> None:
        while _is_library[frame.f_code.co_filename] and frame.f_back:
            frame = frame.f_back
        self.program = program
        self.inputs = inputs
        self.item = item
        self.number = number
        self.draws: dict[int, Draw] | None = None  # for each random step
        self.code = frame.f_code
        self.offset = frame.f_lasti
        self.columns: Sequence[Column] | None = None  # its group's results, once it has run

    def site(self) -> str:
        line = next(line for start, stop, line in self.code.co_lines() if start <= self.offset < stop)
        return f'File "{self.code.co_filename}", line {line}, in {self.code.co_name}'


class _Libraries(dict[str, bool]):
    """Whether a file is torch's or ours."""

    def __missing__(self, file: str) -> bool:
        homes = (os.path.dirname(module.__file__ or "") + os.sep for module in (torch, sys.modules["gapless"]))
        return self.setdefault(file, file.startswith(tuple(homes)))


_is_library = _Libraries()

# An output of a node, or a tensor that existed already.
Value = tuple[Node, int] | Batch


def located(value: Value) -> Row:
    return located_all([value])[0]


def located_all(values: Sequence[Value]) -> list[Row]:
    rows: list[Row] = []
    for value in values:
        if type(value) is not tuple:
            rows.append((value, 0))  # type: ignore[arg-type]
            continue
        node, number = value
        if node.columns is None:
            raise RuntimeError(
                "this tensor has no value: the gapless.map that made it failed, or is running on another thread."
            )
        column = node.columns[number]
        rows.append((column, node.row) if type(column) is Batch else column[node.row])  # type: ignore[index]
    return rows


class Origin:
    """How the views that one call gave were taken."""

    __slots__ = ("call", "operands", "parent")

    def __init__(self, parent: torch.Tensor, call: Call, operands: Sequence[torch.Tensor]) -> None:
        self.parent, self.call, self.operands = parent, call, operands


class Lazy(torch.Tensor):
    """A result that may not have been computed. When it is needed for good, it turns into a plain tensor in place."""

    _value: Value
    _meta: Meta
    _token: object  # for keys: the meta, or something that also tells which shared tensor it is
    _origin: Origin | None = None
    _number: int = 0  # among the results of its origin's call
    _views: list[weakref.ref[Lazy]] | None = None
    _uses: int = 0  # the calls that have taken it
    _view_uses: int = 0  # those of them that made views
    _is_saved: bool = False  # for the backward pass of the call that made it, perhaps

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        recorder = current.recorder
        if recorder is None:
            raise RuntimeError("a tensor from a gapless.map that failed, or runs on another thread, has no value.")
        return recorder.outside_mode(op, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by code that skips `__torch_function__`. It is too late here to give the tensor its gradient."""
        raise RuntimeError(
            f"inside gapless.map, {op} got a tensor that has no value yet, from code that gapless can't see, such as "
            "torch.Tensor(x), Variable(x) or an extension. Call x.data_ptr() first, which computes it."
        )

    def as_subclass(self, cls: Any) -> Any:
        self.data_ptr()  # it is a plain tensor from here on
        return self.as_subclass(cls)

    @property
    def __class__(self) -> type:
        return Lazy

    @__class__.setter
    def __class__(self, cls: type) -> None:
        """That is how `gl.pack` and its kin make their result a ragged batch."""
        self.data_ptr()
        _set_class(self, cls)

    # These are asked so often that they skip the dispatch.
    shape = property(lambda self: self.size())
    ndim = property(lambda self: len(self._meta.shape))
    dtype = property(lambda self: self._meta.dtype)
    device = property(lambda self: self._meta.device)
    is_cpu = property(lambda self: self._meta.device.type == "cpu")
    is_cuda = property(lambda self: self._meta.device.type == "cuda")
    is_meta = property(lambda self: self._meta.device.type == "meta")

    def size(self, dim: int | None = None) -> Any:
        current.size_reads += 1
        return self._meta.shape if dim is None else self._meta.shape[dim]

    def dim(self) -> int:
        return len(self._meta.shape)

    def __iter__(self) -> Iterator[torch.Tensor]:
        """Entry by entry, so that items of different lengths make the same calls."""
        return iter([self[n] for n in range(len(self))])


_FIELDS = frozenset(Lazy.__annotations__)
_set_class = vars(object)["__class__"].__set__


def new_lazy(value: Value, meta: Meta) -> Lazy:
    lazy = as_subclass(Lazy, meta.blank)
    lazy._value = value
    lazy._meta = lazy._token = meta
    return lazy


def family(lazy: Lazy) -> list[Lazy]:
    """The lazy tensors that share this one's memory, each after its parent."""
    while lazy._origin and type(lazy._origin.parent) is Lazy:
        lazy = lazy._origin.parent
    found = [lazy]
    for member in found:
        found += [view for reference in member._views or () if type(view := reference()) is Lazy]
    return found


def make_real(lazy: Lazy) -> None:
    """Turns it, and all that share its memory, into plain tensors that do so too. Their values must have run."""
    with without_torch_function(), torch.enable_grad():
        for member in family(lazy):
            meta, origin = member._meta, member._origin
            if origin:
                with torch.set_grad_enabled(origin.call.state[0]):
                    real = _own_view(origin, member._number)
            else:
                batch, row = located(member._value)
                real = batch.row(row) if meta.requires_grad else batch.row(row).detach()
                if meta.requires_grad and not real.requires_grad:  # made from a view that was taken under no_grad
                    real = real.detach().requires_grad_()
                if meta.blank.is_contiguous() or 0 in meta.stride:
                    real = real.clone(memory_format=torch.contiguous_format)
                else:
                    real = real.new_empty_strided(meta.shape, meta.stride).copy_(real)
            added = {name: value for name, value in vars(member).items() if name not in _FIELDS}  # by the user
            _set_class(member, torch.Tensor)
            become(member, real)
            vars(member).update(added)


def _own_view(origin: Origin, number: int) -> torch.Tensor:
    """Any other operand only lends the shape or dtype that it had then."""
    operands = [
        x if x is origin.parent else torch.empty((), dtype=meta.dtype, device=meta.device).expand(meta.shape)
        for x, meta in zip(origin.operands, origin.call.inputs, strict=True)
    ]
    found = origin.call(operands)[number]
    return found.view_as(found) if found is origin.parent else found
