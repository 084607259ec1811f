"""What is known of a call before it runs: its operands' and results' shapes, and whether it can wait."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..cached import cached_property
from ..quiet import no_warnings
from ..ragged.dispatch import Op, name_of, named, writes_first_operand
from ..ragged.trees import leaves, mapped
from ..torch_private import storage_id, version_of
from .randomness import Randomness, randomness_of

# Grad mode, and the device and dtype of each autocast that is on.
State = tuple[bool, tuple[tuple[str, torch.dtype], ...]]
# These take only the shape or dtype of their first operand.
BLANKS = set(named("zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones"))
BLANKS |= set(named("new_empty new_full new_tensor"))
_NEVER_DEFERRED = BLANKS | {torch.autograd.grad}
_NEVER_DEFERRED |= set(named("cuda xpu pin_memory backward register_hook as_strided"))
# Nor are these. They go by name, since `torch.tensor` may be a wrapper, which is not the op that a mode is given.
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray")
_MEASURED = set(named("lstm gru rnn_tanh rnn_relu"))  # on meta tensors these take a millisecond a step


class Meta:
    """All of a tensor but its values. Equal ones are mostly one object, so that they hash fast."""

    __slots__ = ("blank", "device", "dtype", "requires_grad", "shape", "sizeless", "stride")

    def __init__(
        self, shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype, device: torch.device, requires_grad: bool
    ) -> None:
        self.shape, self.stride = shape, stride
        self.dtype, self.device, self.requires_grad = dtype, device, requires_grad
        self.sizeless = (len(shape), dtype, device, requires_grad)
        with torch.inference_mode(False):
            self.blank = torch.empty_strided(shape, stride, dtype=dtype, device="meta")


_meta = functools.lru_cache(1 << 14)(Meta)


def meta_of(x: torch.Tensor) -> Meta:
    return _meta(x.shape, x.stride(), x.dtype, x.device, x.requires_grad)


class Operand:
    """Stands for a tensor in a call's arguments."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


class Kind(enum.Enum):
    DEFERRED = enum.auto()
    EAGER = enum.auto()  # it needs values now: its result is no tensor, or its shape depends on them
    WRITES = enum.auto()


class Output(NamedTuple):
    meta: Meta
    alias: int | None  # the operand whose memory it shares
    is_same: bool  # it is that operand itself


class Call:
    """An op, its constants and its operands' metas. Calls that agree on all of these share one object."""

    def __init__(
        self, op: Op, args: Any, kwargs: Any, inputs: Sequence[Meta], state: State, constants: Hashable
    ) -> None:
        numbers = iter(range(len(inputs)))
        self.op, self.name, self.inputs, self.state = op, name_of(op), tuple(inputs), state
        self.args, self.kwargs = mapped(
            lambda leaf: Operand(next(numbers)) if isinstance(leaf, torch.Tensor) else leaf, (args, kwargs)
        )
        # The arguments that are operands, and those that hold some. The others are passed as they are.
        self._direct = [(at, a.number) for at, a in enumerate(self.args) if type(a) is Operand]
        self._nested = [at for at, a in enumerate(self.args) if type(a) is not Operand and _holds_operands(a)]
        self._named = [name for name, a in self.kwargs.items() if _holds_operands(a)]
        self.kind, self.outputs = Kind.EAGER, list[Output]()
        self.container: Any = None  # the result, with an Operand for each output; None if it is one tensor
        self.signature: object = None  # what calls must share to run together
        self.siblings: dict[tuple[Meta, ...], Call] = {}  # the same call on other operands
        self.constants = constants  # all the arguments but the tensors, in a form that tells 1 from 1.0
        self.randomness = randomness_of(self)
        self.is_random = self.randomness is not Randomness.NONE
        if _is_declared_writing(self):
            self.kind = Kind.WRITES
        elif op not in _NEVER_DEFERRED and self.name not in _CONSTRUCTORS and not _moves(self):
            with contextlib.suppress(Exception), no_warnings():
                self._infer()  # what fails here runs at once, and so raises its own error at the user's line
        self.metas = tuple(output.meta for output in self.outputs)
        self.shapes = tuple(meta.shape for meta in self.inputs + self.metas)
        self.aliases = tuple(output.alias for output in self.outputs)
        self.is_view = any(alias is not None for alias in self.aliases)

    @cached_property
    def first_entry(self) -> int | None:
        """Where `x[i]` or `x[i:j]` starts; None for any other call."""
        if self.op is not torch.Tensor.__getitem__ or len(self.inputs) > 1 or not self.inputs[0].shape:
            return None
        index, length = self.args[1], self.inputs[0].shape[0]
        if type(index) is int:
            return index + length * (index < 0)
        return index.indices(length)[0] if type(index) is slice and index.step is None else None

    @cached_property
    def promotes_differently(self) -> bool:
        """A tensor of no dims yields to the dtype of one that has dims. In a batch it would have one itself."""
        scalars, others = ({meta.dtype for meta in self.inputs if bool(meta.shape) == has} for has in (False, True))
        return any(
            a != b and a.is_floating_point == b.is_floating_point and torch.bool not in (a, b)
            for a in scalars
            for b in others
        )

    def bound(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        args, kwargs = list(self.args), self.kwargs
        for at, number in self._direct:
            args[at] = operands[number]
        for at in self._nested:
            args[at] = filled(args[at], operands)
        if self._named:
            kwargs = kwargs | {name: filled(kwargs[name], operands) for name in self._named}
        return args, kwargs

    def __call__(self, operands: Sequence[Any]) -> list[torch.Tensor]:
        args, kwargs = self.bound(operands)
        return tensors_in(self.op(*args, **kwargs))

    def result(self, outputs: Sequence[torch.Tensor]) -> Any:
        if self.container is None:
            return outputs[0]
        if type(self.container) is tuple and len(self.container) == len(outputs):
            return tuple(outputs)
        return type(self.container)([None if leaf is None else outputs[leaf.number] for leaf in self.container])

    def _infer(self) -> None:
        device = next((meta.device for meta in self.inputs if meta.device.type != "cpu"), self.inputs[0].device)
        operands = self._stand_ins("meta" if self.op not in _MEASURED else None)
        versions, result = list(map(version_of, operands)), self._trial(operands)
        if versions != list(map(version_of, operands)):
            self.kind = Kind.WRITES
            return
        if self.state[1]:  # autocast passes over meta tensors
            result = self._trial(operands := self._stand_ins(None))
        if self.randomness is Randomness.UNKNOWN:  # it must run now, to draw the loop's numbers
            return
        found = [result] if isinstance(result, torch.Tensor) else [x for x in result if x is not None]
        if not found or not all(type(x) is torch.Tensor and x.layout == torch.strided for x in found):
            return
        if any(x.is_conj() or x.is_neg() for x in found) or len({id(x) for x in found}) < len(found):
            return
        if not isinstance(result, torch.Tensor):
            numbers = iter(range(len(found)))
            self.container = type(result)([None if x is None else Operand(next(numbers)) for x in result])
        for x in found:
            alias = next((n for n, operand in enumerate(operands) if storage_id(operand) == storage_id(x)), None)
            meta = _meta(x.shape, x.stride(), x.dtype, device, x.requires_grad)
            self.outputs.append(Output(meta, alias, alias is not None and x is operands[alias]))
        self.kind = Kind.DEFERRED

    def _stand_ins(self, device: str | None) -> list[torch.Tensor]:
        def stand_in(meta: Meta) -> torch.Tensor:
            cells = meta.blank.untyped_storage().nbytes() // meta.dtype.itemsize
            storage = (torch.empty if device else torch.zeros)(cells, dtype=meta.dtype, device=device or meta.device)
            return storage.as_strided(meta.shape, meta.stride).detach().requires_grad_(meta.requires_grad)

        return list(map(stand_in, self.inputs))

    def _trial(self, operands: list[torch.Tensor]) -> Any:
        args, kwargs = self.bound(operands)
        if not operands[0].is_meta:
            with _keeping_generators(operands):
                return self.op(*args, **kwargs)
        tracked = self.state[0] and any(x.requires_grad for x in operands)
        # Attention takes milliseconds on meta tensors, and meets new pairs of lengths in every batch.
        if self.op is F.multi_head_attention_forward and not kwargs["need_weights"]:
            return args[0].new_empty(args[0].shape, requires_grad=tracked), None
        if self.op is F.scaled_dot_product_attention and _is_plain_attention(args, operands):
            return args[0].new_empty((*args[0].shape[:-1], args[2].size(-1)), requires_grad=tracked)
        if self.op in (torch.Tensor.to, torch.Tensor.cpu):  # the device stays: see `_moves`
            args, kwargs = mapped(lambda a: "meta" if isinstance(a, str | torch.device) else a, (args, kwargs))
            return torch.Tensor.to(*args, **kwargs)
        return self.op(*args, **kwargs)


def _keeping_generators(operands: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    devices = list({x.device for x in operands if not x.is_cpu})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda")


def _holds_operands(argument: Any) -> bool:
    return any(type(leaf) is Operand for leaf in leaves(argument))


def filled(argument: Any, operands: Sequence[Any]) -> Any:
    """The same containers, with the tensors that the Operands in them stand for."""
    kind = type(argument)
    if kind is Operand:
        return operands[argument.number]
    if kind is tuple or kind is list:
        return kind([operands[a.number] if type(a) is Operand else filled(a, operands) for a in argument])
    return mapped(lambda leaf: operands[leaf.number] if type(leaf) is Operand else leaf, argument)


def _is_plain_attention(args: Sequence[Any], operands: list[torch.Tensor]) -> bool:
    """Whether it has no mask, and a query, key and value that fit with no broadcast."""
    if len(operands) != 3 or len(args) < 3 or len({(x.dim(), x.shape[:-2], x.dtype) for x in operands}) > 1:
        return False
    query, key, value = operands
    return (
        query.dim() > 1
        and query.is_floating_point()
        and (key.size(-1), key.size(-2)) == (query.size(-1), value.size(-2))
    )


def tensors_in(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else [x for x in leaves(result) if isinstance(x, torch.Tensor)]


def written(call: Call) -> list[int]:
    """The operands that a writing call may change."""
    targets = call.kwargs.get("out") or (
        call.args[0] if call.args and writes_first_operand(call.op, call.kwargs) else (call.args, call.kwargs)
    )
    if call.op is F.batch_norm:
        targets = call.args[1:3]
    return [leaf.number for leaf in leaves(targets) if type(leaf) is Operand]


def _is_declared_writing(call: Call) -> bool:
    """Running statistics and renormalised embeddings change without a trace on meta tensors."""
    options = call.kwargs
    if call.op is F.batch_norm:
        return options["training"] and any(call.args[1:3])
    if call.op in (torch.batch_norm, torch.instance_norm, torch.native_batch_norm):
        return True
    if call.op is F.instance_norm:
        return options["use_input_stats"] and options["running_mean"] is not None
    return writes_first_operand(call.op, options) or any(options.get(name) is not None for name in ("out", "max_norm"))


def _moves(call: Call) -> bool:
    """Whether a result may be on another device than the operands."""
    devices = {
        meta.device for meta in call.inputs if meta.shape or meta.device.type != "cpu" or call.name in ("to", "type_as")
    }
    if call.name == "to":
        given = [a for a in (*call.args, call.kwargs.get("device")) if isinstance(a, str | int | torch.device)]
        return (
            any(type(a) is int for a in given)
            or len(devices | {torch.device(a) for a in given if type(a) is not bool}) > 1
        )
    if call.name == "cpu":
        devices.add(torch.device("cpu"))
    return len(devices) > 1 or call.kwargs.get("device") is not None or call.name == "type"


def current_state() -> State:
    devices = ("cpu", "cuda", "xpu", "mps")
    return torch.is_grad_enabled(), tuple(
        (d, torch.get_autocast_dtype(d)) for d in devices if torch.is_autocast_enabled(d)
    )


@contextlib.contextmanager
def in_state(state: State) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if state[0] and torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(state[0]))
        wanted, now = dict(state[1]), dict(current_state()[1])
        for device in wanted.keys() | now.keys():
            stack.enter_context(torch.autocast(device, wanted.get(device), enabled=device in wanted))
        yield
