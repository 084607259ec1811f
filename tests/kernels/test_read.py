import pytest
import torch

from tests.pruned import check_read, random_mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_reading_gives_the_patterns_values_and_counts_the_other_nonzeros(dtype):
    for shape, density in (((1, 1), 1), ((5, 33), 0), ((70, 129), 0.3), ((600, 300), 0.1), ((2, 70_000), 0.01)):
        check_read(random_mask(shape, density), dtype)
