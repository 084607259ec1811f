"""Random forward passes give the stock outputs when they are frozen."""

from collections import Counter

import pytest

from tests.differential.frozen_program import check
from tests.differential.seeds import seeds


@pytest.mark.parametrize("count", [12, pytest.param(60, marks=pytest.mark.long)])
def test_random_programs_match_the_stock_module(count):
    tally = sum(map(check, seeds(count)), Counter())
    dense, ragged = (sum(n for key, n in tally.items() if key.startswith(kind)) for kind in ("dense", "ragged"))
    assert tally["dense: captured"] >= 0.9 * dense and tally["ragged: captured"] >= 0.4 * ragged
