"""The memory of a training step on whole reviews."""

from functools import partial

from ..harness import OURS, Case, Context, Results, Target
from ..lengths import occupancy, reviews
from ..transformer import Workload


def whole_reviews(context: Context, dropout: float) -> Case:
    lengths = reviews(context.data)
    work = Workload("encoder", lengths, [], context.device, dropout)

    def share(results: Results) -> float:
        return results[OURS].peak_bytes / results["padded"].peak_bytes

    saved = Target("share of padded's memory saved", lambda results: 1 - share(results), 0.83)
    linear = Target(
        "memory over occupancy x padded", lambda results: share(results) / occupancy(lengths), 1.1, at_most=True
    )
    return Case(work.note, work.contenders("padded", "danling", OURS), [saved if dropout else linear], rounds=2)


CASES = {
    "whole reviews, no dropout": partial(whole_reviews, dropout=0.0),
    "whole reviews, dropout 0.1": partial(whole_reviews, dropout=0.1),
}
