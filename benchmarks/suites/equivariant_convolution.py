"""The fused convolution against a gather, a product and a sum. Edges are in random order, 40 to a node."""

from functools import partial

import torch

from .. import product_cases, products
from ..harness import Case, Context

DEGREE = 40


def convolution(context: Context, name: str, order: int) -> Case:
    tp = products.problem(context.data, "channelwise", name)
    edges = 10_000
    while edges * tp.irreps_out.dim * 4 > 2e8:  # the peers hold a dozen such tensors in double backward
        edges //= 2
    return product_cases.case(tp, order, 25, torch.randint(edges // DEGREE, (2, edges)), edges // DEGREE)


CASES = {
    f"{name}, {label}": partial(convolution, name=name, order=order)
    for name in products.CHANNELWISE
    for order, label in enumerate(product_cases.ORDERS)
}
