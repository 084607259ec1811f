"""Stock encoders on a GPU."""

from functools import partial

import torch

from .. import lengths
from ..harness import OURS, Case, Context, Results, Target, speedup
from ..transformer import PEERS, Shape, Workload

BERT_LARGE = Shape(1024, 16, 4096, 24, torch.bfloat16)


def whole_reviews(context: Context, dropout: float | None) -> Case:
    sizes, source = lengths.real_or_drawn(lengths.reviews, context.data)
    work = Workload("encoder", sizes, [], context.device, dropout, BERT_LARGE)

    def memory(results: Results) -> float:
        return results[OURS].peak_bytes / results["padded"].peak_bytes / lengths.occupancy(sizes)

    targets = [speedup("padded", 2.5), Target("memory over occupancy x padded", memory, 1.1, at_most=True)]
    contenders = work.contenders("padded", *["fast path"] * (dropout is None), *PEERS, OURS)
    return Case(f"{source} {work.note}", contenders, targets, budget=2, tolerance=0.1)


def sentences(context: Context, dropout: float) -> Case:
    (sizes, _), source = lengths.real_or_drawn(lengths.sentence_pairs, context.data)
    work = Workload("encoder", sizes, [], context.device, dropout)
    return Case(f"{source} {work.note}", work.contenders("padded", *PEERS, OURS), [speedup("padded", 4)], budget=2)


CASES = {
    "BERT-large's shape, inference": partial(whole_reviews, dropout=None),
    "BERT-large's shape, training": partial(whole_reviews, dropout=0.0),
    **{f"encoder training, dropout {p}": partial(sentences, dropout=p) for p in (0.0, 0.1)},
}
