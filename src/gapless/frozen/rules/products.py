"""Products with a constant weight."""

from typing import Any

from ...kernels.linear import DTYPES
from ..graph import Node
from ..lowering import Lowering, rule
from ..steps import Product
from ..views import Buffer, View, run_of
from ..weights import FrozenWeight, has_kernel


@rule("linear")
def linear(
    low: Lowering, node: Node, x: Node, weight: Node, bias: Node | None, is_transposed: bool = False
) -> View | None:
    last = len(x.shape) - 1
    if len(weight.shape) != 2 or 0 in weight.shape or not has_constant_weights(low, node, x, weight, bias):
        return None
    if bias is not None and bias.shape != node.shape[-1:]:
        return None
    view = low.arranged(x, range(last), [last], in_order=False)
    if view is None:
        return None
    view = low.in_a_row(view, [last])
    out, matrix = Buffer(view.buffer.space, node.shape[-1], node.dtype), low.matrix(weight, 1, is_transposed)
    shift = None if bias is None else low.constant(bias).contiguous()
    low.steps.append(Product(out, view.buffer, view.offset, None, [matrix], bias=shift))
    return View(out, (*view.dims[:last], run_of(out.width)))


@rule("matmul mm")
def matmul(low: Lowering, node: Node, x: Node, weight: Node) -> View | None:
    return linear(low, node, x, weight, None, is_transposed=True)


@rule("addmm")
def addmm(low: Lowering, node: Node, bias: Node, x: Node, weight: Node, beta: Any = 1, alpha: Any = 1) -> View | None:
    return linear(low, node, x, weight, bias, is_transposed=True) if beta == alpha == 1 else None


def has_constant_weights(low: Lowering, node: Node, x: Node, weight: Node, bias: Node | None) -> bool:
    """And one dtype, for which we have the faster kernel."""
    constants = [weight] if bias is None else [weight, bias]
    is_alike = all(each.dtype == node.dtype for each in (x, *constants))
    is_fastest = (
        has_kernel(node.dtype) or isinstance(weight.constant, FrozenWeight) or (low.is_for_gpu and node.dtype in DTYPES)
    )
    return is_alike and is_fastest and all(low.sources[each].is_constant for each in constants)
