"""Generation with pretrained models, and with a small one of every architecture."""

import copy

import pytest
import torch
import transformers as hf

import gapless as gl
from tests.architectures import all_architectures, compare_generation, generating_head, small_model
from tests.generators import assert_same_generation
from tests.small_models import TEXTS, pretrained


@pytest.mark.parametrize("name", ["mpt", "gemma3_text", "whisper"])
def test_an_architecture_generates_packed(name):
    assert compare_generation(small_model(name, "causal"), "causal") is None


@pytest.mark.parametrize("name", ["git", "bert"])
def test_an_architecture_with_an_unusual_cache_generates_as_stock(name):
    assert compare_generation(small_model(name, "causal"), "causal")


@pytest.mark.long
def test_every_architecture_is_right_and_many_generate_packed():
    reasons = {}
    for name in filter(generating_head, all_architectures()):
        if (model := small_model(name, generating_head(name))) is not None:
            try:
                reasons[name] = compare_generation(model, generating_head(name))
            except Exception as error:
                error.add_note(f"in {name}")
                raise
    packed = [name for name, reason in reasons.items() if reason is None]
    print(f"{len(packed)} of {len(reasons)} architectures generated packed:", *packed)
    assert len(packed) >= 70


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "name, head",
    [
        ("google-t5/t5-small", "Seq2SeqLM"),
        ("openai-community/gpt2", "CausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
        ("facebook/bart-large-cnn", "Seq2SeqLM"),
    ],
)
def test_a_checkpoint_as_it_loads(name, head):
    model = pretrained(getattr(hf, f"AutoModelFor{head}").from_pretrained, name)
    tokenizer = pretrained(hf.AutoTokenizer.from_pretrained, name, padding_side="left" if "Causal" in head else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    fast, inputs = gl.freeze(model), tokenizer([f"summarize: {x}" for x in TEXTS], padding=True, return_tensors="pt")
    for options in ({"num_beams": 1}, {"num_beams": 3}, {"num_beams": 1, "do_sample": True}):
        assert_same_generation(fast, model.float(), inputs, min_length=0, max_new_tokens=8, **options)
    stop = {"stop_strings": [" the", "."], "tokenizer": tokenizer, "num_beams": 1, "max_new_tokens": 8, "min_length": 0}
    assert_same_generation(fast, model, inputs, **stop)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("make", [gl.freeze, gl.accelerate])
def test_whisper(make):
    stock = pretrained(hf.AutoModelForSpeechSeq2Seq.from_pretrained, "openai/whisper-tiny")
    features = pretrained(hf.AutoFeatureExtractor.from_pretrained, "openai/whisper-tiny")
    sounds = [(torch.arange(16000 * seconds) ** 1.3 / 50).sin().numpy() for seconds in (2, 40)]
    fast, options = make(copy.deepcopy(stock)), {"sampling_rate": 16000, "return_tensors": "pt"}
    short = features(sounds, return_attention_mask=True, **options)
    long = features(sounds, return_attention_mask=True, truncation=False, padding="longest", **options)
    assert_same_generation(fast, stock, short)
    assert_same_generation(fast, stock, short, num_beams=2, language="en", max_new_tokens=None)
    assert_same_generation(fast, stock, long, return_timestamps=True, condition_on_prev_tokens=True)
    assert not fast.generate.tally.stock


@pytest.mark.slow
@pytest.mark.long
def test_a_pipeline():
    stock = pretrained(lambda name: hf.pipeline("text-generation", name), "openai-community/gpt2")
    fast, options = gl.freeze(stock), {"do_sample": False, "max_new_tokens": 9}
    assert fast(TEXTS, **options) == stock(TEXTS, **options) and fast.model.generate.tally.packed == len(TEXTS)
