"""Random ragged programs give their eager results when they are compiled."""

from collections import Counter

import pytest

from tests.differential.compiled_program import check
from tests.differential.seeds import seeds


@pytest.mark.slow
def test_random_programs_match_their_eager_runs():
    tally = sum(map(check, seeds(40)), Counter())
    assert tally["graphs with a batch"] >= 0.25 * tally["calls"] > 0
