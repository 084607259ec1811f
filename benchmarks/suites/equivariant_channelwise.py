"""Channel-wise tensor products, with weights for each sample. Most of the time goes to compiling e3nn."""

import dataclasses
from functools import partial

from .. import machine, product_cases, products, roofline
from ..harness import OURS, Case, Context, Target


def channelwise(context: Context, name: str, order: int) -> Case:
    tp = products.problem(context.data, "channelwise", name)
    best = machine.seconds_at_best(*roofline.work(tp, products.batch_for(tp), order))
    case = product_cases.case(tp, order, 10)
    case.targets.append(Target("or: share of the roofline", lambda results: best / results[OURS].seconds, 0.7))
    return dataclasses.replace(case, rounds=2)


CASES = {
    f"{name}, {product_cases.ORDERS[order]}": partial(channelwise, name=name, order=order)
    for name in products.CHANNELWISE + products.DEGREES
    for order in (0, 1)
}
