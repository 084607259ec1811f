"""Records the ATen ops of a forward pass on tensors with symbolic sizes. Writes become new nodes."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..ragged.trees import mapped
from ..torch_private import TorchDispatchMode, outside_dispatch_modes, schema_of, storage_id, written_arguments
from .fakes import on_fakes
from .graph import Node, Uncapturable, on_copy, part, reason_for, require, write_through
from .weights import FrozenWeight

aten = torch.ops.aten
_READS_VALUES = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
_NEEDS_STRIDES = {"as_strided", "as_strided_copy", "as_strided_scatter", "_reshape_alias", "sym_stride", "stride"}
_RESHAPES = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "squeeze", "unsqueeze", "flatten", "unflatten"}
_EXPANDS = {"expand", "expand_as", "broadcast_to"}
_SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split", "unsafe_chunk"}
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_KEEPS_VALUES = {"alias", "detach", "contiguous", "clone", "lift_fresh", "resolve_conj", "resolve_neg", *_DROPOUTS}
_CASTS = {"to", "type_as", "_to_copy"}


@dataclasses.dataclass(eq=False)
class Memory:
    """A tensor and its views."""

    node: Node  # what the tensor holds now
    is_lasting: bool  # an input's or the model's, so that a write would outlive the call


@dataclasses.dataclass
class Traced:
    tensor: torch.Tensor  # kept, so that its id stays its own
    fake: torch.Tensor
    memory: Memory
    views: list[Node]  # that lead to it, each as of the last time that it was read

    def nodes(self, add: Callable[[Node], Node]) -> list[Node]:
        """The memory's node, then each view of what it holds now."""
        found = [self.memory.node]
        for view in self.views:
            is_stale = view.args[0] is not found[-1]
            found.append(add(dataclasses.replace(view, args=(found[-1], *view.args[1:]))) if is_stale else view)
        self.views = found[1:]
        return found


class Recorder(TorchDispatchMode):
    """It must run in inference mode, where ops such as `linear` arrive whole. `evaluate` gives a node's real value.

    Tensors may be on the CPU or on `device`.
    """

    def __init__(self, evaluate: Callable[[Node], Any], device: torch.device) -> None:
        super().__init__()
        self._devices = {torch.device("cpu"), device}
        self.nodes: list[Node] = []
        self.checks: list[Node] = []
        self.failure: str | None = None  # the model's own code may catch it
        self._traced: dict[int, Traced] = {}
        self._evaluate = evaluate

    def add_input(self, fake: torch.Tensor, number: int) -> Node:
        node = Node(None, shape=tuple(fake.shape), dtype=fake.dtype, number=number)
        self._traced[id(fake)] = Traced(fake, fake, Memory(self._add(node), True), [])
        return node

    def node_of(self, x: Any) -> Any:
        """Anything but a tensor stays as it is."""
        return self._trace(x).nodes(self._add)[-1] if isinstance(x, torch.Tensor) else x

    def forget_tensors(self) -> list[tuple[Callable[[], Any], Node]]:
        """Gives a weak reference to each tensor with no data, and its node."""
        traced, self._traced = self._traced.values(), {}
        return [(weakref.ref(x.fake), x.nodes(lambda node: node)[-1]) for x in traced if x.tensor is x.fake]

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        try:
            return self._record(op, args, kwargs or {})
        except Exception as error:
            self.failure = self.failure or reason_for(error)
            raise

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = schema_of(op)
        name = schema.name.partition("::")[2]
        args = (*args, *(x.default_value for x in schema.arguments[len(args) :] if not x.kwarg_only))
        if name in _READS_VALUES:
            return self._read(op, args, kwargs)
        if name == "detach_" or (name.removesuffix("_") in _DROPOUTS and not (args[1] and args[2])):
            return args[0]
        if name in _NEEDS_STRIDES or torch.Tag.inplace_view in op.tags:
            raise Uncapturable(f"{name} depends on where a tensor lies in memory")
        if name in ("batch_norm", "instance_norm") and args[5] and args[3] is not None:
            raise Uncapturable(f"{name} updates its statistics")
        fakes = mapped(lambda x: self._trace(x).fake if isinstance(x, torch.Tensor) else x, (args, kwargs))
        if schema.is_mutable:
            return self._write(op, name, args, kwargs, fakes)
        result = on_fakes(op, name, *fakes)
        if isinstance(result, torch.Tensor):
            return self._note(result, self._node(op, name, args, kwargs, result), args, name)
        if isinstance(result, list | tuple) and any(isinstance(x, torch.Tensor) for x in result):
            return self._note_several(op, name, args, kwargs, result)
        if result is None:  # an assertion
            self.checks.append(self._add(Node(op, *mapped(self.node_of, (args, kwargs)))))
        elif op.namespace not in ("aten", "prim"):
            raise Uncapturable(f"{schema.name} gives no tensor")
        return result

    def _node(self, op: Any, name: str, args: tuple[Any, ...], kwargs: Any, result: torch.Tensor) -> Node:
        """Ops that mean the same get one spelling."""
        device = getattr(args[0], "device", None) if args else None
        args, kwargs = mapped(self.node_of, (args, kwargs))
        shape, first = tuple(result.shape), args[0] if args else None
        if isinstance(first, Node):
            if name in _CASTS and result.device == device:
                op, args, kwargs, name = aten.to.dtype, (first, result.dtype, False, False, None), {}, "alias"
            if result.dtype == first.dtype and name in _KEEPS_VALUES - _DROPOUTS:
                return first
            if result.dtype == first.dtype and name in _RESHAPES:
                op, args = aten.reshape.default, (first, list(shape))
            elif name in _EXPANDS:
                op, args, kwargs = aten.expand.default, (first, list(shape)), {}
            elif (order := _order_of(name, args, result.dim())) is not None:
                op, args = aten.permute.default, (first, order)
        return self._add(Node(op, args, kwargs, shape, result.dtype))

    def _note(self, result: torch.Tensor, node: Node, args: tuple[Any, ...], name: str) -> torch.Tensor:
        if result.device not in self._devices or result.layout != torch.strided:
            raise Uncapturable(f"{name} gives a tensor that is not a strided one on the CPU")
        first = self._trace(args[0]) if args and isinstance(args[0], torch.Tensor) else None
        if first is None or storage_id(result) != storage_id(first.fake) or name == "lift_fresh":
            if any(
                storage_id(result) == storage_id(self._trace(x).fake) for x in _tensors(args[1:] if first else args)
            ):
                raise Uncapturable(f"{name} gives a view of one of several tensors")
            self._traced[id(result)] = Traced(result, result, Memory(node, False), [])
        elif result is not first.fake or first.tensor is not first.fake:
            views = first.views if node is self.node_of(args[0]) else [*first.views, node]
            self._traced[id(result)] = Traced(result, result, first.memory, views)
        return result

    def _note_several(self, op: Any, name: str, args: tuple[Any, ...], kwargs: Any, results: Any) -> Any:
        if name in _SPLITS or name == "unbind":
            x, dim, start = self.node_of(args[0]), args[-1] % args[0].dim(), 0
            for n, result in enumerate(results):
                if name == "unbind":
                    view, rest = aten.select.int, [dim, n]
                else:
                    view, rest = aten.slice.Tensor, [dim, start, start + result.size(dim), 1]
                    start = rest[2]
                self._note(result, self._add(Node(view, (x, *rest), {}, tuple(result.shape), result.dtype)), args, name)
            return results
        whole = self._add(Node(op, *mapped(self.node_of, (args, kwargs))))
        given = {storage_id(self._trace(x).fake) for x in _tensors(args)}
        for n, result in enumerate(results):
            if isinstance(result, torch.Tensor):
                node = self._add(Node(part, (whole, n), {}, tuple(result.shape), result.dtype))
                if storage_id(result) in given:  # a view that can't be followed, so neither side may be written to
                    for x in _tensors(args):
                        self._trace(x).memory.is_lasting = True
                if id(result) not in self._traced:
                    self._traced[id(result)] = Traced(result, result, Memory(node, storage_id(result) in given), [])
        return results

    def _write(self, op: Any, name: str, args: tuple[Any, ...], kwargs: Any, fakes: Any) -> Any:
        written = written_arguments(op, args, kwargs)
        if len(written) != 1 or written[0] is not args[0] or not isinstance(args[0], torch.Tensor):
            raise Uncapturable(f"{name} writes to other tensors than its first")
        target = self._trace(args[0])
        if target.memory.is_lasting:
            raise Uncapturable(f"{name} writes to an input, or to a tensor of the model")
        on_fakes(op, name, *fakes)
        nodes, named = mapped(self.node_of, (args, kwargs))
        plain = getattr(getattr(aten, name.removesuffix("_"), None), schema_of(op).overload_name or "default", op)
        is_pointwise = plain is not op and torch.Tag.pointwise in plain.tags
        if is_pointwise and on_fakes(plain, name, *fakes).dtype == args[0].dtype:
            new = Node(plain, nodes, named, nodes[0].shape, nodes[0].dtype)
        else:
            new = Node(on_copy, (nodes[0], op, *nodes[1:]), named, nodes[0].shape, nodes[0].dtype)
        self._add(new)
        for view in reversed(target.nodes(self._add)[1:]):
            base, *rest = view.args
            new = self._add(Node(write_through, (base, view.op, new, *rest), view.kwargs, base.shape, base.dtype))
        target.memory.node = new
        return args[0]

    def _read(self, op: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Python looks at a value. Later calls must have the same one."""
        node = self._add(Node(op, *mapped(self.node_of, (args, kwargs))))
        with outside_dispatch_modes():
            value = self._evaluate(node)
        self.checks.append(self._add(Node(require, (node, value))))
        return value

    def _trace(self, x: torch.Tensor) -> Traced:
        """A tensor that no op has made is a constant."""
        if id(x) not in self._traced:
            if hasattr(x, "fake_mode"):
                raise Uncapturable("it makes a tensor in a way that torch's dispatcher doesn't show")
            if x.device not in self._devices or x.layout != torch.strided:
                raise Uncapturable("it uses a tensor that is not a strided one on the CPU")
            with outside_dispatch_modes():  # an alias keeps the memory, even if `x.data` is replaced
                constant = x if isinstance(x, FrozenWeight) else x.detach()
            node = self._add(Node(None, shape=tuple(x.shape), dtype=x.dtype, constant=constant))
            fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            self._traced[id(x)] = Traced(x, fake, Memory(node, True), [])
        return self._traced[id(x)]

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node


def _tensors(args: tuple[Any, ...]) -> list[torch.Tensor]:
    nested = [x if isinstance(x, list | tuple) else [x] for x in args]
    return [x for several in nested for x in several if isinstance(x, torch.Tensor)]


def _order_of(name: str, args: tuple[Any, ...], rank: int) -> list[int] | None:
    """For an op that only moves dims."""
    order = list(range(rank))
    if name == "permute":
        return [dim % rank for dim in args[1]]
    if name in ("t", "numpy_T"):
        return order[::-1]
    if name in ("transpose", "swapaxes", "swapdims", "mT") and rank:
        a, b = (-1, -2) if name == "mT" else args[1:]
        order[a], order[b] = order[b], order[a]
        return order
    if name in ("movedim", "moveaxis") and rank and isinstance(args[1], int):
        order.insert(args[2] % rank, order.pop(args[1]))
        return order
    return None
