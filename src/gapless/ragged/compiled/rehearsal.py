"""Runs an op on tensors with no data, and records the ATen ops that its rule calls."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...dynamo_private import below_autograd, fake_tensors, is_cast_by_autocast, outside_compiler
from ...kernels.devices import rehearsal
from ...torch_private import TorchDispatchMode, schema_of, without_torch_function
from ..trees import leaves, mapped
from ..watch import as_another_program

META = torch.device("meta")


class Untraceable(Exception):
    """Why an op must run eagerly."""


class Result:
    """Stands for a tensor that a recorded op gave: the op's number, and its place among that op's results."""

    def __init__(self, step: int, place: int) -> None:
        self.position = step, place


class Step(NamedTuple):
    """Its operands are nodes of the graph, `Result`s, constants, and tensors that the rule made on the host."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Known:
    """What each tensor of one sample stands for. It keeps the tensors, so that their ids stay their own."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[torch.Tensor, Node | Result]] = {}

    def __setitem__(self, tensor: torch.Tensor, meaning: Node | Result) -> None:
        self._entries[id(tensor)] = tensor, meaning

    def get(self, tensor: torch.Tensor) -> Node | Result | None:
        return self._entries.get(id(tensor), (None, None))[1]

    def settle(self, nodes: dict[tuple[int, int], Node]) -> None:
        """The recorded results are now these nodes. Any others are forgotten."""
        for key, (tensor, meaning) in list(self._entries.items()):
            if isinstance(meaning, Result):
                del self._entries[key]
                if meaning.position in nodes:
                    self[tensor] = nodes[meaning.position]


class Recording(TorchDispatchMode):
    """Meta tensors stand for tensors on `device`."""

    def __init__(self, known: Known, device: torch.device) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.failure: str | None = None  # a rule may catch it
        self._known, self._device = known, device
        self._autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Gradients are on, so that a rule's `no_grad` shows."""
        with outside_compiler(), as_another_program(), torch.inference_mode(False), torch.enable_grad():
            rehearsal.device = self._device
            try:
                with below_autograd(), self:
                    yield
            finally:
                rehearsal.device = None

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        try:
            with without_torch_function():
                return self._record(op, args, kwargs or {})
        except Untraceable as error:
            self.failure = self.failure or str(error)
            raise

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = leaves((args, kwargs))
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        moves = any(isinstance(x, torch.device) and x == META for x in operands)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if tensors and not any(x.is_meta for x in tensors) and not moves and not is_random:
            return op(*args, **kwargs)  # planning on the host
        if not torch.is_grad_enabled():
            raise Untraceable("its rule turns gradients off")
        if torch.Tag.data_dependent_output in op.tags or op.name() in ("aten::item", "aten::is_nonzero"):
            raise Untraceable("its rule reads values")
        if op is torch.ops.aten.unfold.default:
            raise Untraceable("after a write through unfold, the compiler leaves zeros between the windows")
        step = Step(op, *mapped(self._operand, (args, kwargs)))
        result = self._run(op, *mapped(_on_meta, (args, kwargs)))
        if not any(isinstance(x, torch.Tensor) for x in leaves(result)) and result is not None:
            return result  # a question about shapes or dtypes
        if not schema_of(op).is_mutable:  # an op that had nothing to do here may copy the real tensor
            result = mapped(lambda x: torch.ops.aten.alias(x) if any(x is y for y in tensors) else x, result)
        for place, part in enumerate(leaves(result)):
            if isinstance(part, torch.Tensor) and self._known.get(part) is None:
                self._known[part] = Result(len(self.steps), place)
        self.steps.append(step)
        return result

    def _operand(self, x: Any) -> Any:
        if isinstance(x, torch.device) and x == META:
            return self._device
        if not isinstance(x, torch.Tensor) or not x.is_meta:
            return x
        meaning = self._known.get(x)
        if meaning is None:
            raise Untraceable("its rule makes a tensor in a way that torch's dispatcher doesn't show")
        return meaning

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._autocast:
            return op(*args, **kwargs)
        device = self._device
        with torch.autocast(device.type, torch.get_autocast_dtype(device.type)):
            if not is_cast_by_autocast(op, device):
                return op(*args, **kwargs)
            with fake_tensors():  # autocast leaves meta tensors alone
                args, kwargs = mapped(lambda x: _like(x, device), (args, kwargs))
                result = op(*args, **kwargs)
        return mapped(lambda x: _like(x, META), result)


def _on_meta(x: Any) -> Any:
    if isinstance(x, torch.device):
        return META
    return _like(x, META) if isinstance(x, torch.Tensor) and not x.is_meta and x.dim() else x


def _like(x: Any, device: torch.device) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
