"""A sliding or causal mask is never built for all pairs of tokens."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

import gapless as gl
from gapless.measure.memory import peak_bytes
from gapless.padded import Attempt, Side
from gapless.padded.rules import attention, bands
from gapless.ragged.masks import read_masks
from tests.small_models import SMALL, assert_same_gradients, assert_same_output, batch, small, twins


def modern_bert(*layer_types):
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    return hf.ModernBertModel(hf.ModernBertConfig(**SMALL, **ids, local_attention=4, layer_types=[*layer_types])).eval()


MODELS = {
    "ModernBERT": lambda: modern_bert("full_attention", "sliding_attention"),
    "Mistral": lambda: small("mistral", ""),
    "eager Mistral": lambda: small("mistral", "", attn_implementation="eager"),
    "Llama": lambda: small("llama", ""),
}


@pytest.mark.parametrize("padding", ["right", "left", "holes", "none"])
@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_are_the_stock_models(monkeypatch, name, padding):
    monkeypatch.setattr(bands, "LEAST_LENGTH", 2)
    stock, fast, report = twins(MODELS[name]())
    inputs = batch(stock, padding, (4, 10, 2, 7))
    if padding == "holes":
        inputs["attention_mask"][1, 3:5] = 0
    if padding == "none":
        inputs = {name: x[1:2].repeat(1, 2) for name, x in inputs.items()}
    ours, theirs = (model(**inputs, use_cache=False) for model in (fast, stock))
    losses = [out[0][inputs["attention_mask"] == 1].sin().sum() for out in (ours, theirs)]
    assert_same_gradients(losses[0], fast, losses[1], stock, atol=1e-4)
    assert report.packed_calls == int((name, padding) != ("Llama", "none"))
    assert_same_output(ours, theirs)


@pytest.mark.parametrize("shares", [(1,), (1, 0.5)], ids=["one document", "a padded batch"])
def test_local_layers_take_pairs_and_memory_in_proportion_to_the_length(monkeypatch, shares):
    model, peaks, windows, run = gl.accelerate(modern_bert(*["sliding_attention"] * 2)), [], set(), attention.attention
    monkeypatch.setattr(attention, "attention", lambda *a, **k: windows.add((k["window"], k["bias"])) or run(*a, **k))
    for length in (600, 6000):
        mask = (torch.arange(length) < length * torch.tensor(shares)[:, None]).long()
        with torch.no_grad():
            peaks.append(peak_bytes(lambda mask=mask: model(input_ids=mask, attention_mask=mask))[0])
    assert windows == {((2, 2), None)} and peaks[1] < 11 * peaks[0]


@pytest.mark.parametrize(
    "source",
    [
        "(k - q) * 2 + 1",
        "((q - k).abs() < 3) & keys & (k + 2 >= q)",
        "~(k > q - 2).expand(2, -1, 6, 6)",
        "(k <= q) & (q > 4)",
        "(q > 0) & keys",
        "(q > 4) & keys",
        "(q > 0) & (q < 99)",
        "(k <= q) & (q.flip(2) > k)",
        "torch.tensor(False) & (k < q)",
        "(k <= q).to(torch.float32)",
        "F.scaled_dot_product_attention(x, x, x, (k - q).abs() > 1)",
        "F.scaled_dot_product_attention(x, x, x, (k < q + 2) & keys)",
        "F.scaled_dot_product_attention(x, x, x, (k < q + 2) & (q - k < 1), scale=0.3)",
    ],
)
def test_any_use_of_positions_gives_torchs_result(monkeypatch, source):
    monkeypatch.setattr(bands, "LEAST_LENGTH", 2)
    names = {"q": torch.arange(3, 9).view(1, 1, 6, 1), "k": torch.arange(3, 9).view(1, 1, 1, 6), "torch": torch, "F": F}
    names |= {"keys": torch.rand(2, 1, 1, 6) < 0.8, "x": torch.randn(2, 3, 6, 4)}
    attempt = Attempt(lambda ids: None, lambda tensor: None)
    attempt.tokens.sides.append(Side(*[torch.ones(2, 6, dtype=torch.bool).numpy()] * 2))
    assert attempt.run(lambda: eval(source, names).flatten().tolist()) == pytest.approx(
        eval(source, names).flatten().tolist(), abs=1e-5
    )


def test_a_mask_that_the_model_changes_through_data_is_read_again():
    class Model(hf.BertModel):
        def forward(self, input_ids, attention_mask):
            x, mask = self.embeddings(input_ids)[:, None], attention_mask.bool()[:, None, None].repeat(1, 1, 10, 1)
            x = F.scaled_dot_product_attention(x, x, x, mask)
            mask.data.tril_()
            return (F.scaled_dot_product_attention(x, x, x, mask)[:, 0],)

    stock, fast, report = twins(Model(hf.BertConfig(**SMALL)).eval())
    inputs = batch(stock)
    assert_close(*(model(**inputs)[0][inputs["attention_mask"] == 1] for model in (fast, stock)))
    assert report.packed_calls == 1


def test_a_band_that_is_expanded_over_a_ragged_batch_becomes_a_window():
    band, lengths = torch.ones(9, 9, dtype=torch.bool).tril(2).triu(-1), torch.tensor([9, 4]).numpy()
    assert read_masks([band.expand(2, 3, 9, 9)], lengths, lengths, torch.float32) == ((1, 2), None)


def test_a_config_whose_window_cant_be_read_is_left_to_its_masks(monkeypatch):
    stock, fast, report = twins(small("bert", ""))
    monkeypatch.setattr(hf.BertConfig, "sliding_window", property(lambda _: 1 / 0), raising=False)
    inputs = batch(stock)
    assert_close(fast(**inputs).pooler_output, stock(**inputs).pooler_output)
    assert report.packed_calls == 1
