"""Training steps against the floor. The gap is small, so it gets more rounds than the slow peers would allow."""

from functools import partial

from ..harness import OURS, Case, Context
from ..lengths import sentence_pairs
from ..transformer import FLOOR, Workload


def against_the_floor(context: Context, kind: str) -> Case:
    work = Workload(kind, *sentence_pairs(context.data), context.device, dropout=0.0)
    return Case(work.note, work.contenders(FLOOR, OURS), [work.over_floor(1.1)], rounds=10)


CASES = {
    "encoder training against the floor": partial(against_the_floor, kind="encoder"),
    "encoder-decoder training against the floor": partial(against_the_floor, kind="both"),
}
