"""Products, attention, recurrent cells, windows and losses."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...kernels.devices import on_device
from ...kernels.operator import PER_TOKEN, PER_TOKEN_OF_ALL
from ...ragged import RaggedTensor
from ...ragged.dispatch import Op
from ...ragged.masks import additive
from ...ragged.rules.einsum import letters_of
from ...ragged.tensor import stored
from ...torch_private import is_any_autocast_enabled
from ..batches import from_values
from ..calls import tensors_in
from ..draws import dropped
from .pointwise import pointwise
from .table import Each, Group, require, require_shared, rule


@rule(F.linear, F.embedding, "layer_norm rms_norm one_hot", *PER_TOKEN)
def on_last_dims(op: Op, group: Group, x: Any, *args: Any, **kwargs: Any) -> Any:
    require_shared(*args, *kwargs.values())
    require(not kwargs.get("scale_grad_by_freq"), "its gradient counts the words in each call")
    own: dict[Op, Op] = {F.linear: group.weights.linear, F.embedding: group.weights.embedding}
    return own.get(op, op)(x.tensor, *args, **kwargs)


rule(*PER_TOKEN_OF_ALL)(pointwise)


@rule("matmul mm bmm mv dot __matmul__ __rmatmul__")
def matmul(op: Op, group: Group, a: Any, b: Any) -> torch.Tensor:
    a, b = (b, a) if op is torch.Tensor.__rmatmul__ else (a, b)
    if not isinstance(b, Each) and b.dim() <= 2:
        return group.weights.times(a.tensor, b)
    if not isinstance(a, Each) and a.dim() <= 2 and b.dim() == 1:
        return group.weights.linear(b.tensor, a) if a.dim() == 2 else b.tensor @ a
    rank = max(a.dim(), b.dim(), 2)
    left, right = (
        Each(group.every(x).unsqueeze(dim) if x.dim() == 1 else group.every(x)).with_rank(rank)
        for x, dim in ((a, -2), (b, -1))
    )
    found = left @ right
    found = found.squeeze(-2) if a.dim() == 1 else found
    return found.squeeze(-1) if b.dim() == 1 else found


@rule("einsum")
def einsum(op: Op, group: Group, equation: Any, *operands: Any) -> torch.Tensor:
    require(isinstance(equation, str) and "->" in equation and "Z" not in equation, "its equation names no output")
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not group.is_uniform:  # a batch would cut the other operand to a length of 1, where a call broadcasts along it
        letters = "".join(letters_of(equation, [x.dim() for x in operands])[0])
        sizes = np.array([sum(call.shapes[:-1], ()) for call in set(group.calls)])
        for letter in set(letters):
            found = sizes[:, [each == letter for each in letters]]
            found = found[:, (found != 1).any(0)]
            require((found == found[:, :1]).all(), "it broadcasts a length of 1")
    inputs, output = equation.split("->")
    names = ["Z" * isinstance(x, Each) + name for x, name in zip(operands, inputs.split(","), strict=True)]
    return op(f"{','.join(names)}->Z{output}", *(x.tensor if isinstance(x, Each) else x for x in operands))


@rule(F.scaled_dot_product_attention)
def attend(
    op: Op, group: Group, query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """The fused kernels want four dims, so a call's own batch dim of size 1 stands in for ours."""
    require(all(call.inputs[1].shape.numel() for call in set(group.calls)), "it has no keys")  # torch keeps a NaN then
    rank = max(query.dim(), key.dim(), value.dim())
    operands: Any = [
        x if x is None else Each(group.every(x)).with_rank(max(rank, 3)) for x in (query, key, value, attn_mask)
    ]
    if group.keep is not None:
        found = _attend_with_masks(group, *operands, *args, **kwargs)
        return found.squeeze(1) if rank == 2 else found
    is_single = rank == 4 and all(call.metas[0].shape[0] == 1 for call in set(group.calls))
    found = _attend_fused(*(x.squeeze(1) if is_single and x is not None else x for x in operands), *args, **kwargs)
    return found.unsqueeze(1) if is_single else found.squeeze(1) if rank == 2 else found


def _attend_fused(query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A query whose scores are all NaN gets zeros from torch's fused kernel, and NaN from any other.

    A call alone may take another kernel than the batch, so it must then run alone.
    """
    found = F.scaled_dot_product_attention(query, key, *args, **kwargs)
    if query.is_cpu:
        is_ragged = RaggedTensor in (type(query), type(key))
        telling = [found] if is_ragged else [query, key]
        require(not any(stored(x).detach().sum().isnan() for x in telling), "it has a NaN")
    return found


def _attend_with_masks(
    group: Group,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """The fused kernels draw their own masks, so the weights are computed in the open."""
    require(len({call.inputs[0].shape[-1] for call in set(group.calls)}) == 1, "its heads differ in width")
    scores = (query * (group.first.inputs[0].shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores + additive(mask, scores.dtype).to(scores.dtype)
        is_blind = (scores == -torch.inf).all(-1, keepdim=True)  # such a query gets zeros
        weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    keep: Any = group.keep
    return dropped(weights, Each(keep).with_rank(weights.dim() - 1), dropout_p) @ value


@rule(F.multi_head_attention_forward)
def attend_with_heads(op: Op, group: Group, *args: Any, **options: Any) -> Any:
    *inputs, _, heads, in_weight, in_bias, bias_k, _, add_zero, dropout, out_weight, out_bias = args
    weights = [options[f"{name}_proj_weight"] for name in "qkv"]
    require_shared(*args[3:], *weights)
    unusual = bias_k is not None or add_zero or options["static_k"] is not None or options["static_v"] is not None
    require(not unusual, "it has extra or static keys")
    rank = inputs[0].dim()
    require(rank == 2 or all(call.inputs[0].shape[1] == 1 for call in set(group.calls)), "each call is a batch itself")
    weights = weights if options["use_separate_proj_weight"] else in_weight.chunk(3)
    q, k, v = (
        F.linear(group.every(x).squeeze(2) if rank == 3 else group.every(x), weight, bias)
        .unflatten(2, (heads, -1))
        .transpose(1, 2)
        for x, weight, bias in zip(inputs, weights, [None] * 3 if in_bias is None else in_bias.chunk(3), strict=True)
    )
    mask, padding, weighs = options["attn_mask"], options["key_padding_mask"], options["need_weights"]
    require(mask is not None or not options["is_causal"], "is_causal needs a mask")
    causal = options["is_causal"] and padding is None and not weighs  # torch then takes it on trust
    masks = [Each(group.every(x)).with_rank(3) for x in (None if causal else mask, padding) if x is not None]
    biases = [additive(~x if x.dtype == torch.bool else x, q.dtype).to(q.dtype) for x in masks]
    dropout, probabilities = dropout * options["training"], None
    bias = sum(biases[1:], biases[0]) if biases else None
    if weighs:
        probabilities = sum(biases, (q * q.size(3) ** -0.5) @ k.mT).softmax(3)
        if group.keep is None:
            probabilities = F.dropout(probabilities, dropout)
        else:
            probabilities = dropped(probabilities, group.keep, dropout)
        mixed = probabilities @ v
        probabilities = probabilities.mean(1) if options["average_attn_weights"] else probabilities
    elif group.keep is None:
        mixed = _attend_fused(q, k, v, bias, dropout, causal)
    else:
        mixed = _attend_with_masks(group, q, k, v, bias, dropout, causal, q.size(3) ** -0.5)
    out = F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    if rank == 2:
        return out, probabilities
    return out.unsqueeze(2), None if probabilities is None else probabilities.unsqueeze(1)


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(op: Op, group: Group, x: Any, state: Any, *weights: Any) -> Any:
    require_shared(*weights)
    require(group.is_uniform, "each call is a batch of its own size")
    x, *states = (group.every(part).flatten(0, 1) for part in (x, *(state if op is torch.lstm_cell else [state])))
    if x.is_cpu and not is_any_autocast_enabled():  # where torch has no fused kernel either
        of_input, of_state = group.weights.linear(x, *weights[::2]), group.weights.linear(states[0], *weights[1::2])
        found = _cell_gates(op, of_input, of_state, states[-1])
    else:
        found = tensors_in(op(x, states if op is torch.lstm_cell else states[0], *weights))
    return [part.unflatten(0, (group.size, -1)) for part in found]


def _cell_gates(op: Op, of_input: torch.Tensor, of_state: torch.Tensor, state: torch.Tensor) -> list[torch.Tensor]:
    """A cell after its two products. For an LSTM, `state` is the memory."""
    if op is torch.gru_cell:
        width = state.size(1)
        reset, keep = (of_input[:, : 2 * width] + of_state[:, : 2 * width]).sigmoid().chunk(2, 1)
        content = (of_input[:, 2 * width :] + reset * of_state[:, 2 * width :]).tanh()
        return [content + keep * (state - content)]
    gates = of_input + of_state
    if op is not torch.lstm_cell:
        return [gates.tanh() if op is torch.rnn_tanh_cell else gates.relu()]
    write, keep, content, read = gates.chunk(4, 1)
    memory = keep.sigmoid() * state + write.sigmoid() * content.tanh()
    return [read.sigmoid() * memory.tanh(), memory]


@rule("lstm gru rnn_tanh rnn_relu")
def recurrent(op: Op, group: Group, x: Any, state: Any, weights: Any, *options: Any) -> Any:
    require(isinstance(weights, list | tuple) and isinstance(options[-1], bool), "its input is a PackedSequence")
    require_shared(*weights)
    require(all(call.inputs[1].shape[1] == 1 for call in set(group.calls)), "each call is a batch itself")
    states = [
        group.every(part).squeeze(2).transpose(0, 1).contiguous() for part in (state if op is torch.lstm else [state])
    ]
    dim = 1 if options[-1] else 2  # of the call's own batch
    out, *finals = op(
        group.every(x).squeeze(dim), states if op is torch.lstm else states[0], weights, *options[:-1], True
    )
    return out.unsqueeze(dim), *(final.transpose(0, 1).unsqueeze(2) for final in finals)


def _window(spatial: int) -> Any:
    def window(op: Op, group: Group, x: Any, *args: Any, **kwargs: Any) -> Any:
        require_shared(*args, *kwargs.values())
        if x.dim() == spatial + 1:
            return op(x.tensor, *args, **kwargs)
        require(len(group.first.metas) == 1, "it returns indices")
        if not isinstance(x.tensor, RaggedTensor):
            return op(x.tensor.flatten(0, 1), *args, **kwargs).unflatten(0, (group.size, -1))
        require(all(call.inputs[0].shape[0] == 1 for call in set(group.calls)), "each call is a batch itself")
        return op(x.tensor.squeeze(1), *args, **kwargs).unsqueeze(1)

    return window


for _dims in (1, 2, 3):
    _names = ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
    rule(*(getattr(F, f"{name}{_dims}d") for name in _names))(_window(_dims))


@rule(F.cross_entropy, F.nll_loss)
def classify(op: Op, group: Group, x: Any, target: Any, weight: Any = None, **options: Any) -> torch.Tensor:
    """A mean is over each call's own labels."""
    require_shared(weight)
    require(x.dim() <= 2 and options["size_average"] is None and options["reduce"] is None, "it has over two dims")
    reduction, rank, soft = options["reduction"], x.dim(), target.dim() == x.dim()
    x, target = group.every(x), group.every(target)
    if isinstance(x, RaggedTensor):
        require(rank == 2 and x._form.layout.axes == 1 and x._form.dims[1] == 0, "its classes differ in number")
        flat = op(x.values(), target.values(), weight, **options | {"reduction": "none"})
        losses = from_values(flat, x._form.layout.sizes, [0])
    else:
        flat = op(x.flatten(0, rank - 1), target.flatten(0, rank - 1), weight, **options | {"reduction": "none"})
        losses = flat.view(x.shape[:rank])
    if reduction == "none":
        return losses
    counts = torch.ones_like(losses) if soft else (target != options["ignore_index"]).to(losses.dtype)
    if weight is not None and not soft:
        counts = counts * F.embedding(target * (counts != 0), weight[:, None]).squeeze(-1)
    losses, counts = (part.sum(1) if rank == 2 else part for part in (losses, counts))
    return losses if reduction == "sum" else losses / counts


@rule(
    F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy, F.kl_div, F.soft_margin_loss,
    F.binary_cross_entropy_with_logits,
)  # fmt: skip
def compare(op: Op, group: Group, x: Any, target: Any, **options: Any) -> torch.Tensor:
    plain = all(options.get(name) is None for name in ("size_average", "reduce", "weight", "pos_weight"))
    require(
        plain and all(call.shapes[0] == call.shapes[1] for call in set(group.calls)), "it is weighted or broadcasts"
    )
    reduction, losses = options["reduction"], op(group.every(x), group.every(target), **options | {"reduction": "none"})
    if reduction == "none" or not x.dim():
        return losses
    counts = [math.prod(call.shapes[0][: {"sum": 0, "batchmean": 1}.get(reduction)]) for call in group.calls]
    return losses.sum(list(range(1, losses.dim()))) / on_device(np.array(counts), losses.device).to(losses.dtype)
