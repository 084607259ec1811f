"""Which calls draw random numbers, and whether those can be drawn before the call runs."""

from __future__ import annotations

import enum
import functools
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from ..ragged.dispatch import Op, name_of, named

DROPOUTS: set[Op] = {F.dropout, torch.dropout}
_OTHER_DROPOUTS = set(named("dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout"))
_RECURRENT = set(named("lstm gru rnn_tanh rnn_relu"))
_SAMPLERS = set(named("bernoulli normal multinomial gumbel_softmax"))
_ATTENTIONS = {F.scaled_dot_product_attention, F.multi_head_attention_forward}


class Request(Protocol):
    """What is read here of a `Call`."""

    op: Op
    name: str
    args: Any
    kwargs: Any

    @property
    def inputs(self) -> tuple[Any, ...]: ...


class Randomness(enum.Enum):
    NONE = enum.auto()
    MASK = enum.auto()  # it draws one dropout mask, which a batched rule can be given
    BY_SHAPE = enum.auto()  # how many numbers it draws depends only on its operands' shapes
    UNKNOWN = enum.auto()


def randomness_of(call: Request) -> Randomness:
    op, is_cpu = call.op, call.inputs[0].device.type == "cpu"
    if op in DROPOUTS | _OTHER_DROPOUTS | _RECURRENT | _ATTENTIONS:
        if not 0 < dropout_rate(call) < 1:
            return Randomness.NONE
        if op in DROPOUTS or (op in _ATTENTIONS and is_cpu and _is_usual_attention(call)):
            return Randomness.MASK
        return Randomness.UNKNOWN if op in _RECURRENT and not is_cpu else Randomness.BY_SHAPE  # cuDNN has its own state
    if op in _SAMPLERS:
        return Randomness.BY_SHAPE
    if op is F.rrelu and not call.kwargs["training"]:
        return Randomness.NONE
    return Randomness.UNKNOWN if may_draw(op) else Randomness.NONE


@functools.lru_cache(4096)
def may_draw(op: Op) -> bool:
    """Whether torch marks it as random, or it comes from another library and may do anything."""
    name, home = name_of(op).split(".")[0], getattr(op, "__module__", None) or "torch"
    if home.startswith("torch._ops."):
        home = home.removeprefix("torch._ops.").replace("aten", "torch")
    if home.split(".")[0] not in ("torch", "gapless") or name.startswith("fractional_max_pool"):
        return True
    packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def dropout_rate(call: Request) -> float:
    """0 outside training."""
    if call.op is F.scaled_dot_product_attention:
        rate, is_training = _argument(call, 4, "dropout_p", 0.0), True
    elif call.op is F.multi_head_attention_forward:
        rate, is_training = call.args[10], call.kwargs["training"]
    elif call.op in _RECURRENT:
        at = 5 if isinstance(_argument(call, 2, "params", ()), list | tuple) else 6  # after a packed input's sizes
        rate, is_training = _argument(call, at, "dropout", 0.0), _argument(call, at + 1, "train", True)
    else:
        rate, is_training = _argument(call, 1, "p", 0.5), _argument(call, 2, "train", call.kwargs.get("training"))
    if not isinstance(rate, int | float):
        raise TypeError(f"inside gapless.map, the dropout rate of {call.name} must be a number. Call float() on it.")
    return rate if is_training else 0.0


def mask_shape(call: Request) -> tuple[int, ...]:
    """Of an attention's weights."""
    query, key = (call.inputs[operand.number].shape for operand in call.args[:2])
    if call.op is F.scaled_dot_product_attention:
        return *query[:-1], key[-2]
    sequences = query[1] if len(query) == 3 else 1
    return sequences * call.args[4], query[0], key[0]


def may_draw_in_batch(call: Request) -> bool:
    """Whether a batch of such calls draws the same numbers again for the same shapes, whatever the values."""
    if call.op is F.scaled_dot_product_attention:
        return len(call.inputs) == 3
    if call.op is F.multi_head_attention_forward:
        return call.kwargs["attn_mask"] is None and call.kwargs["key_padding_mask"] is None
    return call.op in DROPOUTS or call.op in _RECURRENT


def _is_usual_attention(call: Request) -> bool:
    """Whether `mask_shape` holds for it."""
    if call.op is F.scaled_dot_product_attention:
        return len(call.args) >= 3 and len({call.inputs[operand.number].shape[:-2] for operand in call.args[:3]}) == 1
    bias_k, add_zero = call.args[7], call.args[9]
    return bias_k is None and not add_zero and call.kwargs["static_k"] is None


def _argument(call: Request, position: int, name: str, default: Any) -> Any:
    return call.args[position] if position < len(call.args) else call.kwargs.get(name, default)
