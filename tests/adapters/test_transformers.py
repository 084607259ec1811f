"""The stock model on the same padded batch is the oracle."""

import copy
import gc
import inspect
import io
import pickle
import threading
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import gapless as gl
from gapless.adapters.transformers import PackedForward
from tests.oracle import assert_matches_items, randn
from tests.small_models import SMALL, TEXTS, assert_same_gradients, assert_same_output, batch, pretrained, small, twins

pytestmark = pytest.mark.slow
HEADS = [
    *((family, head) for family in ("bert", "roberta", "distilbert") for head in ("", "ForMaskedLM")),
    *((family, "ForSequenceClassification") for family in ("bert", "roberta", "distilbert", "gpt2", "llama")),
    *((family, "ForCausalLM") for family in ("gpt2", "llama", "mistral")),
    ("bert", "ForTokenClassification"),
]


@pytest.mark.parametrize(("family", "head"), HEADS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_outputs_losses_and_gradients_equal_the_stock_models(family, head, attention):
    stock, fast, report = twins(small(family, head, attn_implementation=attention))
    assert list(stock.state_dict()) == list(fast.state_dict())
    for side in ("right", "left"):
        inputs = batch(stock, side)
        mask = inputs["attention_mask"]
        if head == "ForSequenceClassification":
            inputs["labels"] = torch.tensor([0, 1, 1, 0])
        elif head:
            inputs["labels"] = (inputs["input_ids"] % 2).masked_fill(mask.cumsum(1) * mask < 2, -100)
        ours, theirs = (model(**inputs, output_hidden_states=True) for model in (fast, stock))
        if head:
            assert_same_gradients(ours.loss, fast, theirs.loss, stock)
        assert report.tokens_saved >= 15
        assert_same_output(ours, theirs)
    assert report.packed_calls == 2


@pytest.mark.parametrize("side", ["right", "left"])
def test_an_encoder_decoder_packs_both_sides(side):
    stock, fast, report = twins(small("t5", "ForSeq2SeqLM"))
    inputs, real = batch(stock, side), torch.arange(6) < torch.tensor([6, 2, 3, 1])[:, None]
    labels = torch.randint(50, real.shape).masked_fill(~real, -100)
    ours, theirs = (model(**inputs, labels=labels) for model in (fast, stock))
    assert_same_gradients(ours.loss, fast, theirs.loss, stock, atol=1e-4)
    assert report.tokens_saved == 19 + 12
    assert_same_output(ours, theirs)
    same = {"decoder_input_ids": inputs["input_ids"], "decoder_attention_mask": batch(stock)["attention_mask"].flip(0)}
    for given in ({"decoder_input_ids": torch.randint(50, (4, 10))}, same):
        assert_same_output(fast(**inputs, **given), stock(**inputs, **given))
    assert report.packed_calls == 3


@pytest.mark.parametrize(
    ("family", "head", "extra"),
    [
        ("gpt2", "ForCausalLM", lambda x: {"attention_mask": (x["input_ids"] % 2).index_fill(1, torch.tensor(0), 1)}),
        ("bert", "", lambda x: {"attention_mask": x["attention_mask"] * torch.tensor([[1], [0], [1], [1]])}),
        ("bert", "", lambda x: {name: x[name][:1] for name in x}),
        ("bert", "", lambda x: {"input_ids": None, "inputs_embeds": torch.randn(4, 10, 32)}),
        ("bert", "", lambda x: {"input_ids": torch.randint(50, (4, 10)), "position_ids": torch.randint(9, (4, 10))}),
        ("llama", "ForCausalLM", lambda x: {"logits_to_keep": 3}),
        ("llama", "ForCausalLM", lambda x: {"logits_to_keep": torch.tensor([0, 5])}),
        ("mixtral", "ForCausalLM", lambda x: {"output_router_logits": True, "labels": x["attention_mask"] * 107 - 100}),
    ],
    ids=["gaps", "an empty item", "one item", "embeddings", "positions", "logits_to_keep", "chosen logits", "routers"],
)
def test_other_calls_run_packed(family, head, extra):
    stock, fast, report = twins(small(family, head))
    inputs = batch(stock)
    inputs |= extra(inputs)
    ours, theirs = fast(**inputs), stock(**inputs)
    if "labels" in inputs:
        assert_same_gradients(ours.loss, fast, theirs.loss, stock)
    assert report.packed_calls == 1 and report.tokens_saved
    assert_same_output(ours, theirs)


@pytest.mark.parametrize(
    ("family", "head", "extra"),
    [
        (
            "bert",
            "ForQuestionAnswering",
            lambda ids: dict.fromkeys(("start_positions", "end_positions"), ids[:, 0] * 0),
        ),
        ("gpt2", "ForCausalLM", lambda ids: {"labels": ids}),
    ],
)
def test_a_loss_that_depends_on_the_padding_is_kept(family, head, extra):
    stock, fast, _ = twins(small(family, head))
    inputs = batch(stock)
    inputs |= extra(inputs["input_ids"])
    with pytest.warns(gl.SlowPathWarning, match="runs this call padded"):
        assert_same_output(fast(**inputs), stock(**inputs), tolerance=0)


TRIES = []


class Counting(hf.ConvBertModel):
    """It convolves over its padding, after it has changed its own state in several ways."""

    def __init__(self, config):
        super().__init__(config)
        self.calls, self.log, self.norm = 0, [], torch.nn.BatchNorm1d(1)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, input_ids=None, attention_mask=None):
        self.calls += 1
        self.log.append(self.calls)
        TRIES.append(self)
        self.steps += torch.rand(())
        self.norm(input_ids[:, :1].float())
        return super().forward(input_ids, attention_mask)


@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning")
def test_an_abandoned_try_leaves_no_trace_and_is_not_repeated():
    stock, fast, report = twins(Counting(hf.ConvBertConfig(**SMALL, embedding_size=32)).train())
    inputs, results = batch(stock), []
    for model in (stock, fast):
        torch.manual_seed(1)
        outputs = [model(**inputs).last_hidden_state for _ in range(3)]
        results.append((outputs, model.calls, model.log, model.state_dict(), torch.get_rng_state()))
    assert_close(*results, rtol=0, atol=0)
    assert TRIES.count(fast) == 4 and report.packed_calls == 0 and list(report.stock_calls.values()) == [3]


class Keeping(hf.BertModel):
    def forward(self, input_ids=None, attention_mask=None):
        output = super().forward(input_ids, attention_mask)
        self.kept.append({"hidden": output.last_hidden_state})
        return output


def test_a_model_that_keeps_an_activation_keeps_the_stock_one():
    model = Keeping(hf.BertConfig(**SMALL)).eval()
    model.kept = []
    stock, fast, _ = twins(model)
    inputs = batch(stock)
    with pytest.warns(gl.SlowPathWarning, match="keeps a tensor that has padding"):
        stock(**inputs), fast(**inputs)
    assert_close(fast.kept, stock.kept)


def test_bad_input_raises_the_stock_error_and_costs_later_calls_nothing():
    stock, fast, report = twins(small("bert", ""))
    inputs = batch(stock)
    with pytest.raises(IndexError):
        fast(inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, 50), inputs["attention_mask"])
    fast(**inputs)
    assert report.packed_calls == 1


def test_hooks_inside_the_model_see_the_stock_tensors():
    stock, fast, report = twins(small("bert", "ForSequenceClassification"))
    inputs, seen = batch(stock), []
    hooks = [m.bert.encoder.layer[0].register_forward_hook(lambda *call: seen.append(call[2])) for m in (stock, fast)]
    with pytest.warns(gl.SlowPathWarning, match="has a hook"):
        stock(**inputs), fast(**inputs)
    assert_close(*seen)
    hooks[1].remove()
    fast(**inputs)
    assert report.packed_calls == 1


def test_the_report_counts_calls_and_tokens():
    stock, fast, report = twins(small("bert", "ForSequenceClassification"))
    inputs = batch(stock)
    fast(**inputs), fast(**inputs), fast(inputs["input_ids"]), fast(**batch(stock, lengths=(10, 10)))
    fast(**batch(stock, lengths=(10, 10, 9, 10)))
    assert (report.packed_calls, report.tokens_saved) == (2, 38)
    assert report.stock_calls == {"it has no attention_mask": 1, "nothing is padded": 1, "under 3% of it is padding": 1}
    assert str(report).splitlines()[1:3] == [
        "2 calls ran packed, saving 38 of 80 tokens",
        "1 call ran as stock: it has no attention_mask",
    ]


@pytest.mark.parametrize("family", ["mixtral", "lfm2", "mamba"])
@pytest.mark.parametrize("beams", [1, 2])
def test_the_stock_decoding_loop_packs_its_prompts(family, beams):
    stock, fast, report = twins(small(family, "ForCausalLM", initializer_range=0.3))
    inputs = batch(stock, "left")
    options = {"max_new_tokens": 4, "num_beams": beams, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (model.generate(**inputs, **options) for model in (fast, stock))
    assert report.packed_calls == 1 and report.tokens_saved == 19 * beams
    assert_same_output(ours, theirs)


@pytest.mark.parametrize("family", ["llama", "mistral", "t5"])
@pytest.mark.parametrize("side", ["right", "left"])
@torch.no_grad()
def test_a_returned_cache_continues_as_the_stock_one(family, side):
    stock, fast, report = twins(small(family, "ForSeq2SeqLM" if family == "t5" else "ForCausalLM"))
    inputs, ids, outputs = batch(stock, side), torch.randint(50, (4, 2)), []
    for model in (fast, stock):
        if family == "t5":
            first = model(**inputs, decoder_input_ids=ids)
            rest = {"encoder_outputs": (first.encoder_last_hidden_state,), "decoder_input_ids": ids, **inputs}
        else:
            first = model(**inputs)
            rest = {"input_ids": ids, "attention_mask": torch.cat([inputs["attention_mask"], ids * 0 + 1], 1)}
        outputs.append(model(**rest, past_key_values=first.past_key_values))
    assert_close(outputs[0].logits, outputs[1].logits)
    assert report.tokens_saved == 19
    assert_same_output(*outputs)


@torch.no_grad()
def test_a_cache_that_is_continued_with_no_mask_has_its_padding():
    stock, fast, _ = twins(small("llama", "ForCausalLM"))
    inputs, ids = batch(stock), torch.randint(50, (4, 1))
    assert_same_output(*(m(ids, past_key_values=m(**inputs).past_key_values) for m in (fast, stock)))


@pytest.mark.parametrize("family", ["llama", "bloom", "mixtral", "mamba", "t5"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    options = {"dropout_rate": 0.0} if family == "t5" else {}
    stock, fast, report = twins(small(family, "ForSeq2SeqLM" if family == "t5" else "ForCausalLM", **options).train())
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = batch(stock)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for model in (fast, stock):
        model(**inputs).loss.backward()
    assert_close(*([x.grad for x in model.parameters()] for model in (fast, stock)), rtol=1e-3, atol=1e-4)
    assert report.packed_calls == 1


def test_eager_attention_keeps_its_second_derivative():
    stock, fast, report = twins(small("bert", "ForSequenceClassification", attn_implementation="eager").double())
    inputs, penalties = batch(stock) | {"labels": torch.tensor([0, 1, 1, 0])}, []
    for model in (fast, stock):
        grads = torch.autograd.grad(model(**inputs).loss, [*model.parameters()], create_graph=True)
        penalties.append(sum(grad.square().sum() for grad in grads))
    assert_same_gradients(penalties[0], fast, penalties[1], stock, atol=1e-9)
    assert report.packed_calls == 1


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_autocast_gives_the_stock_dtypes(attention):
    stock, fast, report = twins(small("llama", "ForCausalLM", attn_implementation=attention))
    inputs = batch(stock)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = fast(**inputs), stock(**inputs)
    assert_same_output(ours, theirs, tolerance=0.03)
    assert report.packed_calls == 1


def test_a_replica_runs_packed_on_its_own_weights():
    """As `nn.DataParallel` makes it, which needs GPUs."""
    stock, fast, report = twins(small("mixtral", "ForSequenceClassification"))
    replicas = {module: module._replicate_for_data_parallel() for module in fast.modules()}
    for module, replica in replicas.items():
        replica._modules.update({name: replicas[child] for name, child in module.named_children()})
        vars(replica).update({name: None if x is None else 2 * x for name, x in module._parameters.items()})
    for x in stock.parameters():
        x.data *= 2
    inputs = batch(stock)
    assert_close(replicas[fast](**inputs).logits, stock(**inputs).logits)
    assert report.packed_calls == 1


def test_threads_share_a_model():
    stock, fast, report = twins(small("bert", "ForSequenceClassification"))
    batches, found = [batch(stock, lengths=(n, 9, 3)) for n in range(1, 7)], {}
    threads = [threading.Thread(target=lambda n=n: found.update({n: fast(**batches[n]).logits})) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close([found[n] for n in range(6)], [stock(**inputs).logits for inputs in batches])
    assert not report.stock_calls


def test_a_forward_that_version_0_1_pickled_opens():
    forward = pickle.loads((Path(__file__).parents[1] / "saved" / "forward-0.1.pickle").read_bytes())
    stock = small("bert", "ForSequenceClassification")
    forward._model, inputs = stock, batch(stock)  # left out of the file, which would then need one transformers
    assert type(forward) is PackedForward
    assert_close(forward(**inputs).logits, stock(**inputs).logits)
    assert forward.tally.packed == 1


def test_an_accelerated_model_keeps_its_signature_and_survives_copying():
    stock, fast, _ = twins(small("bert", ""))
    forward, inputs, file = fast.forward, batch(stock), io.BytesIO()
    assert gl.accelerate(fast).forward is forward and inspect.signature(forward) == inspect.signature(stock.forward)
    torch.save(fast, file)
    copies = [copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    fast.pooler.dense.bias.data += 1
    for twin in copies:
        assert_same_output(twin(*inputs.values()), stock(**inputs))


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama"])
def test_ragged_inputs_stay_ragged(family):
    stock, fast, _ = twins(small(family, ""))
    items = [torch.randint(3, 50, (n,)) for n in (4, 9, 1)]
    ids = gl.pack(items)
    for extra in ({}, {"attention_mask": torch.ones_like(ids)}, {"attention_mask": ids.mask()}):
        hidden = fast(input_ids=ids, **extra).last_hidden_state
        assert_close(list(hidden), [stock(item[None]).last_hidden_state[0] for item in items])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("google-bert/bert-base-uncased", ""),
        ("distilbert/distilbert-base-uncased", "ForMaskedLM"),
        ("FacebookAI/roberta-base", "ForMaskedLM"),
        ("openai-community/gpt2", "ForCausalLM"),
        ("google-t5/t5-small", "ForSeq2SeqLM"),
    ],
)
@torch.no_grad()
def test_pretrained_models_give_the_same_outputs_and_tokens(name, head):
    stock, fast, report = twins(pretrained(getattr(hf, f"AutoModel{head}").from_pretrained, name))
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for side in ("right", "left"):
        inputs = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
        extra = {"labels": torch.tensor([[5, 6, 1]] * 3)} if stock.config.is_encoder_decoder else {}
        assert_same_output(fast(**inputs, **extra), stock(**inputs, **extra))
    assert report.packed_calls == 2
    if stock.can_generate():
        assert torch.equal(*(model.generate(**inputs, max_new_tokens=5, do_sample=False) for model in (fast, stock)))


def test_sentence_transformers_encode_runs_packed():
    from sentence_transformers import SentenceTransformer

    stock, fast, report = twins(pretrained(SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2"))
    for options in ({"convert_to_tensor": True}, {"output_value": "token_embeddings"}, {}):
        assert_close(*(model.encode(TEXTS, **options) for model in (fast, stock)))
    assert report.packed_calls == 3 and report.tokens_saved == 3 * 24


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("variant", ["plain", "checkpointing", "reentrant checkpointing", "lora"])
def test_trainer_fine_tunes_and_resumes_as_with_the_stock_model(variant, tmp_path):
    base = small("bert", "ForSequenceClassification", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    data = [{"input_ids": torch.randint(3, 50, (2 + n * 5 % 11,)), "labels": n % 2} for n in range(16)]
    report = gl.AccelerateReport()

    def collate(examples):
        ids = gl.pack(example["input_ids"] for example in examples)
        labels = torch.tensor([example["labels"] for example in examples])
        return {"input_ids": ids.padded(), "attention_mask": ids.mask().long(), "labels": labels}

    def train(folder, prepare, resume=None):
        torch.manual_seed(1)
        model = copy.deepcopy(base)
        if variant == "lora":
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))
        arguments = hf.TrainingArguments(
            tmp_path / folder, per_device_train_batch_size=4, max_steps=4, save_steps=2, optim="sgd", learning_rate=0.5,
            gradient_checkpointing="checkpointing" in variant, use_cpu=True, disable_tqdm=True,
            gradient_checkpointing_kwargs={"use_reentrant": "reentrant" in variant},
        )  # fmt: skip
        trainer = hf.Trainer(prepare(model), arguments, data_collator=collate, train_dataset=data)
        trainer.train(resume_from_checkpoint=resume)
        return model.state_dict()

    expected = train("stock", lambda model: model)
    assert_close(train("fast", lambda model: gl.accelerate(model, report=report)), expected)
    assert report.packed_calls == 4
    assert_close(train("resumed", gl.accelerate, str(tmp_path / "fast/checkpoint-2")), expected)
    if variant == "plain":
        assert_close(type(base).from_pretrained(tmp_path / "fast/checkpoint-4").state_dict(), expected)


@torch.no_grad()
def test_resnet_50_gives_each_image_what_it_gives_alone():
    model = pretrained(hf.AutoModelForImageClassification.from_pretrained, "microsoft/resnet-50")
    images = [torch.randn(3, *size) for size in ((64, 97), (130, 70), (81, 81))]
    expected = torch.cat([model(image[None]).logits for image in images])
    assert_close(model(gl.pack(images)).logits, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("facebook/dinov2-small", [(3, 112, 112), (3, 224, 224), (3, 98, 154)], {}),
        pytest.param(
            "google/vit-base-patch16-224",
            [(3, 112, 112), (3, 224, 224), (3, 96, 160)],
            {"interpolate_pos_encoding": True},
            marks=pytest.mark.long,
        ),
        pytest.param("facebook/wav2vec2-base-960h", [(16000,), (9000,), (24000,)], {}, marks=pytest.mark.long),
    ],
)
def test_a_pretrained_encoder_gives_each_size_its_own_answer(name, shapes, options):
    model, items = pretrained(hf.AutoModel.from_pretrained, name), [torch.randn(shape) for shape in shapes]
    found = model(gl.pack(items, (1, 2) if len(shapes[0]) == 3 else 0), **options).last_hidden_state
    for ours, item in zip(found.unbind(), items, strict=True):
        alone = model(item[None], **options).last_hidden_state[0]
        assert ours.shape == alone.shape and (ours - alone).norm() < 1e-4 * alone.norm()


def test_vit_takes_its_own_size_among_others():
    model = hf.ViTModel(hf.ViTConfig(**SMALL, image_size=8, patch_size=2)).double()
    assert_matches_items(
        lambda images: model(images, interpolate_pos_encoding=True).last_hidden_state,
        randn([(3, 8, 8), (3, 4, 16), (3, 6, 6)]),
        ragged_dims=(1, 2),
        parameters=model.parameters(),
    )


@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("t5", "eager"), ("mamba", None)])
def test_a_call_leaves_no_tensor_for_the_garbage_collector(family, attention):
    """Activations in a reference cycle would stay in memory until the next collection."""
    head = "ForSeq2SeqLM" if family == "t5" else "ForCausalLM"
    _, fast, _ = twins(small(family, head, attn_implementation=attention))
    inputs = batch(fast)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)

    def step():
        output = fast(**inputs)
        (output.loss + output.logits[:, 0].sum()).backward()

    step()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step()
        gc.collect()
        assert [type(x) for x in gc.garbage if issubclass(type(x), torch.Tensor)] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
