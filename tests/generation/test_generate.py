"""`model.generate` against the stock model's."""

import copy
import inspect
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gapless as gl
from gapless.generation import cpu
from tests.generators import assert_same_generation, inputs_for, lively, pair
from tests.small_models import assert_same_output

FAMILIES = ["llama", "mistral", "gpt2", "t5", "bart"]
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
MODES = [
    {},
    {"eos_token_id": None},
    {"use_cache": False},
    {"repetition_penalty": 1.5, "min_new_tokens": 3, "no_repeat_ngram_size": 2},
    {"do_sample": True, "top_p": 0.9, "temperature": 1.5, "num_return_sequences": 2},
    {"do_sample": True, "top_k": 0},
    {"num_beams": 3},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0, "early_stopping": "never"},
    {"num_beams": 2, "early_stopping": True, "no_repeat_ngram_size": 2, "pad_token_id": 3},
    {"num_beams": 2, "length_penalty": -1.0, "eos_token_id": 5},
    {"num_beams": 2, "do_sample": True},
    {"num_beams": 2, "prefix_allowed_tokens_fn": lambda item, ids: [5, 20 + item, 30 + len(ids) % 3, 40, 41]},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_mode_gives_the_stock_result(family):
    stock, fast = pair(family)
    inputs = inputs_for(stock)
    for n, mode in enumerate(MODES):
        assert_same_generation(fast, stock, inputs, **mode)
        if n % 2 == 0:
            assert_same_generation(fast, stock, inputs, **mode, **EVERYTHING)


@settings(max_examples=20)
@given(
    st.sampled_from(["mistral", "bart"]),
    st.lists(st.lists(st.integers(12, 14), min_size=1, max_size=70), min_size=1, max_size=5),
    st.integers(0, 40),
    st.integers(1, 3),
)
def test_prompts_that_share_starts_and_span_passes(family, tails, shared, beams):
    stock, fast = pair(family)
    items = [torch.tensor([*range(9, 9 + shared), *tail]) for tail in tails]
    ids = torch.nn.utils.rnn.pad_sequence(items, True, padding_side="right" if family == "bart" else "left")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu.Runner, "most_tokens", 53)
        inputs = {"input_ids": ids, "attention_mask": ids.sign()}
        assert_same_generation(fast, stock, inputs, num_beams=beams, max_new_tokens=4, **EVERYTHING)


def test_positions_that_count_the_padding_are_kept():
    stock, fast = pair("bart")
    start = torch.tensor([[2, 2, 2, 9, 8], [2, 2, 2, 9, 8], [2, 9, 8, 9, 8], [2, 2, 9, 8, 8]])
    mask = (torch.arange(5) >= torch.tensor([[2], [0], [0], [1]])).long()
    inputs = inputs_for(stock) | {"decoder_input_ids": start, "decoder_attention_mask": mask}
    assert_same_generation(fast, stock, inputs, **EVERYTHING)


def test_only_real_tokens_are_computed_and_a_shared_start_once():
    _, fast = pair("llama")
    ids = torch.tensor([[0, 0, 20, 21, 22, 23], [20, 21, 22, 30, 31, 32], [0, 0, 0, 0, 0, 40]])
    tally = fast.generate.tally
    before = tally.tokens - tally.tokens_saved

    class Ends(hf.StoppingCriteria):
        def __call__(self, ids, scores):
            return ids.size(1) >= torch.tensor([7, 9, 12])

    options = {"stopping_criteria": [Ends()], "min_new_tokens": 9, "max_new_tokens": 9}
    assert fast.generate(ids, attention_mask=ids.sign(), **options).shape == (3, 12)
    assert tally.tokens - tally.tokens_saved - before == (4 + 3 + 1) + (0 + 2 + 5)


@pytest.mark.parametrize("beams", [1, 2])
def test_processors_criteria_and_streamers_see_what_they_do_with_stock(beams):
    seen = []
    for model in pair("llama"):
        torch.manual_seed(0)
        log = []

        class Streamer:
            put = log.append

            def end(self):
                self.put(torch.tensor(-1))

        def processor(ids, scores, log=log):
            log.extend([ids[:, :10].clone() if beams > 1 else ids.clone(), torch.tensor([*ids.shape, *scores.shape])])
            return scores.flip(1)

        options = {"logits_processor": [processor], "stopping_criteria": [lambda ids, _: ids[:, -1] == 20]}
        streamer = Streamer() if beams == 1 else None
        log.append(model.generate(**inputs_for(model), **options, num_beams=beams, streamer=streamer, max_length=25))
        seen.append(log)
    assert_close(*seen)


@pytest.mark.parametrize("family, beams", [("mistral", 1), ("llama", 2), ("t5", 1)])
def test_the_returned_cache_is_the_stock_one(family, beams):
    stock, fast = pair(family)
    inputs = inputs_for(stock) | {"num_beams": beams, "max_new_tokens": 5, "eos_token_id": None} | EVERYTHING
    assert_same_output(fast.generate(**inputs), stock.generate(**inputs))


def test_a_conversation_goes_on_from_the_returned_cache():
    stock, fast = pair("llama", gl.accelerate)
    outputs = []
    for model in (fast, stock):
        first = model.generate(torch.tensor([[20, 21, 22]]), max_new_tokens=3, return_dict_in_generate=True)
        name = list(first)[-1]
        ids = torch.cat((first.sequences, torch.tensor([[30, 31]])), 1)
        outputs.append(model.generate(ids, **{name: copy.deepcopy(first[name])}, max_new_tokens=5))
    assert_close(*outputs)


def test_a_cache_that_is_read_after_the_weights_change_raises():
    model = gl.accelerate(lively("gpt2"))
    cache = model.generate(**inputs_for(model), max_new_tokens=2, return_dict_in_generate=True)[-1]
    model.transformer.ln_f.bias.data += 1
    for _ in range(2):
        with pytest.raises(RuntimeError, match="weights have changed"):
            cache.get_seq_length()


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_an_accelerated_model_follows_its_weights(family):
    stock = lively(family)
    fast, inputs = gl.accelerate(copy.deepcopy(stock)), inputs_for(stock)
    assert_same_generation(fast, stock, inputs, **EVERYTHING)
    for change in (lambda x: x.data.mul_(1.1), lambda x: setattr(x, "data", x.data * 0.8)):
        for x in itertools.chain(fast.parameters(), stock.parameters()):
            change(x)
        assert_same_generation(fast, stock, inputs, **EVERYTHING)


def test_an_adapter_can_be_switched_off_and_on():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    stock = peft.get_peft_model(lively("llama"), config).eval()
    report, inputs = gl.AccelerateReport(), inputs_for(stock) | {"max_new_tokens": 9}
    fast = gl.accelerate(copy.deepcopy(stock), report=report)
    for _ in range(2):
        assert_close(fast.generate(**inputs), stock.generate(**inputs))
        with fast.disable_adapter(), stock.disable_adapter():
            assert_close(fast.generate(**inputs), stock.generate(**inputs))
    assert report.packed_calls == 4 and not report.stock_calls
    assert gl.generate(fast, [[20, 21]], max_new_tokens=1) == [[stock.generate(torch.tensor([[20, 21]]))[0, 2]]]


@pytest.mark.parametrize(
    "family, dtype, make",
    [("llama", torch.bfloat16, gl.freeze), ("t5", torch.bfloat16, gl.accelerate), ("gpt2", torch.float16, gl.freeze)],
)
def test_half_weights_compute_in_fp32(family, dtype, make):
    model = lively(family).to(dtype)
    exact, fast = copy.deepcopy(model).float(), make(model)
    assert_same_generation(fast, exact, inputs_for(exact), num_beams=2, **EVERYTHING)
    assert {x.dtype for x in fast.parameters()} == {dtype}


def test_pruned_weights():
    stock = lively("llama")
    gl.sparse.prune(stock.model.layers, 0.9)
    assert_same_generation(gl.freeze(stock), stock, inputs_for(stock), **EVERYTHING)


def test_what_is_not_covered_runs_as_stock_and_says_why():
    stock, report = lively("llama"), gl.AccelerateReport()
    fast, inputs = gl.accelerate(copy.deepcopy(stock), parts="ragged", report=report), inputs_for(stock)
    embeddings = {"inputs_embeds": stock.get_input_embeddings()(inputs["input_ids"]).detach()}
    empty = inputs | {"attention_mask": inputs["attention_mask"] * torch.tensor([[1], [0], [1], [1]])}
    calls = {
        "not padded on the left": {name: x.flip(1) for name, x in inputs.items()},
        "is empty": empty,
        "positions": inputs | {"position_ids": torch.arange(10).repeat(4, 1) * 2},
        "hidden states": inputs | {"output_hidden_states": True},
        "static": inputs | {"cache_implementation": "static"},
        "no int64 ids": embeddings,
    }
    for reason, arguments in calls.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("gapless.adapters.transformers.warn_once", lambda _: None)
            assert_same_generation(fast, stock, arguments, is_packed=False, max_new_tokens=3)
        assert any(reason in x for x in report.stock_calls), reason
    one = {"input_ids": torch.tensor([[20, 21, 20, 21]])}
    assert_same_generation(fast, stock, one, is_packed=False, prompt_lookup_num_tokens=2)
    for model in (fast, stock):
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: -output)
    assert_same_generation(fast, stock, one, is_packed=False)
    assert not fast.generate.tally.packed


def test_a_model_whose_cached_steps_differ_runs_as_stock():
    class Hotter(hf.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, position_ids=None, **options):
            output = super().forward(input_ids, attention_mask, position_ids, **options)
            output.logits = output.logits.flip(2) if options["use_cache"] else output.logits
            return output

    stock = lively("llama")
    stock.__class__ = Hotter
    fast = gl.accelerate(copy.deepcopy(stock))
    assert_same_generation(fast, stock, {"input_ids": torch.tensor([[20, 21]])}, is_packed=False)
    assert "in generate, its logits are not the same with a cache as without" in fast.generate.tally.stock


def test_a_window_far_longer_than_the_probe_is_found():
    stock = lively("mistral")
    stock.config.sliding_window = 300
    inputs = {"input_ids": torch.randint(12, 50, (1, 400))}
    assert_same_generation(gl.freeze(stock), stock, inputs, max_new_tokens=20_000, **EVERYTHING)


def test_bad_ids_and_lengths_fail_as_they_do_for_stock():
    stock = lively("gpt2", n_positions=20)
    fast = gl.accelerate(copy.deepcopy(stock))
    for ids in ([[3, 50]], [[-1, 3]], [[3] * 21], [[3] * 18]):
        with pytest.raises(IndexError):
            fast.generate(torch.tensor(ids), max_new_tokens=5, eos_token_id=None)
    assert_same_generation(fast, stock, {"input_ids": torch.tensor([[3] * 18])}, max_new_tokens=3, eos_token_id=None)


def test_an_interrupt_leaves_the_model_usable():
    stock, fast = pair("t5")

    def interrupt(ids, scores):
        if ids.size(1) == 3:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        fast.generate(**inputs_for(stock), logits_processor=[interrupt], num_beams=2)
    with pytest.raises(KeyboardInterrupt):
        gl.generate(fast, [[20], [21]], logits_processor=[interrupt])
    assert_same_generation(fast, stock, inputs_for(stock))


def test_threads_generate_at_once():
    stock, fast = pair("llama")
    calls = [inputs_for(stock, lengths=(n, 10 - n)) | {"max_new_tokens": 20} for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: fast.generate(**inputs), calls))
    assert_close(found, [stock.generate(**inputs) for inputs in calls])


@pytest.mark.parametrize("make", [gl.freeze, gl.accelerate])
def test_a_saved_copy_generates_with_its_own_weights(make):
    stock, fast = pair("llama", make)
    torch.save(fast, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded.generate.model is loaded and inspect.signature(loaded.generate) == inspect.signature(stock.generate)
    assert_same_generation(loaded, stock, inputs_for(stock))
    assert "generate" not in vars(gl.restore(loaded))


@pytest.mark.parametrize("family", ["mistral", "t5", "gpt2"])
def test_the_triton_kernels_give_the_stock_result(device, family, monkeypatch):
    monkeypatch.setattr("gapless.generation.cache._LEAST_PAGES", 4)  # the interpreter can't reach a second block
    stock = lively(family).to(device)
    inputs = {name: x.to(device) for name, x in inputs_for(stock, lengths=(3, 7)).items()}
    fast = gl.accelerate(copy.deepcopy(stock), parts="ragged")
    assert_same_generation(fast, stock, inputs, num_beams=2, max_new_tokens=3, **EVERYTHING)
