"""Each text architecture in transformers, small and random, against its stock self: outputs, caches and gradients."""

import pytest

from tests.architectures import all_architectures, compare, heads_of, small_model

pytestmark = pytest.mark.slow
# In every case of the first head. A few can't: the stock answer itself depends on the padding.
PACKED = (
    "bert modernbert llama phi3 t5 t5gemma deberta-v2 gpt_oss longformer qwen3_5_text qwen3_next lfm2 mamba mixtral"
)
LEFT_PADDED_LOSS_IS_STOCK = "bloom doge"  # their first token is predicted from a query that weighs all the padding
STOCK = "big_bird convbert switch_transformers"


@pytest.mark.parametrize("name", f"{PACKED} {LEFT_PADDED_LOSS_IS_STOCK} {STOCK} reformer".split())
def test_a_sample_is_right_and_runs_packed(name):
    head = heads_of(name)[0]
    outcomes = compare(small_model(name, head), head)
    stock = [outcome.case for outcome in outcomes if outcome.reason]
    assert len(outcomes) == 5
    if name in PACKED.split():
        assert stock == []
    elif name in LEFT_PADDED_LOSS_IS_STOCK.split():
        assert stock == ["causal, left, labels"]
    elif name in STOCK.split():
        assert len(stock) == 5


@pytest.mark.parametrize("name", ["modernbert", "gpt2", "bart"])
def test_classifiers_pool_as_the_stock_ones_do(name):
    assert [outcome.reason for outcome in compare(small_model(name, "sequence"), "sequence")] == [None] * 5


@pytest.mark.long
def test_every_architecture_is_right_and_most_run_packed():
    """An architecture counts as packed if every call of its first head is, other than a left-padded loss."""
    built, packed, calls = [], [], []
    for name in all_architectures():
        for head in heads_of(name):
            if (model := small_model(name, head)) is None:
                continue
            try:
                outcomes = compare(model, head)
            except Exception as error:
                error.add_note(f"in {name}")
                raise
            calls += [outcome.reason is None for outcome in outcomes]
            if name not in built:
                built.append(name)
                if all(outcome.reason is None or "left, labels" in outcome.case for outcome in outcomes):
                    packed.append(name)
    print(f"{len(packed)} of {len(built)} architectures and {sum(calls)} of {len(calls)} calls ran packed")
    print("as stock:", *sorted(set(built) - set(packed)))
    assert len(built) > 200 and len(packed) >= 0.85 * len(built)
