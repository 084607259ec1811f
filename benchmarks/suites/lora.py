"""LoRA on SmolLM2-135M through Hugging Face's `Trainer`, on English prompts with Vietnamese answers."""

import copy
import html
import random
import tempfile
from functools import partial
from typing import Any

import torch

import gapless as gl

from ..harness import OURS, Case, Contender, Context, Target, speedup

MODEL, BATCH, STOCK = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, "stock, fp32"


def _examples(context: Context, tokenizer: Any, count: int) -> list[dict[str, list[int]]]:
    folder = context.data / "text" / "iwslt15-en-vi"
    sides = [html.unescape((folder / f"tst2013.{name}").read_text("utf-8")).splitlines() for name in ("en", "vi")]
    examples = []
    for english, vietnamese in random.Random(0).sample(list(zip(*sides, strict=True)), count):
        prompt, answer = tokenizer.encode(f"Translate: {english}\n"), tokenizer.encode(vietnamese + tokenizer.eos_token)
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return examples


def lora(context: Context, steps: int = 3) -> Case:
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    examples, collate = _examples(context, tokenizer, steps * BATCH), transformers.DataCollatorForSeq2Seq(tokenizer)
    masks = [collate(examples[at : at + BATCH]).attention_mask.flatten() for at in range(0, len(examples), BATCH)]
    occupancy = torch.cat(masks).double().mean().item()

    def contender(dtype: torch.dtype, prepare: Any) -> Contender:
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        model = prepare(peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", r=8, target_modules="all-linear")))
        start = copy.deepcopy(peft.get_peft_model_state_dict(model))

        def train() -> list[torch.Tensor]:
            peft.set_peft_model_state_dict(model, start)
            with tempfile.TemporaryDirectory() as folder:
                settings = transformers.TrainingArguments(
                    folder, use_cpu=context.device == "cpu", per_device_train_batch_size=BATCH, num_train_epochs=1,
                    train_sampling_strategy="sequential", learning_rate=5e-4, logging_steps=1, save_strategy="no",
                    disable_tqdm=True,
                )  # fmt: skip
                trainer = transformers.Trainer(model, settings, collate, examples)
                trainer.remove_callback(transformers.PrinterCallback)
                trainer.train()
            return [torch.tensor([entry["loss"] for entry in trainer.state.log_history[:steps]])]

        return Contender(train, list, quality=lambda found: float(found[0][-1]))

    contenders = {
        STOCK: partial(contender, torch.float32, lambda model: model),
        "gapless, fp32": partial(contender, torch.float32, gl.accelerate),
        OURS: partial(contender, torch.bfloat16, gl.accelerate),
    }
    memory = Target("memory over stock's", lambda r: r[OURS].peak_bytes / r[STOCK].peak_bytes, 0.5, True)
    note = (
        f"{steps} steps of {BATCH} pairs, occupancy {occupancy:.1%}. gapless is in bf16, the checkpoint's dtype. The "
        "error is that of the loss curve, and the quality its last point."
    )
    return Case(note, contenders, [speedup(STOCK, 1 / occupancy), memory], budget=0, tolerance=1e-2)


CASES = {"LoRA, SmolLM2-135M": lora}
