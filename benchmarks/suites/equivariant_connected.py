"""Fully connected and full tensor products."""

from functools import partial

from .. import product_cases, products
from ..harness import OURS, Case, Context, Target
from ..product_cases import BARE


def connected(context: Context, name: str, order: int) -> Case:
    return product_cases.case(products.problem(context.data, "connected", name), order, 3)


def full(context: Context, name: str) -> Case:
    tp = products.problem(context.data, "full", name)
    case = product_cases.case(tp, 0, 1)
    case.contenders[BARE] = partial(product_cases.bare_outer_product, tp, products.batch_for(tp))
    case.targets.append(Target(f"time over the {BARE}", lambda r: r[OURS].seconds / r[BARE].seconds, 1.3, True))
    return case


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
