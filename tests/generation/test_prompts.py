"""`gapless.generate` against the stock model on each prompt alone."""

import random

import numpy as np
import pytest
import torch

import gapless as gl
from gapless.generation.engine import Engine
from tests.generators import alone, lively, pair


def prompts(count, shared=0):
    draw = random.Random(0)
    return [[30] * shared + [draw.randrange(12, 15) for _ in range(draw.randint(1, 9))] for _ in range(count)]


@pytest.fixture
def steps(monkeypatch):
    """The rows, the tokens computed so far and the cache's slots after each step."""
    found, step = [], Engine.step

    def recording(engine, searches):
        rows = sum(len(search.running) for search in searches)
        step(engine, searches)
        found.append((rows, engine.tokens, engine.cache.slots))

    monkeypatch.setattr(Engine, "step", recording)
    return found


@pytest.mark.parametrize("family", ["mistral", "gpt2", "t5"])
@pytest.mark.parametrize("options", [{"repetition_penalty": 1.4}, {"num_beams": 3, "num_return_sequences": 2}], ids=str)
def test_each_prompt_gets_what_it_would_alone(family, options, steps):
    (stock, fast), items, options = pair(family), prompts(12, shared=6), options | {"max_new_tokens": 10}
    expected = [row for item in items for row in alone(stock, item, **options)]
    assert gl.generate(fast, items, token_budget=130, **options) == expected
    assert 1 < max(rows for rows, *_ in steps) < 12 * options.get("num_beams", 1)


def test_the_cache_stays_within_the_budget_and_a_shared_start_is_computed_once(steps):
    items = prompts(150, shared=100)
    found = gl.generate(pair("llama")[1], items, max_new_tokens=20, token_budget=400)
    assert max(slots for *_, slots in steps) <= 1.15 * 400
    assert steps[-1][1] <= 100 + sum(len(item) - 100 + len(new) - 1 for item, new in zip(items, found, strict=True))


def test_a_sliding_window_frees_what_it_leaves_behind(steps):
    stock, fast = pair("mistral")
    options = {"max_new_tokens": 100, "min_new_tokens": 100}
    assert gl.generate(fast, [[20]], **options) == alone(stock, [20], **options) and steps[-1][2] == 32


def test_a_later_prompt_may_reach_further():
    stock = lively("llama")
    items = [[12], [13] * 300, [13] * 290 + [14]]
    assert gl.generate(stock, items, max_new_tokens=5) == [alone(stock, x, max_new_tokens=5)[0] for x in items]
    assert "generate" not in vars(stock)


def test_samples_repeat_under_a_seed_and_follow_the_distribution():
    (stock, fast), runs = pair("llama"), []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(gl.generate(fast, [[20, 21]] * 4, do_sample=True, max_new_tokens=1, num_return_sequences=1000))
    shares = torch.tensor(runs[0]).flatten().bincount(minlength=50) / 4000
    assert runs[0] == runs[1] and (shares - stock(torch.tensor([[20, 21]])).logits[0, -1].softmax(0)).abs().max() < 0.03


def test_prompts_may_be_any_integers_and_constraints_get_their_numbers():
    items = iter([torch.tensor([22]), np.array([21, 4], np.int32), (20,)])
    found = gl.generate(pair("llama")[1], items, max_new_tokens=2, prefix_allowed_tokens_fn=lambda n, _: [30 + n])
    assert found == [[30, 30], [31, 31], [32, 32]] and gl.generate(pair("llama")[1], []) == []


def test_a_model_that_is_not_covered_runs_one_prompt_at_a_time():
    stock, items = lively("mixtral"), prompts(3)
    with pytest.warns(gl.SlowPathWarning, match="one at a time: no kernel runs"):
        found = gl.generate(stock, items, max_new_tokens=9, num_beams=2, num_return_sequences=2)
    assert found == [
        x for item in items for x in alone(stock, item, max_new_tokens=9, num_beams=2, num_return_sequences=2)
    ]


@pytest.mark.parametrize(
    "items, options, error, message",
    [
        ([[3], []], {}, ValueError, "prompt 1 is empty"),
        ([[3], [3] * 1025], {}, ValueError, "prompt 1 has 1,025 tokens, but the model's context is 1,024"),
        ([[3], [4], [3, 50]], {}, IndexError, "prompt 2 has the id 50"),
        (["a text"], {}, TypeError, "prompt 0 must be a list of token ids"),
        ([3, 4], {}, TypeError, "prompt 0 must be a list of token ids"),
        ([[3], [3] * 9], {"max_length": 5}, ValueError, "prompt 1, which has 9 tokens"),
        ([[3]], {"return_dict_in_generate": True}, TypeError, "call model.generate"),
        ([[3]], {"token_budget": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_input_is_named(items, options, error, message):
    with pytest.raises(error, match=message):
        gl.generate(pair("gpt2")[1], items, **options)


def test_a_terminal_shows_the_progress(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    gl.generate(pair("llama")[1], prompts(3), max_new_tokens=2, progress=False)
    assert not capsys.readouterr().err
    gl.generate(pair("llama")[1], prompts(3), max_new_tokens=2)
    assert "100%" in capsys.readouterr().err
