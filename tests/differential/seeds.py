"""Which random cases a differential test runs."""

import os


def seeds(default: int) -> range:
    """`GAPLESS_CASES` seeds, or `default` of them, starting at `GAPLESS_FIRST_SEED`."""
    first = int(os.environ.get("GAPLESS_FIRST_SEED", 0))
    return range(first, first + int(os.environ.get("GAPLESS_CASES", default)))
