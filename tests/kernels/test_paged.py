"""The paged cache against torch's attention on each sequence alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gapless.kernels import devices
from gapless.kernels.paged import PAGE, UNLIMITED, Layer, Memory, Reads, Variant, piece_table, reference
from tests.backends import on_every_backend


def alone(query, key, value, layer):
    mask = None
    if layer.variant.is_causal:
        distance = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
        mask = torch.zeros(distance.shape) if layer.bias is None else layer.bias[:, -1 - distance.clamp(min=0)]
        mask = mask.masked_fill((distance < 0) | (distance >= layer.window), -torch.inf).double()
    operands = (x.double().transpose(0, 1) for x in (query, key, value))
    return F.scaled_dot_product_attention(*operands, mask, scale=layer.scale, enable_gqa=True).transpose(0, 1)


def check_paged(tokens, keys, variant, window=UNLIMITED, kernels=None):
    """The slots are shuffled, the layer is the second of a page, and unused slots hold NaN."""
    dtype, heads, total = variant.dtype, variant.heads * variant.group, sum(keys)
    query = torch.randn(sum(tokens), heads, variant.dim).to(dtype)
    key, value = torch.randn(total, variant.heads, variant.dim + variant.value_dim).to(dtype).split(variant[3:5], 2)
    layer = Layer(variant, 7, 0.3, window, torch.randn(heads, max(keys)) if variant.has_bias else None)
    pages = -(-total // PAGE)
    memory = Memory(
        [torch.full((pages, 7 + variant.cells), torch.nan).to(dtype)], torch.arange(pages) * (7 + variant.cells)
    )
    slots, kernels = torch.randperm(pages * PAGE)[:total], kernels or devices.backend("gapless.kernels.paged", query)
    kernels.append(key, value, layer, memory, slots)
    reads = Reads(torch.from_numpy(piece_table(np.array(tokens), np.array(keys), variant.is_causal)), slots)
    parts = zip(query.split(tokens), key.split(keys), value.split(keys), strict=True)
    near = 1e-5 if dtype == torch.float32 else 2**-5
    found = kernels.attend(query, layer, memory, reads)
    assert_close(found.double(), torch.cat([alone(*each, layer) for each in parts]), rtol=near, atol=near)


VARIANTS = [
    Variant(torch.float32, 2, 3, 64, 64, True, False),
    Variant(torch.float32, 3, 1, 21, 70, True, True),
    Variant(torch.float32, 1, 2, 16, 8, False, False),
    Variant(torch.bfloat16, 1, 5, 32, 32, True, False),
]


@on_every_backend
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_prompts_and_single_tokens_in_one_step(variant):
    for window in (UNLIMITED, 9):
        check_paged([1, 1, 100, 4, 13], [1, 150, 130, 65, 13], variant, window)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_reference(variant):
    check_paged([1, 60], [9, 70], variant, 30, reference)


@given(st.lists(st.tuples(st.integers(1, 110), st.integers(0, 140)), min_size=1, max_size=4), st.integers(1, 200))
def test_any_lengths_and_window(sequences, window):
    check_paged([new for new, _ in sequences], list(map(sum, sequences)), VARIANTS[1], window)
