"""What passes between the host and a GPU in a step. The CPU stands in for the device, and no kernel runs."""

import collections
import contextlib
import copy
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

import gapless as gl
from gapless.kernels import devices, offsets
from tests.generators import inputs_for, lively
from tests.small_models import SMALL, batch, small

pytest.importorskip("triton")

from gapless.generation.gpu import Runner
from gapless.jit.gpu import GpuKernel
from gapless.kernels.first_run import Guarded

WAITS = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::_unique2"}


@contextlib.contextmanager
def traffic():
    """Counts launches of our kernels, uploads and their bytes, and waits. `arguments` lists each launch's."""
    counts, host_tensor, numpy = collections.Counter(), devices.host_tensor, torch.Tensor.numpy
    counts.arguments = []

    def start(kernel, programs, tile, arguments):
        counts["launches"] += 1
        counts.arguments.append([programs, tile, *(x for x in arguments.values() if not isinstance(x, torch.Tensor))])
        for name in ("out", "c", "query_grad", "key_grad", "value_grad"):
            if arguments.get(name) is not None:
                arguments[name].zero_()

    def upload(array):
        counts.update(uploads=1, bytes=array.nbytes)
        return host_tensor(array)

    def download(x, **options):
        counts["waits"] += sys._getframe(1).f_code not in (offsets.checked.__code__, download.__code__)
        return numpy(x, **options)

    with pytest.MonkeyPatch.context() as patch, torch.profiler.profile() as profile:
        patch.setattr(devices, "GPUS", {"cpu"})
        patch.setattr(devices, "host_tensor", upload)
        patch.setattr(torch.Tensor, "numpy", download)
        patch.setattr(Guarded, "is_sound", lambda *_: True)
        patch.setattr(GpuKernel, "start", start)
        yield counts
    counts["waits"] += sum(event.name in WAITS for event in profile.events())


def training_step(model, lengths, **inputs):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    with traffic() as counts:
        model(input_ids=mask * 5, attention_mask=mask, **inputs).loss.backward()
    return counts


def test_a_bert_step_has_three_launches_a_layer_and_no_other_cost_that_grows():
    found = []
    for layers in (2, 5):
        config = hf.BertConfig(
            **SMALL | {"num_hidden_layers": layers}, attention_probs_dropout_prob=0, hidden_dropout_prob=0
        )
        model = gl.accelerate(hf.BertForSequenceClassification(config).train())
        found.append(training_step(model, [40 + layers, 9, 23], labels=torch.tensor([0, 1, 0])))
    assert [counts["launches"] for counts in found] == [6, 15]
    assert all(counts["uploads"] <= 9 and counts["waits"] <= 12 for counts in found), found


@pytest.mark.parametrize("family", ["t5", "mpnet"])
def test_a_learned_bias_uploads_nothing_for_each_pair_of_tokens(family):
    lengths = [400, 250, 333]
    if family == "t5":
        model, labels = small("t5", "ForSeq2SeqLM"), torch.ones(3, 4, dtype=torch.int64)
    else:
        model, labels = hf.MPNetForSequenceClassification(hf.MPNetConfig(**SMALL)), torch.tensor([0, 1, 0])
    counts = training_step(gl.accelerate(model), lengths, labels=labels)
    assert counts["launches"] and counts["bytes"] < 100 * sum(lengths)


def test_attention_by_hand_uploads_nothing_for_each_pair_of_tokens():
    x, bias = gl.pack([torch.randn(n, 4, requires_grad=True) for n in (400, 250)]), torch.randn(400, 400)
    with traffic() as counts:
        scores = (x @ x.mT + bias).tril()
        ((scores + scores.mT).softmax(2) @ x).sum().backward()
    assert counts["bytes"] < 100 * 650


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_decoding_step_is_one_upload_and_the_same_launches_each_time(monkeypatch, family):
    monkeypatch.setattr(devices, "GPUS", {"cpu"})
    steps, run = [], Runner.run

    def counted(runner, work, logits):
        with traffic() as counts:
            run(runner, work, logits)
        steps.append(counts)

    monkeypatch.setattr("gapless.generation.prepared.Forward.check", lambda *_: None)
    monkeypatch.setattr(Guarded, "is_sound", lambda *_: True)
    monkeypatch.setattr(GpuKernel, "start", lambda *_: None)
    monkeypatch.setattr(Runner, "run", counted)
    model = gl.accelerate(lively(family))
    model.generate(**inputs_for(model), max_new_tokens=4, min_new_tokens=4)
    for counts in steps[-3:]:
        assert (counts["launches"], counts["uploads"], counts["waits"]) == (6 if family == "t5" else 4, 1, 0)
        assert counts.arguments == steps[-1].arguments


@pytest.fixture
def capturing(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("gapless.") and "is_capturing" in vars(module):
            monkeypatch.setattr(module, "is_capturing", lambda device: True)


def test_a_captured_call_takes_nothing_from_its_masks_values(capturing):
    model = gl.accelerate(small("bert", ""), report=(report := gl.AccelerateReport()))
    with traffic() as counts:
        model(**batch(model))
    assert not report.packed_calls and not counts["uploads"] and "CUDA graph" in str(report)


def test_a_captured_step_shares_no_table_with_a_cache(capturing):
    x = gl.pack([torch.randn(n, 4) for n in (5, 3)])
    with traffic() as counts:
        x.sum(1), x.sum(1)
        with pytest.raises(RuntimeError, match="CUDA graph can't hold this call, which reads an attention mask"):
            F.scaled_dot_product_attention(x, x, x, torch.ones(5, 5).tril() > 0)
    assert counts["uploads"] == 2


def replayed(run, change):
    """What a graph of `run` gives after `change`."""
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    change()
    graph.replay()
    return out


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@torch.no_grad()
def test_graphs_of_a_frozen_model_and_of_a_ragged_batch_follow_their_inputs():
    stock = small("bert", "").cuda()
    frozen = gl.freeze(stock)
    inputs, other = ({k: x.cuda() for k, x in batch(stock, lengths=n).items()} for n in ((4, 9, 1), (10, 2, 6)))
    out = replayed(lambda: frozen(**inputs)[0], lambda: [inputs[name].copy_(other[name]) for name in inputs])
    assert_close(out, stock(**other)[0], atol=1e-4, rtol=1e-4)

    x = gl.pack([torch.randn(n, 16, device="cuda") for n in (70, 3)])
    out = replayed(lambda: F.scaled_dot_product_attention(x, x, x).mean(1), x.normal_)
    assert_close(out, F.scaled_dot_product_attention(x, x, x).mean(1))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_decoding_steps_run_from_graphs(monkeypatch):
    def run(runner, work, logits):
        given = runner.upload(work)
        replayed(lambda: runner.launch(given, logits), logits.zero_)

    monkeypatch.setattr(Runner, "run", run)
    stock = lively("llama").cuda()
    inputs = {name: x.cuda() for name, x in inputs_for(stock).items()} | {"max_new_tokens": 5}
    assert torch.equal(gl.accelerate(copy.deepcopy(stock)).generate(**inputs), stock.generate(**inputs))
