"""One stock Transformer, and each contender's way of feeding it. All start from a list of items."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import gapless as gl
from gapless.measure import interleave

from .harness import OURS, Contender, Results, Target
from .lengths import occupancy

PEERS = ("torch.nested", "danling")
FLOOR = "token-wise work alone"
Items = list[torch.Tensor]


class Shape(NamedTuple):
    width: int = 512
    heads: int = 8
    hidden: int = 2048
    layers: int = 2
    dtype: torch.dtype = torch.float32


SMALL = Shape()


class Workload:
    """An "encoder", a "decoder" (whose source is its memory) or "both", for inference or a training step."""

    def __init__(
        self,
        kind: str,
        source: list[int],
        target: list[int],
        device: str,
        dropout: float | None = None,
        shape: Shape = SMALL,
    ) -> None:
        self.kind, self.training, self.dropout, self.device = (kind, dropout is not None, dropout or 0.0, device)
        self.lengths = [source] if kind == "encoder" else [source, target]
        self.shape, (width, heads, hidden, layers, dtype) = shape, shape
        self.items = [[torch.randn(n, width, dtype=dtype, device=device) for n in side] for side in self.lengths]
        self.seed = torch.randn(sum(self.lengths[-1]), width, dtype=dtype, device=device)
        depths = (layers if kind in (side, "both") else 1 for side in ("encoder", "decoder"))
        both = nn.Transformer(width, heads, *depths, hidden, self.dropout, batch_first=True, device=device, dtype=dtype)
        both.encoder, both.decoder = (
            (None if kind == "decoder" else both.encoder),
            (None if kind == "encoder" else both.decoder),
        )
        self.model = both.train(self.training)

    @property
    def note(self) -> str:
        tokens = " and ".join(f"{sum(side):,}" for side in self.lengths)
        note = f"{len(self.lengths[0])} items, {tokens} tokens, occupancy {occupancy(*self.lengths):.1%}."
        return note + " Dropout makes the outputs random, so they are compared only in the case without it." * bool(
            self.dropout
        )

    def contenders(self, *names: str) -> dict[str, Callable[[], Contender]]:
        ways = {
            "padded": functools.partial(_padded, fast=False),
            "fast path": functools.partial(_padded, fast=True),
            "torch.nested": _nested,
            "danling": _danling,
            OURS: _ragged,
            FLOOR: _token_wise,
        }
        return {name: functools.partial(self._contender, ways[name], name != FLOOR) for name in names}

    def _contender(self, forward: Callable[..., torch.Tensor], comparable: bool) -> Contender:
        """`forward` returns the real positions' outputs as `(total, width)`, as a loss would take them."""
        model = copy.deepcopy(self.model)
        if not self.training:
            return Contender(
                torch.no_grad()(lambda: forward(model, *self.items)), (lambda y: [y]) if comparable else None
            )
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-6, fused=True)
        for parameter in model.parameters():  # gradients and optimiser state exist before memory is counted
            parameter.grad = torch.zeros_like(parameter)
        optimiser.step()

        def step() -> torch.Tensor:
            optimiser.zero_grad(set_to_none=False)
            output = forward(model, *self.items)
            output.backward(self.seed)
            optimiser.step()
            return output.detach()

        def outputs(output: torch.Tensor) -> Items:
            return [output, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])]

        return Contender(step, outputs if comparable and not self.dropout else None)

    def over_floor(self, goal: float) -> Target:
        """The floor is the token-wise work plus attention's FLOPs at the rate of a large matrix product."""
        source, target = (torch.tensor(side) for side in (self.lengths[0], self.lengths[-1]))
        scores = (source @ source) * (self.kind != "decoder") + (target @ (target + 1) // 2 + target @ source) * (
            self.kind != "encoder"
        )
        flops = int(scores) * self.shape.layers * 4 * self.shape.width * (3 if self.training else 1)

        def figure(results: Results) -> float:
            return results[OURS].seconds / (results[FLOOR].seconds + flops / gemm_rate(self.device))

        return Target("time over the floor", figure, goal, at_most=True)


@functools.cache
def gemm_rate(device: str, size: int = 2048) -> float:
    """The machine's best fp32 FLOP/s in torch."""
    a, b, out = (torch.randn(size, size, device=device) for _ in range(3))
    return 2 * size**3 / min(interleave({"mm": lambda: torch.mm(a, b, out=out)}, 8, device=device)["mm"])


def _call(model: Any, source: Any, target: Any = None, source_padding: Any = None, causal: Any = None) -> Any:
    if model.encoder is not None:
        source = model.encoder(source, src_key_padding_mask=source_padding)
    if model.decoder is None:
        return source
    # A causal mask hides right padding too, so the target needs no padding mask, which would slow it.
    return model.decoder(target, source, causal, memory_key_padding_mask=source_padding, tgt_is_causal=True)


def _causal(sides: tuple[Items, ...]) -> torch.Tensor | None:
    return (
        nn.Transformer.generate_square_subsequent_mask(max(map(len, sides[1])), sides[1][0].device)
        if sides[1:]
        else None
    )


def _padded(model: Any, *sides: Items, fast: bool) -> torch.Tensor:
    batches = [nn.utils.rnn.pad_sequence(side, batch_first=True) for side in sides]
    real = [
        torch.arange(x.size(1)) < torch.tensor(list(map(len, side)))[:, None]
        for x, side in zip(batches, sides, strict=True)
    ]
    padding = None if real[0].all() else ~real[0].to(batches[0].device)
    torch.backends.mha.set_fastpath_enabled(fast)
    try:
        output = _call(model, *batches, source_padding=padding, causal=_causal(sides))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    return output.flatten(0, 1) if real[-1].all() else output[real[-1].to(output.device)]


def _ragged(model: Any, *sides: Items) -> torch.Tensor:
    return _call(model, *map(gl.pack, sides)).values()


def _danling(model: Any, *sides: Items) -> torch.Tensor:
    from danling.tensors import NestedTensor

    return _call(model, *map(NestedTensor, sides)).concat


def _nested(model: Any, *sides: Items) -> torch.Tensor:
    """`nn.MultiheadAttention` refuses jagged tensors, so this peer gets the layers rewritten for it."""

    def attend(q: Any, k: Any, v: Any, dropout: float, causal: bool) -> torch.Tensor:
        q, k, v = (x.unflatten(-1, (model.nhead, -1)).transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal).transpose(1, 2).flatten(-2)

    return _by_hand(
        model, attend, *(torch.nested.as_nested_tensor(side, layout=torch.jagged) for side in sides)
    ).values()


class _FreeAttention(torch.autograd.Function):
    """Costs nothing, yet hands the three projections gradients of the right shapes."""

    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
        ctx.save_for_backward(k, v)
        return q.view_as(q)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return grad, *ctx.saved_tensors, None, None


def _token_wise(model: Any, *sides: Items) -> torch.Tensor:
    """Also without dropout, which torch does so slowly that it would flatter the floor."""
    return _by_hand(model.eval(), _FreeAttention.apply, *map(torch.cat, sides))


def _by_hand(model: Any, attend: Callable[..., Any], source: Any, target: Any = None) -> Any:
    """The post-norm model's own weights and steps, around another attention."""

    def attention(module: Any, x: Any, memory: Any, causal: bool = False) -> Any:
        projected = map(F.linear, (x, memory, memory), module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3))
        return module.out_proj(attend(*projected, module.dropout * module.training, causal))

    def feed_forward(layer: Any, x: Any) -> Any:
        return layer.linear2(layer.dropout(layer.activation(layer.linear1(x))))

    if model.encoder is not None:
        for layer in model.encoder.layers:
            source = layer.norm1(source + layer.dropout1(attention(layer.self_attn, source, source)))
            source = layer.norm2(source + layer.dropout2(feed_forward(layer, source)))
        source = model.encoder.norm(source)
    if model.decoder is None:
        return source
    for layer in model.decoder.layers:
        target = layer.norm1(target + layer.dropout1(attention(layer.self_attn, target, target, causal=True)))
        target = layer.norm2(target + layer.dropout2(attention(layer.multihead_attn, target, source)))
        target = layer.norm3(target + layer.dropout3(feed_forward(layer, target)))
    return model.decoder.norm(target)
