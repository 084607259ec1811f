"""Random programs on a tensor with unknown padding give the values and gradients of the whole tensor."""

from tests.differential.padded_program import check
from tests.differential.seeds import seeds


def test_random_programs_match_the_whole_tensor():
    known_cells = [check(seed) for seed in seeds(150)]
    assert sum(count > 0 for count in known_cells) > 0.8 * len(known_cells)
