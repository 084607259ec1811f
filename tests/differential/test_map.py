"""Random functions of one example give the same values, gradients and side effects in `gl.map` as in a loop."""

from collections import Counter

from tests.differential.map_check import check
from tests.differential.seeds import seeds


def test_random_functions_match_the_loop():
    cases = seeds(60)
    tally = sum(map(check, cases), Counter())
    print(len(cases), "seeds:", dict(tally))
    if len(cases) >= 60:
        assert tally["functions refused"] + tally["backward passes refused"] < 0.05 * len(cases)
        assert tally["backward passes"] > 0.7 * len(cases) and tally["groups"] < 0.7 * tally["calls"]
