"""Small Hugging Face models, their accelerated twins, and padded batches for them."""

import copy

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import gapless as gl
from gapless.adapters.outputs import tensors_by_path

TEXTS = ["A short one.", "This sentence is a good deal longer than the others, so they are padded.", "Fine, then."]
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
DECODER = SMALL | {"num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
CONFIGS = {
    "bert": lambda **o: hf.BertConfig(**SMALL, **o),
    "roberta": lambda **o: hf.RobertaConfig(**SMALL, **o),
    "distilbert": lambda **o: hf.DistilBertConfig(vocab_size=50, dim=32, n_layers=2, n_heads=4, hidden_dim=40, **o),
    "gpt2": lambda **o: hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, pad_token_id=0, **o),
    "llama": lambda **o: hf.LlamaConfig(**DECODER, **o),
    "mistral": lambda **o: hf.MistralConfig(**DECODER, sliding_window=4, **o),
    "mixtral": lambda **o: hf.MixtralConfig(**DECODER, num_local_experts=4, **o),
    "bloom": lambda **o: hf.BloomConfig(vocab_size=50, hidden_size=32, n_layer=2, n_head=4, pad_token_id=0, **o),
    "lfm2": lambda **o: hf.Lfm2Config(**DECODER, layer_types=["conv", "full_attention"], **o),
    "mamba": lambda **o: hf.MambaConfig(vocab_size=50, hidden_size=32, num_hidden_layers=2, eos_token_id=None, **o),
    "bart": lambda **o: hf.BartConfig(
        vocab_size=50, d_model=32, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=40, decoder_ffn_dim=40, **o
    ),
    "t5": lambda **o: hf.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=40, num_layers=2, num_heads=4, decoder_start_token_id=0, **o
    ),
}


def small(family, head, **options):
    return getattr(hf, f"AutoModel{head}").from_config(CONFIGS[family](**options)).eval()


def twins(model, **options):
    """The stock model, an accelerated copy, and the report that counts its calls."""
    report = gl.AccelerateReport()
    return model, gl.accelerate(copy.deepcopy(model), report=report, **options), report


def pretrained(loader, name, **options):
    try:
        return loader(name, **options)
    except OSError as error:
        pytest.skip(f"can't fetch {name}: {error}")


def batch(model, side="right", lengths=(4, 9, 1, 7)):
    mask = (torch.arange(10) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, 50, mask.shape).masked_fill(mask == 0, model.config.pad_token_id or 0)
    return {"input_ids": ids, "attention_mask": mask}


def assert_same_output(ours, theirs, tolerance=1e-4):
    """Everywhere, which reads the padding."""
    assert type(ours) is type(theirs) and list(ours.keys()) == list(theirs.keys())
    found, expected = tensors_by_path(ours), tensors_by_path(theirs)
    assert found.keys() == expected.keys()
    for path, x in expected.items():
        scale = max(x.abs().max().item(), 1) if x.numel() else 1
        assert_close(found[path], x, rtol=tolerance, atol=tolerance * scale)


def assert_same_gradients(ours, fast, theirs, stock, atol=1e-5):
    grads = (torch.autograd.grad(y, [*m.parameters()], allow_unused=True) for y, m in ((ours, fast), (theirs, stock)))
    assert_close(*grads, rtol=1e-3, atol=atol)
