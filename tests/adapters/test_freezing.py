"""Frozen Hugging Face models, sentence transformers and pipelines, against their stock selves."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless.adapters.outputs import tensors_by_path
from tests.architectures import all_architectures, batch, compare_frozen, heads_of, small_model
from tests.small_models import pretrained

pytestmark = pytest.mark.slow
SENTENCES = ["A short one.", "This sentence has rather more words in it than the others have.", "Paris is in France."]


@pytest.mark.parametrize("name", ["bert", "mpnet", "modernbert", "gpt2", "llama", "cohere", "t5"])
def test_a_sample_runs_as_kernels_alone(name):
    head = heads_of(name)[0]
    reason, report = compare_frozen(small_model(name, head), head)
    assert reason is None and [program.torch_ops for program in report.programs] == [{}, {}]


@pytest.mark.parametrize("name", ["mixtral", "deberta-v2", "ctrl"])
def test_what_has_no_kernel_or_is_not_captured_still_runs(name):
    head = heads_of(name)[0]
    reason, report = compare_frozen(small_model(name, head), head)
    assert reason or report.programs[0].torch_ops


@pytest.mark.long
def test_every_architecture_is_right_and_most_are_captured_whole():
    eager, count = {}, 0
    for name in all_architectures():
        head = heads_of(name)[0]
        if (model := small_model(name, head)) is None:
            continue
        try:
            reason, count = compare_frozen(model, head)[0], count + 1
        except Exception as error:
            error.add_note(f"in {name}")
            raise
        eager |= {name: reason} if reason else {}
    print(f"{count - len(eager)} of {count} architectures were captured whole; not:", eager)
    assert count > 200 and len(eager) <= 0.15 * count


@torch.no_grad()
def test_hidden_states_labels_and_a_changed_config():
    model, report = small_model("bert", "sequence"), gl.FreezeReport()
    fast, inputs = gl.freeze(model, report=report), batch(model, "sequence", "right", labels=True)
    for options in ({}, {"output_hidden_states": True}, {"output_hidden_states": True}, {"return_dict": False}):
        found, expected = (each(**inputs, **options) for each in (fast, model))
        assert type(found) is type(expected)
        assert_close(
            {k: x + 0 for k, x in tensors_by_path(found).items()}, tensors_by_path(expected), atol=1e-4, rtol=0
        )
    fast.config.output_hidden_states = True
    assert len(fast(**inputs).hidden_states) == 3 and report.program_calls >= 3


@torch.no_grad()
def test_an_adapter_can_be_switched_off_and_on():
    peft, model = pytest.importorskip("peft"), small_model("bert", "base")
    inputs, options = batch(model, "base", "right", labels=False), {"init_lora_weights": False}
    without = model(**inputs).pooler_output
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["value"], **options)).eval()
    fast = gl.freeze(tuned)
    for _ in range(2):
        assert_close(fast(**inputs).pooler_output, tuned(**inputs).pooler_output, atol=1e-4, rtol=0)
        with fast.disable_adapter():
            assert_close(fast(**inputs).pooler_output, without, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_generate_gives_the_stock_tokens(name):
    model = small_model(name, heads_of(name)[0])
    inputs = batch(model, "causal", "left", labels=False) | {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(gl.freeze(model).generate(**inputs), model.generate(**inputs))


@pytest.mark.parametrize("name", ["bert", "roberta", "gpt2"])
def test_bad_ids_and_lengths_name_their_cause(name):
    model = small_model(name, "base", **{"n_positions" if name == "gpt2" else "max_position_embeddings": 40})
    fast, ids = gl.freeze(model), torch.full((2, 9), 7)
    for _ in range(2):  # before and after a capture
        with pytest.raises(IndexError, match="the id 700 is out of range for a vocabulary of 120"):
            fast(input_ids=ids * 100)
        with pytest.raises((IndexError, RuntimeError), match="the length 45 is past the model's table of 40 positions"):
            fast(input_ids=ids.repeat(1, 5))
        assert_close(fast(input_ids=ids)[0], model(input_ids=ids)[0].detach(), atol=1e-4, rtol=0)


def test_a_sentence_transformer_never_computes_its_padding():
    library, report = pytest.importorskip("sentence_transformers"), gl.FreezeReport()
    model = pretrained(library.SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    fast = gl.freeze(model, report=report)
    for texts in (SENTENCES, SENTENCES[1], SENTENCES[:2]):
        assert_close(fast.encode(texts), model.encode(texts), atol=1e-5, rtol=0)
    runners = [x for kind in fast[0].auto_model.forward._kinds.values() for x in kind.runners]
    assert report.program_calls == 3 and not report.eager_calls and all(x.program.skips_padding for x in runners)


def test_a_cross_encoder():
    library, report = pytest.importorskip("sentence_transformers"), gl.FreezeReport()
    model = pretrained(library.CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [("Where is Paris?", text) for text in SENTENCES]
    assert_close(gl.freeze(model, report=report).predict(pairs), model.predict(pairs), atol=1e-4, rtol=0)
    assert report.program_calls == 1 and not report.eager_calls


@pytest.mark.parametrize("task", ["text-classification", "token-classification"])
def test_a_pipeline_gets_a_frozen_copy_of_its_model(task):
    tokenizer = pretrained(hf.AutoTokenizer.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2")
    model, report = (
        small_model("bert", task.replace("text", "sequence").split("-")[0], vocab_size=30522),
        gl.FreezeReport(),
    )
    stock = hf.pipeline(task, model=model, tokenizer=tokenizer, device="cpu")
    fast = gl.freeze(stock, report=report)
    found, expected = (each(SENTENCES, batch_size=3) for each in (fast, stock))
    for ours, theirs in zip(found, expected, strict=True):
        pairs = zip(ours, theirs, strict=True) if isinstance(theirs, list) else [(ours, theirs)]
        assert all(a == b | {"score": pytest.approx(b["score"], abs=1e-4)} for a, b in pairs)
    assert stock.model is model and report.program_calls == 1 and not report.eager_calls


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_that_holds_a_scripted_module():
    model, x = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4)), nn.ReLU()).eval(), torch.randn(3, 4)
    assert_close(gl.freeze(model)(x), model(x))
