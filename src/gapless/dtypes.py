"""What operators and code generators both know of dtypes. It is apart so that importing gapless loads no LLVM."""

import torch

HALVES = (torch.bfloat16, torch.float16)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that values stored as `dtype` are computed in."""
    return torch.float32 if dtype in HALVES else dtype
