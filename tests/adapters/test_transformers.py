"""The stock model on the same padded batch is the oracle."""

import copy
import inspect
import io

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import gapless as gl
from gapless.adapters.padded_call import replace_tensors

pytestmark = pytest.mark.slow
TEXTS = ["A short one.", "This sentence is a good deal longer than the others, so they are padded.", "Fine, then."]
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
CONFIGS = {
    "bert": lambda **o: hf.BertConfig(**SMALL, **o),
    "roberta": lambda **o: hf.RobertaConfig(**SMALL, **o),
    "distilbert": lambda **o: hf.DistilBertConfig(vocab_size=50, dim=32, n_layers=2, n_heads=4, hidden_dim=40, **o),
    "gpt2": lambda **o: hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, pad_token_id=0, **o),
    "llama": lambda **o: hf.LlamaConfig(**SMALL, num_key_value_heads=2, pad_token_id=0, **o),
    "mistral": lambda **o: hf.MistralConfig(**SMALL, num_key_value_heads=2, sliding_window=4, use_cache=False, **o),
    "t5": lambda **o: hf.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=40, num_layers=2, num_heads=4, decoder_start_token_id=0, **o
    ),
}


def twins(model):
    return model, gl.accelerate(copy.deepcopy(model))


def small(family, head, **options):
    return getattr(hf, f"AutoModel{head}").from_config(CONFIGS[family](**options)).eval()


def pretrained(loader, name):
    try:
        return loader(name)
    except OSError as error:
        pytest.skip(f"can't fetch {name}: {error}")


def batch(model, side="right", lengths=(4, 9, 1, 7)):
    mask = (torch.arange(10) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, 50, mask.shape).masked_fill(mask == 0, model.config.pad_token_id or 0)
    return {"input_ids": ids, "attention_mask": mask}


def tensors(output):
    found = []
    replace_tensors(output, lambda x: found.append(x) or x)
    return found


def assert_same_output(ours, theirs, *masks, tolerance=1e-4):
    """Equal at the real positions and zero at the padding, which also shows that the call ran packed."""
    assert type(ours) is type(theirs) and list(ours.keys()) == list(theirs.keys())
    for found, expected in zip(tensors(ours), tensors(theirs), strict=True):
        for mask in masks:
            for dim in (
                d for d in (1, 2) if expected.dim() > max(d, 2) and (len(expected), expected.size(d)) == mask.shape
            ):
                expected = expected.clone()
                expected.movedim(dim, 1)[mask == 0] = 0
        assert type(found) is torch.Tensor
        assert_close(found, expected, rtol=tolerance, atol=tolerance * max(expected.abs().max().item(), 1))


HEADS = [
    *((family, head) for family in ("bert", "roberta", "distilbert") for head in ("", "ForMaskedLM")),
    *((family, "ForSequenceClassification") for family in ("bert", "roberta", "distilbert", "gpt2", "llama")),
    *((family, "ForCausalLM") for family in ("gpt2", "llama", "mistral")),
    ("bert", "ForTokenClassification"),
]


@pytest.mark.parametrize(("family", "head"), HEADS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_outputs_losses_and_gradients_equal_the_stock_models(family, head, attention):
    stock, fast = twins(small(family, head, attn_implementation=attention))
    assert list(stock.state_dict()) == list(fast.state_dict())
    for side in ("right", "left"):
        inputs = batch(stock, side)
        mask = inputs["attention_mask"]
        if head == "ForSequenceClassification":
            inputs["labels"] = torch.tensor([0, 1, 1, 0])
        elif head:
            inputs["labels"] = (inputs["input_ids"] % 2).masked_fill(mask.cumsum(1) * mask < 2, -100)
        ours, theirs = (model(**inputs, output_hidden_states=True) for model in (fast, stock))
        assert_same_output(ours, theirs, mask)
        if head:
            grads = (torch.autograd.grad(y.loss, [*m.parameters()]) for y, m in ((ours, fast), (theirs, stock)))
            assert_close(*grads, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("side", ["right", "left"])
def test_an_encoder_decoder_packs_both_sides(side):
    stock, fast = twins(small("t5", "ForSeq2SeqLM"))
    inputs, real = batch(stock, side), torch.arange(6) < torch.tensor([6, 2, 3, 1])[:, None]
    labels = torch.randint(50, real.shape).masked_fill(~real, -100)
    ours, theirs = (model(**inputs, labels=labels) for model in (fast, stock))
    assert_same_output(ours, theirs, inputs["attention_mask"], real)
    grads = (torch.autograd.grad(y.loss, [*m.parameters()]) for y, m in ((ours, fast), (theirs, stock)))
    assert_close(*grads, rtol=1e-3, atol=1e-4)
    for given in ({"decoder_input_ids": labels.abs() % 50}, {"labels": inputs["input_ids"][:, :5].contiguous()}):
        assert_same_output(fast(**inputs, **given), stock(**inputs, **given), inputs["attention_mask"])


@pytest.mark.parametrize(
    ("family", "head", "extra"),
    [
        (
            "bert",
            "ForQuestionAnswering",
            lambda ids: {"start_positions": ids[:, 0] * 0, "end_positions": ids[:, 0] * 0},
        ),
        ("gpt2", "ForCausalLM", lambda ids: {"labels": ids}),
        ("gpt2", "ForCausalLM", lambda ids: {"attention_mask": (ids % 2).clamp(max=1)}),
    ],
)
def test_a_result_that_depends_on_the_padding_is_kept(family, head, extra):
    stock, fast = twins(small(family, head))
    inputs = batch(stock)
    inputs |= extra(inputs["input_ids"])
    with pytest.warns(gl.SlowPathWarning, match="runs this call padded"):
        assert_same_output(fast(**inputs), stock(**inputs), tolerance=0)


def test_a_model_that_cannot_be_handled_is_left_as_it_was_with_the_reason():
    mixing = hf.AutoModel.from_config(hf.ConvBertConfig(**SMALL, embedding_size=32))  # convolves over its padding
    for model, reason in ((mixing.train(), "ConvBertModel as it was: ."), (torch.nn.Linear(2, 2), "no Hugging Face")):
        state = torch.get_rng_state()
        with pytest.warns(UserWarning, match=reason):
            assert gl.accelerate(model) is model
        assert "forward" not in vars(model) and model.training and torch.equal(state, torch.get_rng_state())


def test_an_accelerated_model_keeps_its_signature_and_survives_copying():
    stock, fast = twins(small("bert", ""))
    forward, inputs, file = fast.forward, batch(stock), io.BytesIO()
    assert gl.accelerate(fast).forward is forward and inspect.signature(forward) == inspect.signature(stock.forward)
    torch.save(fast, file)
    copies = [copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    fast.pooler.dense.bias.data += 1
    for twin in copies:
        assert_same_output(twin(*inputs.values()), stock(**inputs), inputs["attention_mask"])


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama"])
def test_ragged_inputs_stay_ragged(family):
    stock, fast = twins(small(family, ""))
    items = [torch.randint(3, 50, (n,)) for n in (4, 9, 1)]
    ids = gl.pack(items)
    for extra in ({}, {"attention_mask": torch.ones_like(ids)}, {"attention_mask": ids.mask()}):
        hidden = fast(input_ids=ids, **extra).last_hidden_state
        assert_close(list(hidden), [stock(item[None]).last_hidden_state[0] for item in items])


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("google-bert/bert-base-uncased", ""),
        pytest.param("distilbert/distilbert-base-uncased", "ForMaskedLM", marks=pytest.mark.long),
        pytest.param("FacebookAI/roberta-base", "ForMaskedLM", marks=pytest.mark.long),
        pytest.param("openai-community/gpt2", "ForCausalLM", marks=pytest.mark.long),
        ("google-t5/t5-small", "ForSeq2SeqLM"),
    ],
)
@torch.no_grad()
def test_pretrained_models_give_the_same_outputs_and_tokens(name, head):
    stock, fast = twins(pretrained(getattr(hf, f"AutoModel{head}").from_pretrained, name))
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for side in ("right", "left"):
        inputs = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
        extra = {"labels": torch.tensor([[5, 6, 1]] * 3)} if stock.config.is_encoder_decoder else {}
        assert_same_output(fast(**inputs, **extra), stock(**inputs, **extra), inputs["attention_mask"])
    if stock.can_generate():
        assert torch.equal(*(model.generate(**inputs, max_new_tokens=5, do_sample=False) for model in (fast, stock)))


def test_sentence_transformers_encode_runs_packed():
    from sentence_transformers import SentenceTransformer

    stock, fast = twins(pretrained(SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2"))
    seen = []
    linear = next(module for module in fast.modules() if isinstance(module, torch.nn.Linear))
    linear.register_forward_hook(lambda module, args, output: seen.append(type(output)))
    assert_close(*(model.encode(TEXTS, convert_to_tensor=True) for model in (fast, stock)))
    assert seen == [gl.RaggedTensor]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("variant", ["plain", "checkpointing", "reentrant checkpointing", "lora"])
def test_trainer_fine_tunes_and_resumes_as_with_the_stock_model(variant, tmp_path):
    base = small("bert", "ForSequenceClassification", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    data = [{"input_ids": torch.randint(3, 50, (2 + n * 5 % 11,)), "labels": n % 2} for n in range(16)]
    seen = set()

    def collate(examples):
        ids = gl.pack(example["input_ids"] for example in examples)
        labels = torch.tensor([example["labels"] for example in examples])
        return {"input_ids": ids.padded(), "attention_mask": ids.mask().long(), "labels": labels}

    def train(folder, prepare, resume=None):
        torch.manual_seed(1)
        model = copy.deepcopy(base)
        model.bert.encoder.layer[0].output.register_forward_hook(lambda _, args, output: seen.add(type(output)))
        if variant == "lora":
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))
        arguments = hf.TrainingArguments(
            tmp_path / folder, per_device_train_batch_size=4, max_steps=4, save_steps=2, optim="sgd", learning_rate=0.5,
            gradient_checkpointing="checkpointing" in variant, use_cpu=True, disable_tqdm=True,
            gradient_checkpointing_kwargs={"use_reentrant": "reentrant" in variant},
        )  # fmt: skip
        trainer = hf.Trainer(prepare(model), arguments, data_collator=collate, train_dataset=data)
        seen.clear()
        trainer.train(resume_from_checkpoint=resume)
        return model.state_dict()

    expected = train("stock", lambda model: model)
    assert_close(train("fast", gl.accelerate), expected)
    assert seen == {gl.RaggedTensor}
    assert_close(train("resumed", gl.accelerate, str(tmp_path / "fast/checkpoint-2")), expected)
    if variant == "plain":
        assert_close(type(base).from_pretrained(tmp_path / "fast/checkpoint-4").state_dict(), expected)


@torch.no_grad()
def test_resnet_50_gives_each_image_what_it_gives_alone():
    model = pretrained(hf.AutoModelForImageClassification.from_pretrained, "microsoft/resnet-50")
    images = [torch.randn(3, *size) for size in ((64, 97), (130, 70), (81, 81))]
    expected = torch.cat([model(image[None]).logits for image in images])
    assert_close(model(gl.pack(images)).logits, expected, rtol=1e-4, atol=1e-4)
