"""Fine-tuning BERT-base on real sentences: forward, backward and AdamW."""

from functools import partial

from .ragged_pretrained import bert

CASES = {
    "BERT-base fine-tuning, shuffled": partial(bert, training=True, by_length=False),
    "BERT-base fine-tuning, sorted": partial(bert, training=True, by_length=True),
}
