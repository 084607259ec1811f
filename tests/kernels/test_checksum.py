import pytest
import torch

from gapless.kernels.checksum import row_checksums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex128])
@pytest.mark.parametrize("columns", [slice(512), slice(1, 513), slice(3), slice(0, None, 2), 0])
def test_only_the_changed_row_has_another_checksum(dtype, columns):
    whole = torch.randn(3, 1024).to(dtype)
    x = whole[:, columns].view(3, -1)
    before = row_checksums(x)
    x[1] *= 2
    assert (row_checksums(x) != before).tolist() == [False, True, False]


def test_any_shape_has_checksums():
    for x in (torch.ones(()), torch.ones(0, 3), torch.ones(3, 0), torch.ones(5)[1:], torch.ones(4, 1).T):
        assert torch.equal(row_checksums(x), row_checksums(x))
        assert not x.numel() or not torch.equal(row_checksums(x), row_checksums(x * 3))
