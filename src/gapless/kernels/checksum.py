"""Shows writes that torch does not count, such as those through `.data` or NumPy."""

import torch


def row_checksums(x: torch.Tensor) -> torch.Tensor:
    """The bits of each row, summed in 64 bits. In 32, doubling a row of 512 floats would leave its sum as it was."""
    rows = torch.atleast_1d(x.detach()).contiguous()
    if not rows.numel():
        return rows.new_zeros(0, dtype=torch.int64)
    in_words = rows.size(-1) * rows.itemsize % 8 == 0 and rows.storage_offset() * rows.itemsize % 8 == 0
    return rows.reshape(-1).view(torch.int64 if in_words else torch.uint8).view(*rows.shape[:-1], -1).sum(-1)
