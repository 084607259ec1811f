"""Random forward passes give the stock outputs when they are frozen."""

from collections import Counter

from tests.differential.frozen_program import check
from tests.differential.seeds import seeds


def test_random_programs_match_the_stock_module():
    tally = sum(map(check, seeds(30)), Counter())
    dense, ragged = (sum(n for key, n in tally.items() if key.startswith(kind)) for kind in ("dense", "ragged"))
    assert tally["dense: captured"] >= 0.9 * dense and tally["ragged: captured"] >= 0.4 * ragged
