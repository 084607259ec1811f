"""A typical call of each CPU kernel, with the FLOPs that it needs and the bytes that it must move. None needs data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import gapless as gl
from gapless import equivariant as eq
from gapless.kernels import dropout, int8, linear, matmul, paged, segment, window
from gapless.kernels.attention import attention
from gapless.kernels.memory import new_result
from gapless.kernels.paged import cpu as paged_cpu
from gapless.kernels.quantised import Quantised
from gapless.kernels.spmm import Pattern, operators

from . import products, pruned, roofline


class Workload(NamedTuple):
    run: Callable[[], Any]
    flops: float
    moved: float


def _lengths(count: int, mean: int) -> torch.Tensor:
    """Skewed, as those of real text are."""
    return torch.empty(count).log_normal_(-0.18, 0.6).mul(mean).long() + 1


def _offsets(lengths: torch.Tensor) -> torch.Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _backward(forward: Callable[[], torch.Tensor], leaves: list[torch.Tensor]) -> Callable[[], Any]:
    for leaf in leaves:
        leaf.requires_grad_()
    out = forward()
    return partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)


def attend(count: int, mean: int, backward: bool, dtype: torch.dtype = torch.float32) -> Workload:
    lengths = _lengths(count, mean)
    inputs, offsets = [torch.randn(int(lengths.sum()), 8, 64).to(dtype) for _ in range(3)], _offsets(lengths)
    run, product = partial(attention, *inputs, offsets, offsets), 2 * 8 * 64 * int(lengths @ lengths)
    if backward:
        return Workload(_backward(run, inputs), 5 * product, 8 * inputs[0].nbytes)
    return Workload(run, 2 * product, 4 * inputs[0].nbytes)


def _mask(shape: tuple[int, int], block: tuple[int, int]) -> torch.Tensor:
    blocks = torch.rand(shape[0] // block[0], shape[1] // block[1]) < 0.1
    return blocks.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)


def sparse(
    tokens: int, block: tuple[int, int] = (1, 1), layers: int = 1, dtype: torch.dtype = torch.float32
) -> Workload:
    masks = [_mask((3072, 768), block) for _ in range(layers)]
    linears = [gl.sparse.SparseLinear.from_dense(pruned.linear_of((m * torch.randn(m.shape)).to(dtype))) for m in masks]
    x, count = torch.randn(tokens, 768).to(dtype), sum(int(mask.sum()) for mask in masks)
    moved = count * (dtype.itemsize + 2) + 5 * layers * x.nbytes
    return Workload(lambda: [layer(x) for layer in linears], 2 * count * tokens, moved)


def sampled(tokens: int) -> Workload:
    pattern, grad, x = Pattern.of(_mask((3072, 768), (1, 1))), torch.randn(tokens, 3072), torch.randn(tokens, 768)
    run = partial(operators.sampled, grad, x, pattern.code, [], pattern.count)
    return Workload(run, 2 * pattern.count * tokens, grad.nbytes + x.nbytes + 6 * pattern.count)


def sparse_convolution() -> Workload:
    layer, x = (
        gl.sparse.prune(torch.nn.Sequential(torch.nn.Conv2d(128, 128, 3, padding=1)), 0.9),
        torch.randn(8, 128, 28, 28),
    )
    return Workload(torch.no_grad()(partial(layer, x)), 2 * 0.1 * 9 * 128 * x.numel(), 2 * x.nbytes)


def segments(op: Callable[..., torch.Tensor], passes: int) -> Workload:
    offsets = _offsets(_lengths(256, 200))
    x = torch.randn(int(offsets[-1]), 512)
    return Workload(partial(op, x, offsets), x.numel(), passes * x.nbytes)


def scores() -> Workload:
    lengths = _lengths(32, 200)
    offsets, pairs, x = _offsets(lengths), int(lengths @ lengths), torch.randn(int(lengths.sum()), 8, 64)
    run = partial(matmul.matmul, x, x, offsets, None, offsets, False, False, pairs)
    return Workload(run, 2 * 8 * 64 * pairs, 2 * x.nbytes + 32 * pairs)


def windows(step: str) -> Workload:
    sizes = torch.randint(16, 64, (16, 2))
    cells = int(sizes.prod(1).sum())
    geometry, x = window.Geometry(sizes, sizes, [3, 3], [1, 1], [1, 1], [1, 1], cells, cells), torch.randn(cells, 128)
    if step == "depthwise":
        return Workload(partial(window.convolve, x, torch.randn(128, 1, 9, 1), geometry), 18 * x.numel(), 2 * x.nbytes)
    if step == "convolve":
        weight = torch.randn(1, 128, 9, 128)
        return Workload(partial(window.convolve, x, weight, geometry), 2 * cells * weight.numel(), 2 * x.nbytes)
    run = partial(window.fold, window.unfold(x, geometry)) if step == "fold" else partial(window.unfold, x)
    return Workload(partial(run, geometry), 0, 10 * x.nbytes)


def dense(tokens: int, layers: int = 1) -> Workload:
    weights, x = [linear.Weights.packed(torch.randn(1, 3072, 1, 768)) for _ in range(layers)], torch.randn(tokens, 768)
    cells = layers * 3072 * 768
    return Workload(lambda: [linear.multiply(x, each, None) for each in weights], 2 * cells * tokens, 4 * cells)


def rounded(tokens: int, density: float) -> Workload:
    """Its operations are set against the FMA peak of fp32, which they may pass."""
    weight, x = torch.randn(3072, 768) * (torch.rand(3072, 768) < density), torch.randn(tokens, 768)
    weights = int8.Int8Weights.packed(Quantised.of(weight), x.dtype)
    return Workload(
        partial(int8.multiply, x, weights, None), 2 * int(weight.count_nonzero()) * tokens, weights.data.nbytes
    )


def norm() -> Workload:
    fast, x = gl.freeze(torch.nn.LayerNorm(768)), torch.randn(16384, 768)
    return Workload(partial(fast, x), 8 * x.numel(), 2 * x.nbytes)


def cached(queries: int, keys: int = 512, sequences: int = 8, layers: int = 12) -> Workload:
    """Appends each sequence's last tokens and attends from them, with 4 x 3 heads of 64."""
    variant, pages = paged.Variant(torch.float32, 4, 3, 64, 64, True, False), sequences * keys // paged.PAGE
    block = new_result((pages, layers * variant.cells), torch.float32).normal_()
    memory, slots = paged.Memory([block], torch.arange(pages) * block.size(1)), torch.arange(sequences * keys)
    pieces = paged.piece_table(np.full(sequences, queries), np.full(sequences, keys), True)
    reads, new = paged.Reads(torch.from_numpy(pieces), slots), slots.view(sequences, keys)[:, -queries:].flatten()
    query, key = torch.randn(len(new), 12, 64), torch.randn(len(new), 4, 64)

    def run() -> None:
        for n in range(layers):
            layer = paged.Layer(variant, n * variant.cells, 0.125)
            paged_cpu.append(key, key, layer, memory, new)
            paged_cpu.attend(query, layer, memory, reads)

    return Workload(run, 4 * layers * query.numel() * (keys - queries // 2), block.nbytes)


def product(kind: str, backward: bool = False) -> Workload:
    """128 channels up to degree 2 with the harmonics up to 3, as in large potentials; fully connected, 16 channels."""
    if kind == "connected":
        tp = eq.FullyConnectedTensorProduct(*["16x0e + 16x1o + 16x2e"] * 3, internal_weights=False, shared_weights=True)
    else:
        options = {"shared_weights": False, "internal_weights": False}
        tp = eq.ChannelwiseTensorProduct("128x0e + 128x1o + 128x2e", *["0e + 1o + 2e + 3o"] * 2, **options)
    count, nodes = 10_000, 250 if kind == "convolution" else None
    inputs = products.operands(tp, count, nodes)
    run = partial(products.in_gapless(tp, nodes and torch.randint(nodes, (2, count))), *inputs)
    forward, both = (roofline.work(tp, count, order, nodes) for order in (0, 1))
    return (
        Workload(_backward(run, inputs), both[0] - forward[0], both[1] - forward[1])
        if backward
        else Workload(run, *forward)
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "attention, sentences": partial(attend, 256, 20, False),
    "attention, sentences, backward": partial(attend, 256, 20, True),
    "attention, documents": partial(attend, 4, 1500, False),
    "attention, documents, backward": partial(attend, 4, 1500, True),
    "segment sum": partial(segments, partial(segment.reduce, how="sum"), 1),
    "segment softmax": partial(segments, segment.softmax, 2),
    "segment cumsum": partial(segments, segment.cumsum, 2),
    "dropout": partial(segments, lambda x, _: dropout.dropout(x, 0.1), 2),
    "ragged matmul": scores,
    **{f"window {step}": partial(windows, step) for step in ("convolve", "depthwise", "unfold", "fold")},
    "dense, 1 token": partial(dense, 1, layers=12),
    "dense, 16 tokens": partial(dense, 16, layers=12),
    "dense, 384 tokens": partial(dense, 384),
    "int8, 384 tokens": partial(rounded, 384, 1),
    "sparse int8, 384 tokens": partial(rounded, 384, 0.1),
    "layer norm, frozen": norm,
    "paged attention, a step": partial(cached, 1),
    "paged attention, prompts": partial(cached, 512, layers=1),
    "sparse, 1 token": partial(sparse, 1, layers=36),
    "sparse, 16 tokens": partial(sparse, 16, layers=36),
    "sparse, 384 tokens": partial(sparse, 384),
    "sparse, 384 tokens, 4x1 blocks": partial(sparse, 384, (4, 1)),
    "sparse, 384 tokens, 32x32 blocks": partial(sparse, 384, (32, 32)),
    "sparse weights' gradient": partial(sampled, 384),
    "sparse convolution": sparse_convolution,
    **{
        f"{name}{', backward' * backward}": partial(product, kind, backward)
        for name, kind in (
            ("channel-wise product", ""),
            ("fused convolution", "convolution"),
            ("fully connected product", "connected"),
        )
        for backward in (False, True)
    },
}
IN_BF16: dict[str, Callable[[], Workload]] = {
    name: partial(WORKLOADS[name], dtype=torch.bfloat16)
    for name in WORKLOADS
    if "documents" in name or "blocks" in name
}
