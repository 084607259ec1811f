"""The rules, one family to a file. Importing a file registers its rules."""

from . import (
    attention,
    autograd,
    factory,
    index,
    join,
    loss,
    matmul,
    metadata,
    multihead,
    norm,
    per_token,
    pointwise,
    recurrent,
    reduction,
    resample,
    reshape,
    scan,
    shape,
    slices,
    window,
)
