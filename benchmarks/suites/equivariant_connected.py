"""Fully connected and full tensor products."""

from functools import partial

from .. import product_cases, products
from ..harness import OURS, Case, Context, Target
from ..product_cases import BARE

_BACKWARD_BATCH = {"L=3": 2500, "L=4": 1250}  # with more, the peers save more than a small machine holds


def connected(context: Context, name: str, order: int) -> Case:
    batch = _BACKWARD_BATCH.get(name) if order else None
    return product_cases.case(products.problem(context.data, "connected", name), order, 3, batch=batch)


def full(context: Context, name: str) -> Case:
    tp = products.problem(context.data, "full", name)
    contenders = {BARE: partial(product_cases.bare_outer_product, tp, products.batch_for(tp))}
    contenders[OURS] = product_cases.case(tp, 0, 1).contenders[OURS]
    target = Target(f"time over the {BARE}", lambda results: results[OURS].seconds / results[BARE].seconds, 1.3, True)
    return Case(f"{products.batch_for(tp)} samples.", contenders, [target], rounds=7, budget=0, settle=True)


CASES = {
    **{
        f"fully connected {name}, {product_cases.ORDERS[order]}": partial(connected, name=name, order=order)
        for order in (0, 1)
        for name in products.CONNECTED + products.DEGREES
    },
    **{f"full {name}": partial(full, name=name) for name in products.DEGREES},
}
