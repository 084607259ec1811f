"""Code that reads an output's padding gets the stock values. Code that masks it keeps the speed."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

import gapless as gl
from tests.small_models import TEXTS, assert_same_gradients, batch, pretrained, small, twins

pytestmark = pytest.mark.slow
HEAD = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))


def through_a_file(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)


READS = {
    "mean": lambda h: h.mean(1),
    "argmax": lambda h: h[..., 0].argmax(1),
    "the last position": lambda h: h[:, -1].tanh(),
    "numpy": lambda h: torch.from_numpy(np.asarray(h.detach().cpu())),
    "a list": lambda h: torch.tensor(F.linear(h, HEAD).tolist()),
    "a file": through_a_file,
    "a pickle": lambda h: pickle.loads(pickle.dumps(h.detach())),
    "a copy": lambda h: copy.deepcopy(h.detach()),
    "gl.map": lambda h: torch.stack(gl.map(lambda x: x.tanh().sum(0), h)),
    "a parameter": lambda h: torch.nn.Parameter(h.detach()) * 2,
    "a write into a plain tensor": lambda h: torch.zeros(4, 10, 32).copy_(h),
    "an LSTM": lambda h: torch.lstm(
        h, [torch.zeros(1, 4, 1)] * 2, [HEAD[:4], HEAD[:4, :1]], False, 1, 0, False, False, True
    )[0],
    "TorchScript": lambda h: torch.jit.CompilationUnit("def f(x): return x.sum(1) * x.size(1)\n").f(h),
    "a function that passes it on": lambda h: Reverse.apply(h).square().mean(1),
    "a function that reads it": Total.apply,
    "a write through a copy": lambda h: ((y := h.mT * 2).flatten(1).add_(1), y.mT.contiguous().mul_(3), y.sum(2))[2],
    "a write into its detached self": lambda h: (y := h * 1).detach().add_(h.sin()).mean(1) * y.mean(1),
}
MASKED = {
    "mean": lambda h, m: (h * m[..., None].expand(h.shape).float()).sum(1) / m.sum(1, keepdim=True),
    "max": lambda h, m: h.masked_fill(m[..., None] == 0, -torch.inf).amax(1),
    "assignment": lambda h, m: (h := h.clone()).__setitem__(m == 0, -1e9) or h.max(1)[0],
    "where": lambda h, m: torch.where(m[..., None].bool(), h, 0),
    "a product": lambda h, m: torch.einsum("btd,bt->bd", h, m.float()) + (m[:, None].float() @ h)[:, 0],
    "the first token": lambda h, m: h[:, 0],
    "the last token": lambda h, m: h[torch.arange(len(h)), m.sum(1) - 1],
    "real positions": lambda h, m: h[m.bool()],
    "each item": lambda h, m: torch.cat([x[:n] for x, n in zip(h, m.sum(1), strict=True)]),
    "a ragged batch": lambda h, m: gl.from_padded(h, m.bool()).mean(1),
    "a loss": lambda h, m: F.cross_entropy(F.linear(h, HEAD).flatten(0, 1), (m * 101 - 100).flatten()),
    "late interaction": lambda h, m: ((h @ h.mT).masked_fill(m[:, None] == 0, -9).amax(2) * m).sum(1),
    "accuracy": lambda h, m: ((F.linear(h, HEAD).argmax(-1) == 1) & m.bool()).sum(),
}


def compare(use):
    """Gives the report. The weights are spread, since a layer norm at its initial values hides errors in sums."""
    model = small("bert", "")
    model.encoder.layer[-1].output.LayerNorm.weight.data.normal_()
    stock, fast, report = twins(model)
    inputs = batch(stock)
    ours, theirs = (use(m(**inputs).last_hidden_state, inputs["attention_mask"]) for m in (fast, stock))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    if theirs.grad_fn is not None:
        ours.sin().sum().backward(), theirs.sin().sum().backward()
        assert_close(*([x.grad for x in m.parameters()] for m in (fast, stock)), rtol=1e-3, atol=2e-3)
    assert report.packed_calls == 1
    return report, type(ours)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gets_the_stock_values_and_gradients(read):
    assert compare(lambda h, mask: read(h))[0].tokens_saved == 0


@pytest.mark.parametrize("use", MASKED.values(), ids=MASKED)
def test_masking_code_computes_no_padding_and_gets_plain_tensors(use):
    report, kind = compare(use)
    assert report.tokens_saved == 19 and kind is torch.Tensor


def test_after_a_read_that_kind_of_call_runs_as_stock_and_others_stay_packed():
    _, fast, report = twins(small("bert", ""))
    inputs = batch(fast)
    with torch.no_grad():
        fast(**inputs).last_hidden_state.mean(1)
        with pytest.warns(gl.SlowPathWarning, match='padding="zeros"'):
            assert type(fast(**inputs).last_hidden_state) is torch.Tensor
    fast.train()(**inputs)
    assert report.packed_calls == 2


def test_a_read_uses_the_call_as_it_was_and_leaves_no_trace():
    import peft

    model = peft.get_peft_model(small("bert", ""), peft.LoraConfig(r=2, init_lora_weights=False))
    stock, fast, _ = twins(model.eval())
    inputs, calls = batch(stock), []
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        ours, theirs = (m(**inputs).last_hidden_state for m in (fast, stock))
    is_padding = inputs["attention_mask"] == 0
    real = ours[~is_padding]
    inputs["input_ids"].fill_(7)
    fast.train().base_model.model.encoder.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    with fast.disable_adapter():
        whole = torch.from_numpy(ours.numpy())
    assert torch.equal(whole[is_padding], theirs[is_padding]) and torch.equal(whole[~is_padding], real)
    assert not calls and fast.base_model.model.encoder.training and torch.equal(state, torch.get_rng_state())


def test_a_read_after_restore_leaves_the_model_restored():
    stock, fast, _ = twins(small("mixtral", ""))
    inputs = batch(stock)
    hidden = fast(**inputs).last_hidden_state
    gl.restore(fast)
    assert_close(hidden, stock(**inputs).last_hidden_state)
    assert not any("forward" in vars(module) for module in fast.modules())


@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning")
def test_compiled_code_takes_the_model_and_its_outputs():
    stock, fast, _ = twins(small("bert", ""))
    inputs, pool = batch(stock), torch.compile(lambda h: h.tanh().mean(1), backend="aot_eager")
    expected = stock(**inputs).last_hidden_state
    assert_close(pool(fast(**inputs).last_hidden_state), expected.tanh().mean(1))
    assert_close(torch.compile(fast, backend="eager")(**inputs).last_hidden_state, expected)


@pytest.mark.parametrize("reads", [False, True])
def test_distributed_training_gets_the_stock_gradients(reads, tmp_path):
    stock, fast, report = twins(small("bert", ""))
    inputs = batch(stock)
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for model in (torch.nn.parallel.DistributedDataParallel(fast, find_unused_parameters=True), stock):
            hidden = model(**inputs).last_hidden_state
            F.linear(hidden.mean(1) if reads else hidden[:, 0], HEAD).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*([x.grad for x in m.parameters()] for m in (fast, stock)), rtol=1e-3, atol=1e-3)
    assert report.tokens_saved == (0 if reads else 19)


@pytest.mark.parametrize("change", ["SGD", "fused AdamW", "one entry's data", "the pad token's data"])
def test_a_read_after_the_weights_changed_raises(change):
    _, fast, _ = twins(small("bert", "").train())
    hidden = fast(**batch(fast)).last_hidden_state
    hidden[:, 0, 0].sum().backward()
    if change == "SGD":
        torch.optim.SGD(fast.parameters(), 0.1).step()
    elif change == "fused AdamW":
        torch.optim.AdamW(fast.parameters(), fused=True).step()
    elif change == "one entry's data":
        fast.encoder.layer[0].output.dense.weight.data[0, 0] += 0.1
    else:
        fast.embeddings.word_embeddings.weight.data[0] += 1
    with pytest.raises(RuntimeError, match='padding="zeros"'):
        hidden.tolist()


@pytest.mark.parametrize("part", ["a late position", "an idle unit", "an expert"])
def test_a_read_after_a_write_that_no_real_token_shows_raises(part):
    options = {"hidden_act": "relu"} if part == "an idle unit" else {}
    model = small("mixtral" if part == "an expert" else "bert", "", **options)
    if part == "an idle unit":
        model.encoder.layer[0].intermediate.dense.bias.data[0] = -100
    elif part == "an expert":
        model.layers[0].mlp.experts.gate_up_proj.data[0] = 0
    _, fast, _ = twins(model)
    inputs = {name: F.pad(x, (0, 2)) for name, x in batch(fast).items()}
    hidden = fast(**inputs).last_hidden_state
    if part == "a late position":
        fast.embeddings.position_embeddings.weight.data[11, 0] += 1
    elif part == "an idle unit":
        fast.encoder.layer[0].output.dense.weight.data[:, 0] += 1
    else:
        fast.layers[0].mlp.experts.down_proj.data[0] += 1
    with pytest.raises(RuntimeError, match='padding="zeros"'):
        hidden.tolist()


@pytest.mark.parametrize("layer", [1, -1])
@pytest.mark.parametrize(
    ("pool", "change"),
    [
        (lambda h: h.mean(1), lambda g: None),
        (lambda h: h[:, 0], lambda g: g + 1),
        (lambda h: h[:, 0], torch.Tensor.neg_),
    ],
)
def test_a_hook_is_called_once_with_the_whole_gradient(layer, pool, change):
    stock, fast, _ = twins(small("bert", ""))
    inputs, results = batch(stock), []
    for model in (fast, stock):
        output, seen = model(**inputs, output_hidden_states=True), []
        output.hidden_states[layer].register_hook(lambda g, seen=seen: seen.append(g.clone()) or change(g))
        F.linear(pool(output.hidden_states[-1]) + output.pooler_output, HEAD).square().sum().backward()
        results.append((seen, [x.grad for x in model.parameters()]))
    assert_close(*results, rtol=1e-3, atol=2e-3)


def test_a_hook_that_changes_the_gradient_of_padding_that_was_read_raises():
    _, fast, _ = twins(small("bert", ""))
    hidden = fast(**batch(fast)).last_hidden_state
    hidden.register_hook(torch.neg)
    with pytest.raises(RuntimeError, match="Run the step again"):
        hidden.mean(1).square().sum().backward()


def test_with_dropout_a_read_keeps_the_real_values():
    _, fast, _ = twins(small("bert", "").train())
    inputs = batch(fast)
    hidden, real = fast(**inputs).last_hidden_state, inputs["attention_mask"].bool()
    before = hidden[real]
    assert torch.equal(torch.tensor(hidden.tolist())[real], before)


@pytest.mark.parametrize("pool", [lambda h: h[:, 0], lambda h: h.mean(1)], ids=["first", "mean"])
def test_gradients_with_respect_to_outputs(pool):
    stock, fast, _ = twins(small("bert", ""))
    inputs, results = batch(stock), []
    for model in (fast, stock):
        states = model(**inputs, output_hidden_states=True).hidden_states
        states[-1].retain_grad()
        loss = F.linear(pool(states[-1]), HEAD).square().sum()
        loss.backward(retain_graph=True)
        results.append((states[-1].grad.clone(), torch.autograd.grad(loss, states[1])))
    assert_close(*results)


@pytest.mark.parametrize("pool", [lambda h: h[:, 0], lambda h: h.mean(1)], ids=["first", "mean"])
def test_a_batch_of_gradients(pool):
    stock, fast, _ = twins(small("bert", ""))
    inputs, seeds, results = batch(stock), torch.randn(3, 4, 32), []
    for model in (fast, stock):
        states = model(**inputs, output_hidden_states=True).hidden_states
        wanted = states[1], model.encoder.layer[0].attention.self.query.weight
        results.append(torch.autograd.grad(pool(states[-1]), wanted, seeds, is_grads_batched=True))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("side", ["right", "left"])
def test_zeros_are_plain_tensors(side):
    stock, fast, report = twins(small("bert", ""), padding="zeros")
    inputs = batch(stock, side)
    for _ in range(2):
        ours, theirs = fast(**inputs), stock(**inputs)
        expected = theirs.last_hidden_state * inputs["attention_mask"][..., None]
        assert type(ours.last_hidden_state) is torch.Tensor
        assert_close((ours.last_hidden_state, ours.pooler_output), (expected, theirs.pooler_output))
    assert_same_gradients(ours.last_hidden_state[..., 0].sum(), fast, expected[..., 0].sum(), stock, atol=1e-4)
    assert report.packed_calls == 2
    with pytest.raises(ValueError, match='"exact" or "zeros"'):
        gl.accelerate(fast, padding="none")


@pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore::gapless.SlowPathWarning")
def test_training_stays_packed_after_an_evaluation_that_read_the_padding(tmp_path):
    _, fast, report = twins(small("llama", "ForCausalLM").to(torch.bfloat16))
    inputs = batch(fast)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    data = [{name: x[n] for name, x in inputs.items()} for n in range(4)]
    arguments = hf.TrainingArguments(
        tmp_path, max_steps=3, eval_strategy="steps", eval_steps=1, use_cpu=True, disable_tqdm=True, save_strategy="no"
    )
    hf.Trainer(fast, arguments, train_dataset=data, eval_dataset=data, compute_metrics=lambda _: {}).train()
    assert report.packed_calls == 3 + 1 and list(report.stock_calls.values()) == [2]


@pytest.mark.long
@torch.no_grad()
def test_question_answering_gives_the_stock_spans():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    stock, fast, _ = twins(pretrained(hf.AutoModelForQuestionAnswering.from_pretrained, name))
    inputs = hf.AutoTokenizer.from_pretrained(name)(["Who is it?"] * 3, TEXTS, padding=True, return_tensors="pt")
    ours, theirs = fast(**inputs), stock(**inputs)
    assert_close([ours[name].argmax(1) for name in ours], [theirs[name].argmax(1) for name in theirs])


@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning")
@pytest.mark.parametrize("task", ["token-classification", "feature-extraction"])
def test_a_pipeline_gets_zeros_only_if_it_discards_the_padding(task):
    tokenizer = pretrained(hf.AutoTokenizer.from_pretrained, "google-bert/bert-base-uncased")
    model = small("bert", "ForTokenClassification" if task == "token-classification" else "")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    pipeline, report = hf.pipeline(task, model, tokenizer=tokenizer, batch_size=3), gl.AccelerateReport()
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")

    def results():
        found = pipeline(TEXTS)
        return [[word["score"] for word in text] for text in found] if task == "token-classification" else found

    expected = results(), model(**inputs)[0]
    assert gl.accelerate(pipeline, report=report) is pipeline
    assert_close(results(), expected[0], rtol=1e-4, atol=1e-4)
    assert report.packed_calls == 1 and report.tokens_saved == (24 if task == "token-classification" else 0)
    assert_close(model(**inputs)[0], expected[1])
    assert "forward" not in vars(gl.restore(pipeline)) | vars(model)
