"""Forward and backward of a Transformer that is written for one sentence pair."""

from functools import partial

from ..translation import training

CASES = {
    f"{size.upper()}, {tokens} tokens": partial(training, size=size, tokens=tokens)
    for size, counts in (("base", (500, 1000, 2000, 4000, 6000)), ("large", (500, 1000)))
    for tokens in counts
}
