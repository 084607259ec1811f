"""Small models that generate varied tokens, and a comparison of their `generate` with the stock one."""

import copy
import functools

import torch
from torch.testing import assert_close

import gapless as gl
from tests.small_models import batch, small

ENDS = [5, 7, 11]  # of 50 tokens, so that rows end at different steps


def lively(family, **options):
    torch.manual_seed(0)
    model = small(family, "ForSeq2SeqLM" if family in ("t5", "bart") else "ForCausalLM", **options)
    with torch.no_grad():
        for x in model.parameters():
            x.add_(torch.randn_like(x) * 0.25)
    model.generation_config.update(eos_token_id=ENDS, pad_token_id=0, forced_eos_token_id=None)
    return model


@functools.cache
def pair(family, make=gl.freeze):
    """The stock model and ours. Tests share them, and so must leave them as they are."""
    stock = lively(family)
    return stock, make(copy.deepcopy(stock))


def inputs_for(model, **options):
    return batch(model, "right" if model.config.is_encoder_decoder else "left", **options)


def assert_same_generation(fast, stock, inputs, is_packed=True, **options):
    """From one seed. Returns our output."""
    before, outputs = fast.generate.tally.packed, []
    for model in (fast, stock):
        torch.manual_seed(1)
        outputs.append(model.generate(**inputs, **{"max_new_tokens": 14} | options))
    found, expected = outputs
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_close(found, expected)
    else:
        assert list(found) == list(expected)
        for name in found.keys() - {"cache", "past_key_values"}:
            assert_close(found[name], expected[name], rtol=1e-4, atol=2e-4)
    if is_packed:
        assert fast.generate.tally.packed > before, fast.generate.tally
    return found


def alone(stock, prompt, **options):
    """Each sequence's new tokens, up to its end."""
    ids = torch.tensor([prompt])
    rows = stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    rows = rows[:, 1 if stock.config.is_encoder_decoder else len(prompt) :].tolist()
    return [row[: next((n + 1 for n, token in enumerate(row) if token in ENDS), None)] for row in rows]
