"""A training step of a stock encoder-decoder, without dropout."""

from functools import partial

from .ragged_training import sentences

CASES = {"encoder-decoder training, no dropout": partial(sentences, dropout=0.0, kind="both")}
