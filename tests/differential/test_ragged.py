"""Random programs of ragged ops give the values and gradients of each item alone."""

from collections import Counter

from tests.differential.ragged_program import check
from tests.differential.ragged_steps import write
from tests.differential.seeds import seeds


def test_random_programs_match_each_item_alone():
    cases = seeds(200)
    tally = sum((check(seed, write) for seed in cases), Counter())
    print(len(cases), "programs:", dict(tally))
    if len(cases) >= 200:
        assert tally["ops refused"] < 0.05 * tally["ops"] and tally["backward passes"] > 0.8 * len(cases)
