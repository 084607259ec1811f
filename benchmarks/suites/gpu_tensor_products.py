"""Channel-wise products and fused convolutions on a GPU. Most of the time goes to compiling e3nn."""

import functools
from functools import partial

import torch

from gapless import equivariant as eq
from gapless.measure import interleave

from .. import product_cases, products, roofline
from ..harness import OURS, Case, Context, Target, speedup

PROBLEMS = {
    "mace-large": ("128x0e+128x1o+128x2e", "0e+1o+2e+3o", "0e+1o+2e+3o"),
    "nequip-lips": ("32x0o+32x0e+32x1o+32x1e+32x2o+32x2e", "0e+1o+2e", "0o+0e+1o+1e+2o+2e"),
}
SAMPLES, DEGREE = 100_000, 40
COMPILED, FUSED = "e3nn, compiled", ["OpenEquivariance", "cuEquivariance"]


@functools.cache
def _bandwidth(device: str) -> float:
    source, target = torch.zeros(2, 1 << 28, device=device)
    return 2 * source.nbytes / min(interleave({"copy": partial(target.copy_, source)}, 9, device=device)["copy"])


def product(context: Context, name: str, order: int, fused: bool) -> Case:
    tp = eq.ChannelwiseTensorProduct(*PROBLEMS[name], shared_weights=False)
    nodes = SAMPLES // DEGREE if fused else None
    edges = torch.randint(nodes, (2, SAMPLES)) if nodes else None
    case = product_cases.case(tp, order, 6, edges, nodes, SAMPLES, products.GPU_PEERS)
    best = roofline.work(tp, SAMPLES, order, nodes)[1] / _bandwidth(context.device)
    case.targets[0] = speedup(COMPILED, 6)
    case.targets.append(Target("or: share of the memory roofline", lambda results: best / results[OURS].seconds, 0.7))
    case.targets += [speedup(peer, 1) for peer in FUSED]
    return case


CASES = {
    f"{name}, {kind}, {product_cases.ORDERS[order]}": partial(product, name=name, order=order, fused=kind != "product")
    for name in PROBLEMS
    for kind in ("convolution", "product")
    for order in (0, 1)
}
