"""Small random models of every text architecture in transformers, and a comparison with their stock answers."""

import copy
import inspect
import warnings
from typing import NamedTuple

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import gapless as gl
from gapless.adapters.outputs import tensors_by_path

HEADS = {
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "sequence": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "token": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "base": modeling_auto.MODEL_MAPPING_NAMES,
}
WORDS, WIDTH, LENGTHS, TARGET_LENGTHS = 120, 24, (19, 5, 12), (3, 10, 6)
# Windows and thresholds are below the lengths, and Phi-3's is between the longest item and the padded width.
SIZES = {
    WORDS: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input entity_vocab_size",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim d_embed "
    "pooler_hidden_size input_embedding_size output_embedding_size attention_hidden_size lru_width entity_emb_size",
    48: "intermediate_size d_ff n_inner hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim d_inner dff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size dense_intermediate_size dim_ff "
    "intermediate_size_mlp expert_ffn_hidden_size feed_forward_size moe_shared_expert_intermediate_size",
    16: "head_dim d_kv d_head dim_head kv_channels attention_head_size v_head_dim kv_lora_rank q_lora_rank "
    "linear_key_head_dim linear_value_head_dim global_head_dim index_head_dim hidden_size_per_layer_input "
    "mamba_d_state state_size ssm_state_size swa_head_dim linear_head_dim o_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window sliding_window_size window_size local_attention "
    "attention_window attention_chunk_size mamba_chunk_size chunk_size attention_window_size keep_window_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_experts num_local_experts n_routed_experts "
    "linear_num_heads linear_num_value_heads moe_num_experts index_n_heads zero_expert_num swa_num_attention_heads",
    2: "num_experts_per_token num_experts_per_tok linear_num_key_heads moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_shared_experts n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
NEEDED = ("head_dim", "num_experts", "num_experts_per_tok", "n_routed_experts", "n_shared_experts", "vocab_size")
DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
DEPTHS += "num_encoder_layers num_decoder_layers"
# What the sizes above leave inconsistent, or leave out of what is worth testing.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 16},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_head": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "zaya": {"num_experts_per_tok": 1},
    "big_bird": {"block_size": 2, "num_random_blocks": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 8},
    "phi3": {
        "original_max_position_embeddings": 20,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8},
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 8},
    "switch_transformers": {"expert_capacity": 4, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "xmod": {"default_language": "en_XX"},
}


def all_architectures():
    """Each model type that has a text head."""
    return sorted({name for head, names in HEADS.items() if head != "base" for name in names})


def heads_of(name):
    """Its first language-modelling head, and its classifier."""
    found = [head for head in HEADS if name in HEADS[head]]
    return [found[0], *(head for head in found[1:] if head == "sequence")]


def small_settings(config, depth):
    settings = {}
    for name, value in (given := config.to_dict()).items():
        inner = vars(config).get(name)
        if isinstance(inner, hf.PreTrainedConfig):
            settings[name] = small_settings(inner, depth) | {"model_type": inner.model_type}
        elif name in SIZE_OF and (type(value) is int or (value is None and name in NEEDED)):
            settings[name] = SIZE_OF[name]
        elif name in DEPTHS.split() and type(value) is int:
            settings[name] = depth
        elif name in ("num_key_value_heads", "num_kv_heads"):
            settings[name] = 4 if value in (None, given.get("num_attention_heads")) else 2
        elif ("drop" in name or "jitter" in name) and type(value) is float:
            settings[name] = 0.0
        elif name.endswith(("_token_id", "_index")) and type(value) is int and value >= WORDS:
            settings[name] = {"pad_token_id": 0, "bos_token_id": 1}.get(name, 2)
    if "qk_rope_head_dim" in given:
        settings.pop("head_dim", None)
    if hasattr(config, "pad_token_id") and config.pad_token_id is None:
        settings["pad_token_id"] = 0
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        settings["decoder_start_token_id"] = 0
    return settings


def small_model(name, head, **options):
    """None if it does not build small, or its stock call fails."""
    class_name = HEADS[head][name]
    for depth in (2, 4, 6):  # a hybrid needs enough layers to have each kind
        try:
            kind = getattr(hf, class_name if isinstance(class_name, str) else class_name[0])
            if not {"input_ids", "attention_mask"} <= inspect.signature(kind.forward).parameters.keys():
                return None
            settings = small_settings(kind.config_class(), depth) | SPECIAL.get(name, {}) | options
            config = kind.config_class(**copy.deepcopy(settings))
            with torch.device("meta"):
                if sum(x.numel() for x in kind(config).parameters()) > 30e6:
                    return None
            torch.manual_seed(0)
            model = kind(config).eval()
            with torch.no_grad():
                for x in model.parameters():  # zero biases and small weights would hide a dependence on the padding
                    x.add_(torch.randn_like(x) * 0.05)
                copy.deepcopy(model)(**batch(model, head, "right", labels=False))
        except Exception:
            continue
        if depth > 2 or len(set(getattr(config, "layer_types", None) or "ab")) > 1 or not is_hybrid(kind):
            return model
    return None


def is_hybrid(kind):
    return len(set(getattr(kind.config_class(), "layer_types", None) or ())) > 1


def batch(model, head, side, labels):
    generator, config = torch.Generator().manual_seed(1), model.config.get_text_config()
    pad, eos = getattr(config, "pad_token_id", None) or 0, getattr(config, "eos_token_id", None)

    def tokens(lengths, width, is_left):
        mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(10, WORDS, mask.shape, generator=generator)
        if type(eos) is int and eos != pad:
            ids[torch.arange(len(ids)), torch.tensor(lengths) - 1] = eos
        ids = ids.masked_fill(mask == 0, pad)
        if is_left:
            ids, mask = (torch.stack([x.roll(width - n) for x, n in zip(t, lengths, strict=True)]) for t in (ids, mask))
        return ids, mask

    ids, mask = tokens(LENGTHS, WIDTH, side == "left")
    inputs = {"input_ids": ids, "attention_mask": mask}
    if head == "seq2seq" or (head == "base" and model.config.is_encoder_decoder):
        ids, mask = tokens(TARGET_LENGTHS, 11, False)
        if not labels:
            inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
    if labels and head == "sequence":
        inputs["labels"] = torch.tensor([0, 1, 1])
    elif labels and head != "base":
        inputs["labels"] = (ids % 2 if head == "token" else ids).masked_fill(mask == 0, -100)
    return inputs


class Outcome(NamedTuple):
    case: str
    reason: str | None  # why it ran as stock


def compare(model, head):
    """Raises if the accelerated model differs from the stock one, at real positions, at padding or in gradients."""
    outcomes = []
    for side, labels, dtype in (
        ("right", False, torch.float32),
        ("left", False, torch.float32),
        ("right", True, torch.float32),
        ("left", True, torch.float32),
        ("right", False, torch.bfloat16),
    ):
        case = f"{head}, {side}{', labels' * labels}{', bf16' * (dtype == torch.bfloat16)}"
        stock, inputs = copy.deepcopy(model).to(dtype).train(labels), batch(model, head, side, labels)
        fast, exact, report = copy.deepcopy(stock), copy.deepcopy(stock).float(), gl.AccelerateReport()
        gl.accelerate(fast, parts="ragged", report=report)
        try:
            expected = run(stock, inputs)
        except Exception:
            continue  # the stock model has no such call
        found = run(fast, inputs)
        if not report.packed_calls:
            limits = dict.fromkeys(expected, 0.0)
        elif dtype == torch.bfloat16:  # a few times what rounding does to the stock model
            truth = run(exact, inputs)
            limits = {path: 4 * distance(x, truth[path]) + 0.02 for path, x in expected.items()}
        else:
            limits = dict.fromkeys(expected, 1e-4)
        assert found.keys() == expected.keys(), case
        for path, x in expected.items():
            assert (found[path].shape, found[path].dtype) == (x.shape, x.dtype), (case, path)
            assert (error := distance(found[path], x)) <= limits[path], (case, path, error)
        outcomes.append(Outcome(case, next(iter(report.stock_calls), None)))
    return outcomes


def run(model, inputs):
    """Every tensor of the output, padding and cache included, and all the gradients as one."""
    torch.manual_seed(2)
    with torch.set_grad_enabled("labels" in inputs), warnings.catch_warnings(action="ignore"):
        output = model(**{name: x.clone() for name, x in inputs.items()})
        found = tensors_by_path(output)
        if "labels" in inputs:
            trained = [x for x in model.parameters() if x.requires_grad]
            grads = torch.autograd.grad(output.loss.sum(), trained, allow_unused=True, materialize_grads=True)
            found["gradients",] = torch.cat([grad.flatten() for grad in grads])
        return {path: torch.tensor(x.detach().float().numpy()).to(x.dtype) for path, x in found.items()}


def distance(found, expected):
    found, expected = found.double(), expected.double()
    differs = (found != expected) & ~(found.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    return float((found - expected)[differs].norm() / expected[expected.abs() < 1e30].norm())


@torch.no_grad()
def compare_frozen(model, head):
    """Raises if the frozen model differs from the stock one. Returns why it ran eagerly, if it did, and its report."""
    report, right = gl.FreezeReport(), batch(model, head, "right", labels=False)
    fast, name = gl.freeze(model, example=right, report=report), type(model).__name__
    calls = {
        "right": right,
        "left": batch(model, head, "left", labels=False),
        "other sizes": {key: x[:2, : 19 if x.size(1) == WIDTH else 9] for key, x in right.items()},
        "one item": {key: x[:1, : 19 if x.size(1) == WIDTH else 3] for key, x in right.items()},
    }
    for case, inputs in calls.items():
        try:
            expected = run(copy.deepcopy(model), inputs)
        except Exception:
            continue  # the stock model has no such call
        fast.forward.forget_reads()  # the last case has read the padding
        found = run(fast, inputs)
        assert found.keys() == expected.keys(), case
        for path, x in expected.items():
            assert (found[path].shape, found[path].dtype) == (x.shape, x.dtype), (case, path)
            assert (error := distance(found[path], x)) <= 1e-4, (case, path, error)
    return next((reason for module, reason in report.eager_calls if module == name), None), report


def generating_head(name):
    return next((head for head in ("seq2seq", "causal") if name in HEADS[head]), None)


def compare_generation(model, head):
    """Raises if an accelerated model generates other logits than the stock one. Returns why it ran as stock, if so."""
    inputs = batch(model, "causal", "left" if head == "causal" else "right", labels=False)
    options = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    report = gl.AccelerateReport()
    fast = gl.accelerate(copy.deepcopy(model), report=report)
    for beams in (1, 2):
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = copy.deepcopy(model).generate(**inputs, **options, num_beams=beams)
            except Exception:
                return "the stock model can't generate"
            found = fast.generate(**inputs, **options, num_beams=beams)
        assert (error := distance(torch.stack(found.logits), torch.stack(expected.logits))) <= 1e-4, (beams, error)
        assert torch.equal(found.sequences, expected.sequences), beams
    reasons = [x.removeprefix("in generate, ") for x in report.stock_calls if x.startswith("in generate")]
    return reasons[0] if reasons else None if fast.generate.tally.packed else "it has its own generate"
