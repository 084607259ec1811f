"""A training step of a stock encoder: forward, backward and Adam."""

from functools import partial

from ..harness import OURS, Case, Context, speedup
from ..lengths import sentence_pairs
from ..transformer import PEERS, Workload


def sentences(context: Context, dropout: float, kind: str = "encoder") -> Case:
    work = Workload(kind, *sentence_pairs(context.data), context.device, dropout)
    targets = [speedup("padded", 5), speedup(PEERS, 1.3, "speed over the better peer")]
    return Case(work.note, work.contenders("padded", *PEERS, OURS), targets, rounds=3 if kind == "encoder" else 2)


def no_padding(context: Context) -> Case:
    work = Workload("encoder", [128] * 32, [], context.device, dropout=0.0)
    return Case(work.note, work.contenders("padded", OURS), [speedup("padded", 0.97, "speed over dense")], rounds=9)


CASES = {
    "encoder training, no dropout": partial(sentences, dropout=0.0),
    "encoder training, dropout 0.1": partial(sentences, dropout=0.1),
    "training with no padding": no_padding,
}
