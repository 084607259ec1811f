"""Fully connected and full tensor products."""

from functools import partial

from .. import product_cases, products
from ..harness import OURS, Case, Context, Target
from ..product_cases import BARE


def connected(context: Context, name: str, order: int) -> Case:
    return product_cases.case(products.problem(context.data, "connected", name), order, 3)


def full(context: Context, name: str) -> Case:
    tp = products.problem(context.data, "full", name)
    contenders = {BARE: partial(product_cases.bare_outer_product, tp, products.batch_for(tp))}
    contenders[OURS] = product_cases.case(tp, 0, 1).contenders[OURS]
    target = Target(f"time over the {BARE}", lambda results: results[OURS].seconds / results[BARE].seconds, 1.3, True)
    return Case(f"{products.batch_for(tp)} samples.", contenders, [target], rounds=7, budget=0, settle=True)


CASES = {
    **{
        f"fully connected {n}, forward": partial(connected, name=n, order=0)
        for n in products.CONNECTED + products.DEGREES
    },
    # At higher degrees the peers save more for backward than a small machine holds.
    **{
        f"fully connected {n}, with backward": partial(connected, name=n, order=1)
        for n in products.CONNECTED + products.DEGREES[:2]
    },
    **{f"full {name}": partial(full, name=name) for name in products.DEGREES},
}
