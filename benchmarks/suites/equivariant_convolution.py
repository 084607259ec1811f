"""The fused convolution against a gather, a product and a sum. Edges are in random order, 40 to a node."""

from functools import partial

import torch

from .. import product_cases, products
from ..harness import Case, Context

NODES, EDGES = 100, 4000


def convolution(context: Context, name: str, order: int) -> Case:
    tp = products.problem(context.data, "channelwise", name)
    return product_cases.case(tp, order, 25, torch.randint(NODES, (2, EDGES)), NODES)


CASES = {
    f"{name}, {label}": partial(convolution, name=name, order=order)
    for name in products.CHANNELWISE
    for order, label in enumerate(product_cases.ORDERS)
}
