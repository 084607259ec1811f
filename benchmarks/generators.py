"""Other ways to generate. Each takes lists of ids and the most new tokens, and gives each prompt's new ids."""

import atexit
import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Prompts = list[list[int]]
Generate = Callable[[Prompts, int], Prompts]
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "model.layers": "blk", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}  # fmt: skip


def padded_batch(model: Any, **options: Any) -> Generate:
    """`model.generate`"""
    is_seq2seq, end = model.config.is_encoder_decoder, model.generation_config.eos_token_id

    def generate(prompts: Prompts, most: int) -> Prompts:
        items, side = list(map(torch.tensor, prompts)), "right" if is_seq2seq else "left"
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(x, True, padding_side=side).to(model.device)
            for x in (items, list(map(torch.ones_like, items)))
        )
        rows = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=most, do_sample=False, **options)
        rows = rows[:, 1 if is_seq2seq else ids.size(1) :].tolist()
        return [row[: row.index(end) + 1] if end in row else row for row in rows]

    return generate


def continuous_batching(model: Any) -> Generate:
    """`model.generate_batch`, with a cache that just holds the prompts."""
    import transformers

    def generate(prompts: Prompts, most: int) -> Prompts:
        config = transformers.GenerationConfig(max_new_tokens=most, eos_token_id=model.generation_config.eos_token_id)
        blocks = sum(-(-(len(prompt) + most) // 32) + 1 for prompt in prompts) * 5 // 4
        batching = transformers.ContinuousBatchingConfig(block_size=32, num_blocks=blocks, max_batch_tokens=256)
        found = model.generate_batch(prompts, config, continuous_batching_config=batching, progress_bar=False)
        by_prompt = {tuple(x.prompt_ids): x.generated_tokens for x in found.values()}
        return [by_prompt[tuple(prompt)] for prompt in prompts]

    return generate


def ctranslate2(name: str, is_seq2seq: bool, batch_size: int, shared: int = 0, **options: Any) -> Generate:
    """It sorts the prompts into batches of this size. The first `shared` tokens are its static prompt."""
    import ctranslate2
    import transformers

    words = transformers.AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True, quantization="float32")
        kind = ctranslate2.Translator if is_seq2seq else ctranslate2.Generator
        model = kind(folder, compute_type="float32", intra_threads=torch.get_num_threads())
    options |= {"max_batch_size": batch_size, "return_end_token": True}

    def generate(prompts: Prompts, most: int) -> Prompts:
        items = [words.convert_ids_to_tokens(prompt) for prompt in prompts]
        if is_seq2seq:
            found = model.translate_batch(items, max_decoding_length=most, **options)
            return [words.convert_tokens_to_ids(x.hypotheses[0]) for x in found]
        static = {"static_prompt": items[0][:shared], "cache_static_prompt": False} if shared else {}
        items = [item[shared:] for item in items]
        found = model.generate_batch(items, max_length=most, include_prompt_in_result=False, **static, **options)
        return [x.sequences_ids[0] for x in found]

    return generate


def llama_cpp(model: Any, tokenizer: Any, slots: int, *flags: str, int8: bool = False) -> Generate:
    """A Llama in `llama-server`, which must be on the PATH. The weights keep their dtype, or become Q8_0."""
    program = shutil.which("llama-server")
    if program is None:
        raise ImportError(name="llama.cpp")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def request(path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", data) as response:
            return json.load(response)

    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(model, tokenizer, path := Path(folder, "model.gguf"), int8)
        settings = f"--port {port} -t {torch.get_num_threads()} -np {slots} -c {1024 * slots} --cache-ram 0"
        command = [program, "-m", str(path), *settings.split(), *flags]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        atexit.register(server.kill)
        while True:
            try:
                request("health")
                break
            except OSError:
                if server.poll() is not None:
                    raise RuntimeError("llama-server has stopped") from None
                time.sleep(0.1)

    def generate(prompts: Prompts, most: int) -> Prompts:
        greedy = {"samplers": ["top_k"], "top_k": 1, "cache_prompt": False, "return_tokens": True}
        found = request("completion", {"prompt": prompts, "n_predict": most} | greedy)
        return [x["tokens"] for x in (sorted(found, key=lambda x: x["index"]) if isinstance(found, list) else [found])]

    return generate


def _write_gguf(model: Any, tokenizer: Any, path: Path, int8: bool) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    for name, weight in model.named_parameters():
        x = weight.detach()
        if "q_proj" in name or "k_proj" in name:  # its rotary embedding turns neighbours, and not the two halves
            x = x.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(x.shape)
        for ours, theirs in _GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        if int8 and x.dim() == 2:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(x.float().numpy(), kind), raw_dtype=kind)
        elif x.dtype == torch.bfloat16 and x.dim() == 2:
            writer.add_tensor(name, x.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, x.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
