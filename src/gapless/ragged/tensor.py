"""`RaggedTensor`: a tensor whose storage is its packed values and whose visible shape is a batch's."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from ..kernels import segment
from ..kernels.devices import host_tensor, needs_reference, on_device, on_gpu, rehearsal
from ..kernels.operator import FLOATS
from ..torch_private import (
    as_plain_tensors,
    is_any_autocast_enabled,
    is_compiler_asking,
    methods_never_compiled,
    never_compiled,
    sees_subclasses,
)
from .autocast import IN_FP32, widened
from .compiler import WatchesForTheCompiler
from .dispatch import ELEMENTWISE, FIRST_ARGUMENTS, KEYWORD_ALIASES, RESPELLED, RULES, SELF_CONTAINED, VIEWS, Op, named
from .form import BATCH, STATIC, Form, inverse
from .layout import Layout
from .numbers import for_the_program
from .sizes import BatchSize, Length, Origin
from .trees import mapped
from .watch import inside, state

_FORMAT = 1  # of what `__reduce_ex__` writes
_NO_KEYWORDS: dict[str, Any] = {}
_DENSE, _CONSTANTS = {torch.Tensor, torch.nn.Parameter}, {bool, int, float, str, type(None)}
_OWN_ORDER = frozenset(named("masked_fill"))  # pointwise, but the result does not follow its operands in memory
_ITEMS_SHOWN = 6


@methods_never_compiled
class RaggedTensor(torch.Tensor):
    """A batch of items that differ in size, with no padding. Any op gives what it gives each item alone.

    Make one with `pack`, `from_padded`, `from_packed` or `collate`.
    """

    _form: Form
    _link: Any = None  # to its base, if it is a view that had to be copied
    _strides: Any = None  # that a dense batch would have after the same ops
    _fallback: ClassVar[Callable[..., Any]]
    _enter: ClassVar[Callable[..., Any]]
    __torch_dispatch__: Any = WatchesForTheCompiler()

    def __new__(cls, *args: Any, **kwargs: Any) -> RaggedTensor:
        raise TypeError("make a RaggedTensor with gapless.pack, from_padded or from_packed.")

    @classmethod
    @never_compiled
    def __torch_function__(cls, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        if op in ELEMENTWISE and (not kwargs or RESPELLED.isdisjoint(kwargs)):
            # The commonest call, spelled out because each Python call here costs a third of a small op.
            form, strides, dense_rank = None, None, 0
            for operand in (*args, *kwargs.values()) if kwargs else args:
                kind = type(operand)
                if kind is RaggedTensor and not form:
                    form, strides = operand._form, operand._strides
                    if operand._link or (strides and (strides.gaps or strides.expanded or op in _OWN_ORDER)):
                        break
                elif kind is RaggedTensor:
                    if operand._form != form or operand._link or operand._strides != strides:
                        break
                elif kind in _DENSE:
                    dense_rank = max(dense_rank, operand.dim())
                elif kind not in _CONSTANTS:
                    break
            else:
                if form and (not dense_rank or dense_rank <= form.static_tail) and not kwargs.get("inplace"):
                    with as_plain_tensors():
                        result = op(*args, **kwargs)
                    if type(result) is not torch.Tensor:
                        return marked(result, form)
                    if strides:
                        result._strides = strides  # type: ignore[attr-defined]
                    return mark(result, form)
        elif op in SELF_CONTAINED and args and not (args[0]._link or args[0]._strides or kwargs.get("inplace")):
            return by_rule(op, args, kwargs) if op in IN_FP32 else RULES[op](op, *args, **kwargs)
        if state.is_inside and len(types) == 1:
            return by_rule(op, args, kwargs)
        return cls._enter(op, args, kwargs)

    if TYPE_CHECKING:  # these always give a ragged tensor back

        def clone(self, **options: Any) -> Self: ...
        def movedim(self, source: Any, destination: Any) -> Self: ...
        def transpose(self, dim0: Any, dim1: Any) -> Self: ...

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if not sees_subclasses() or is_compiler_asking():  # both mean the storage
            with as_plain_tensors():
                return torch.Tensor.size(self)
        shape = shape_of(self)
        return shape if state.is_inside else torch.Size(map(for_the_program, shape))

    def size(self, dim: int | None = None) -> Any:
        if dim is None:
            return self.shape
        if not sees_subclasses() or is_compiler_asking():
            return self.shape[dim]
        size = shape_of(self)[self._form.dim(dim)]
        return size if state.is_inside else for_the_program(size)

    @property
    def max_length(self) -> int:
        """The length of the longest item. With several ragged dims, it is the largest size in any of them."""
        return max(self._form.layout.longest)

    @property
    def _packed(self) -> torch.Tensor:
        """What a compiled graph takes of a batch, beside its offsets."""
        return stored(self)

    @property
    def _structure(self) -> str:
        """What a compiled graph takes for granted."""
        return f"{self._form.dims} {self._strides} {self._link is None}"

    # torch's own operator would turn the TypeError that names two dtypes or devices into "unsupported operand".
    def __matmul__(self, other: Any) -> Any:
        return torch.matmul(self, other) if isinstance(other, torch.Tensor) else NotImplemented

    def values(self) -> torch.Tensor:
        """The packed values, `(total, *static dims)`, as a plain tensor that shares memory and gradients."""
        if self._link is None and self._form.layout.axes == 1:
            return stored(self)
        return self._enter(values_of, (self,), _NO_KEYWORDS)

    def offsets(self) -> torch.Tensor:
        """`(batch + 1,)`: item `i` is `values()[offsets[i]:offsets[i + 1]]`."""
        return on_device(self._form.layout.starts.copy(), self.device)

    def lengths(self) -> torch.Tensor:
        """`(batch,)`, or `(batch, ragged dims)` if there are several."""
        return on_device(host_lengths(self).numpy(), self.device)

    @property
    def occupancy(self) -> float:
        """The share of the padded batch that would be real."""
        layout = self._form.layout
        cells = layout.batch * math.prod(layout.longest)
        return layout.total / cells if cells else 1.0

    def padded(self, fill: float = 0) -> torch.Tensor:
        """A dense tensor of this shape, with `fill` after each item's end."""
        return _pad(stored(refreshed(self)), self._form, fill)

    def mask(self) -> torch.Tensor:
        """True where `padded()` is real. It has the batch dim and the ragged dims, in their order."""
        layout, dims = self._form
        real = torch.ones(layout.total, dtype=torch.bool, device=self.device)
        return _pad(real, Form(layout, tuple(kind for kind in dims if kind != STATIC)), False)

    def to_nested(self) -> torch.Tensor:
        """The batch as a jagged `torch.nested` tensor, with no copy. It needs one ragged dim, after the batch."""
        layout, dims = self._form
        if dims[0] != BATCH or layout.axes > 1:
            raise ValueError(
                f"a jagged tensor has its batch first and one ragged dim, unlike shape {tuple(self.shape)}."
            )
        shortest, longest = int(layout.counts.min(initial=layout.total)), layout.longest[0]
        values = stored(refreshed(self)).movedim(0, dims.index(0) - 1)
        return torch.nested.nested_tensor_from_jagged(values, self.offsets(), None, dims.index(0), shortest, longest)

    def to_packed_sequence(self) -> PackedSequence:
        """A `(batch, length, ...)` or `(length, batch, ...)` batch as a `PackedSequence`. No item may be empty."""
        return pack_padded_sequence(self, host_lengths(self), self._form.batch_dim == 0, enforce_sorted=False)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.unbind(0))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        (layout, dims), values = self._form, stored(refreshed(self))
        shape = ", ".join(
            f"<={size}" if kind >= 0 else str(size) for kind, size in zip(dims, shape_of(self), strict=True)
        )
        first = layout.sizes[:_ITEMS_SHOWN, self._form.axes].tolist()
        lengths = ["x".join(map(str, size)) for size in first]
        shown = ", ".join(lengths + ["..."] * (layout.batch > _ITEMS_SHOWN))
        notes = [f"shape=({shape})", f"lengths=[{shown}]", f"occupancy={self.occupancy:.0%}", f"dtype={values.dtype}"]
        notes += [f"device='{values.device}'"] * (not values.is_cpu) + ["requires_grad=True"] * self.requires_grad
        body = repr(values.detach()).replace("\n", "\n" + " " * len("  values="))
        return f"RaggedTensor({', '.join(notes)},\n  values={body})"

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        layout, dims = self._form
        return _restore, (_FORMAT, stored(refreshed(self)).detach(), layout.sizes.T.tolist(), dims, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> RaggedTensor:
        if not self.is_leaf:
            raise RuntimeError("only a tensor that is a leaf of autograd's graph can be deep-copied. Use .clone().")
        twin = mark(stored(refreshed(self)).detach().clone().requires_grad_(self.requires_grad), self._form)
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin


def by_rule(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op in IN_FP32 and is_any_autocast_enabled():
        args, kwargs = widened(args, kwargs)
    if kwargs and not RESPELLED.isdisjoint(kwargs):
        return _call_with_keywords(op, args, kwargs)
    handler = RULES.get(op)
    if handler is not None:
        result = handler(op, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return RaggedTensor._fallback(op, args, kwargs)


def values_of(x: RaggedTensor) -> torch.Tensor:
    return stored(in_order(x, x._form.axes))


RULES[values_of] = lambda op, x: op(x)
VIEWS.add(values_of)


def refreshed(x: Any) -> Any:
    """For code that reads the storage of what may be a copied view."""
    if x._link is not None:
        with inside():
            x._link.refresh()
    return x


def mark(values: torch.Tensor, form: Form) -> RaggedTensor:
    """Makes `values` ragged, in place. So it must be a result that nobody else holds."""
    values.__class__ = RaggedTensor
    values._form = form  # type: ignore[attr-defined]
    return values  # type: ignore[return-value]


def marked(result: Any, form: Form) -> Any:
    """Marks each plain tensor in an op's result. An operand that the op returned is ragged already."""
    return mapped(lambda part: mark(part, form) if type(part) is torch.Tensor else part, result)


def stored(x: torch.Tensor) -> torch.Tensor:
    """A plain view of the storage: for a ragged tensor, its values with the axes in the layout's order."""
    if rehearsal.device is not None:  # no dispatch mode sees `as_subclass`
        with as_plain_tensors():
            return torch.ops.aten.alias(x)
    return x.as_subclass(torch.Tensor)


def shape_of(x: RaggedTensor) -> torch.Size:
    layout, dims = x._form
    with as_plain_tensors():
        held = torch.Tensor.size(x)
    return layout.cached((dims, held), lambda: _shape(layout, dims, held))


def _shape(layout: Layout, dims: tuple[int, ...], held: torch.Size) -> torch.Size:
    batch_dim, static = dims.index(BATCH), iter(held[1:])
    origin = Origin(len(dims), batch_dim, dims[:batch_dim].count(STATIC))
    return torch.Size([
        next(static) if kind == STATIC
        else BatchSize(layout.batch) if kind == BATCH
        else Length(layout.longest[kind], layout.lengths(kind), origin)
        for kind in dims
    ])  # fmt: skip


def in_order(x: RaggedTensor, axes: tuple[int, ...]) -> RaggedTensor:
    """The same batch, stored with these axes from outermost to innermost. Copies only if they are not."""
    old, dims = x._form
    if axes == tuple(range(old.axes)):
        return x
    new, places, values = old.select(axes), inverse(axes), stored(x)
    rows = new.index(("order", axes), values, lambda: (old.starts[:-1], old.strides[:, axes]))
    return mark(values.index_select(0, rows), Form(new, tuple(places[kind] if kind >= 0 else kind for kind in dims)))


def items_of(x: RaggedTensor) -> tuple[torch.Tensor, ...]:
    """Views of the items, without the batch dim."""
    layout, values = x._form.layout, stored(x)
    parts = values.split(layout.counts.tolist()) if layout.batch else ()
    if layout.axes > 1:
        parts = tuple(part.unflatten(0, size) for part, size in zip(parts, layout.sizes.tolist(), strict=True))
    order = inverse(x._form.dense_order()[1:])
    return parts if order == sorted(order) else tuple(part.permute(order) for part in parts)


def host_lengths(x: RaggedTensor) -> torch.Tensor:
    return host_tensor(x._form.layout.sizes[:, x._form.axes]).squeeze(1)


def moves_by_kernel(x: torch.Tensor, layout: Layout) -> bool:
    """Whether padding and its reverse have a kernel. It needs only the offsets, not an index for each row."""
    return on_gpu(x) and layout.axes == 1 and x.dtype in FLOATS and not needs_reference(x)


def _pad(values: torch.Tensor, form: Form, fill: float) -> torch.Tensor:
    layout = form.layout
    grid, order = (layout.batch, *layout.longest), inverse(form.dense_order())
    if moves_by_kernel(values, layout):
        rows = values.reshape(layout.total, values.shape[1:].numel())
        return (
            segment.pad(rows, layout.offsets, grid[1], fill).view(grid + values.shape[1:]).permute(order).contiguous()
        )
    places = layout.places_in(grid, values)
    dense = values.new_full((math.prod(grid), *values.shape[1:]), fill).index_copy_(0, places, values)
    return dense.unflatten(0, grid).permute(order).contiguous()


def _call_with_keywords(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives rules one spelling of the arguments, and serves `out=` for all of them."""
    given, out = dict(kwargs), kwargs.get("out")
    given.pop("out", None)
    for first in FIRST_ARGUMENTS:
        if not args and first in given:
            args = (given.pop(first),)
    handler = RULES.get(op)
    result = NotImplemented
    if handler:
        result = handler(op, *args, **{KEYWORD_ALIASES.get(name, name): value for name, value in given.items()})
    if result is NotImplemented:
        result = RaggedTensor._fallback(op, args, given)
    if out is None:
        return result
    for target, source in zip(*((x,) if isinstance(x, torch.Tensor) else x for x in (out, result)), strict=True):
        if (
            type(target) is not type(source)
            or target.shape != source.shape
            or not torch.can_cast(source.dtype, target.dtype)
        ):
            raise ValueError(
                "out= must have the result's shape and a dtype that holds it. Make it with torch.empty_like."
            )
        target.copy_(source)
    return out


def _restore(
    version: int, values: torch.Tensor, lengths: list[list[int]], dims: tuple[int, ...], requires_grad: bool
) -> RaggedTensor:
    """Saved files name this function, so it must stay importable from here and read every version."""
    if type(version) is int and version > _FORMAT:
        raise ValueError(f"this RaggedTensor was saved in format {version}, newer than {_FORMAT}. Upgrade gapless.")
    if not (
        _are_integers([version], _FORMAT)
        and isinstance(values, torch.Tensor)
        and not isinstance(values, RaggedTensor)
        and values.layout == torch.strided
        and isinstance(lengths, list | tuple)
        and all(_are_integers(axis, 0) for axis in lengths)
        and len(set(map(len, lengths))) == 1
        and _are_integers(dims, STATIC)
        and type(requires_grad) is bool
    ):
        raise ValueError("a saved RaggedTensor is damaged: its values, lengths or dims are not of the right kind.")
    layout = Layout.of(*lengths)
    expected = sorted(Form.standard(layout, values.dim() - 1).dims)
    exact_total = sum(map(math.prod, layout.sizes.tolist()))
    if values.shape[:1] != (exact_total,) or sorted(dims) != expected:
        raise ValueError(f"a saved RaggedTensor is damaged: its sizes don't fit values of shape {tuple(values.shape)}.")
    return mark(values.detach().requires_grad_(requires_grad), Form(layout, tuple(dims)))


def _are_integers(found: Any, least: int) -> bool:
    return isinstance(found, list | tuple) and all(type(n) is int and least <= n < 2**63 for n in found)


torch.serialization.add_safe_globals([_restore])
