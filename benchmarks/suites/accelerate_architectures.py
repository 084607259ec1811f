"""Architectures whose mixer runs padded while their linear layers run packed: four random layers of each."""

import copy
import random
from functools import partial
from typing import Any

import torch

import gapless as gl

from .. import pruned
from ..harness import OURS, Case, Contender, Context, speedup

BATCH, STOCK = 16, "stock transformers"
_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_WIDE = {"hidden_size": 1024, "num_attention_heads": 16}
SETTINGS: dict[str, dict[str, Any]] = {
    "bloom": _WIDE,
    "deberta-v2": _BASE | {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]},
    "gpt_oss": {"hidden_size": 768, "intermediate_size": 768, "num_local_experts": 8, "num_attention_heads": 16},
    "lfm2": _WIDE | {"intermediate_size": 4096, "layer_types": ["conv", "conv", "conv", "full_attention"]},
    "longformer": _BASE | {"attention_window": 64},
    "mamba": {},
    "qwen3_5_text": _WIDE | {"intermediate_size": 3584, "num_key_value_heads": 2, "linear_num_value_heads": 16},
}


def inference(context: Context, name: str) -> Case:
    import transformers

    lines = (context.data / "text" / "iwslt15-en-vi" / "tst2013.en").read_text("utf-8").splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained(pruned.BERT)
    batch = tokenizer(random.Random(0).sample(lines, BATCH), padding=True, return_tensors="pt")
    ids, real = batch["input_ids"], batch["attention_mask"]
    config = transformers.AutoConfig.for_model(name, vocab_size=len(tokenizer), num_hidden_layers=4, **SETTINGS[name])
    stock = transformers.AutoModel.from_config(config).eval()

    def contender(model: Any) -> Contender:
        return Contender(torch.no_grad()(lambda: [model(ids, attention_mask=real)[0][real.bool()]]), list)

    contenders = {STOCK: partial(contender, stock), OURS: lambda: contender(gl.accelerate(copy.deepcopy(stock)))}
    note = f"{BATCH} sentences, occupancy {real.float().mean():.1%}."
    return Case(note, contenders, [speedup(STOCK, 1)], rounds=7, counts_memory=False)


CASES = {name: partial(inference, name=name) for name in SETTINGS}
