"""A training step of a stock encoder-decoder, with dropout."""

from functools import partial

from .ragged_training import sentences

CASES = {"encoder-decoder training, dropout 0.1": partial(sentences, dropout=0.1, kind="both")}
