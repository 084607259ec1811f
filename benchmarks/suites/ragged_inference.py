"""Stock Transformers in inference."""

from ..harness import OURS, Case, Context, speedup
from ..lengths import sentence_pairs
from ..transformer import FLOOR, PEERS, Workload


def encoder(context: Context) -> Case:
    work = Workload("encoder", *sentence_pairs(context.data), context.device)
    targets = [
        speedup("padded", 5),
        speedup(["fast path", *PEERS], 1.3, "speed over the best of the fast path and the peers"),
    ]
    return Case(work.note, work.contenders("padded", "fast path", *PEERS, FLOOR, OURS), targets, rounds=7)


def decoder(context: Context) -> Case:
    work = Workload("decoder", *sentence_pairs(context.data), context.device)
    return Case(work.note, work.contenders("padded", *PEERS, FLOOR, OURS), [speedup("padded", 5.2)], rounds=5)


def no_padding(context: Context) -> Case:
    work = Workload("encoder", [128] * 32, [], context.device)
    target = speedup(["padded", "fast path"], 0.97, "speed over the faster dense run")
    return Case(work.note, work.contenders("padded", "fast path", OURS), [target], rounds=15)


CASES = {"encoder inference": encoder, "decoder inference": decoder, "inference with no padding": no_padding}
