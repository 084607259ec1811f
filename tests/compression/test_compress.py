"""`compress`. The kernels' times are replaced by a model of them, so that the plans are the same on any machine."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless.calls import Batch
from gapless.cli import main
from gapless.cli.tables import read_labelled
from gapless.compression import choices, search
from gapless.compression.losses import Judge
from tests.small_models import small
from tests.teachers import correlated, error, perceptron


@pytest.fixture(autouse=True)
def modelled_times(monkeypatch):
    def seconds(outputs, inputs, rows, form):
        return outputs * inputs * (1.5 * (1 - form.sparsity) if form.sparsity else 1) * (0.4 if form.is_int8 else 1)

    def faster_each_time(runs, rounds):
        speeds.append(len(speeds) + 2)
        return {"original": [speeds[-1]], "ours": [1]}

    speeds = []
    monkeypatch.setattr(choices, "_timed", seconds)
    monkeypatch.setattr(search, "interleave", faster_each_time)
    monkeypatch.setattr(
        search._Search, "_distil", lambda self, *given, distil=search._Search._distil: hurried(self, distil, given)
    )


def hurried(self, distil, given):
    self._deadline -= self._left() - 3 * self._judging_seconds - 0.5
    distil(self, *given)


def batches(count=12):
    return [correlated(50, 64) for _ in range(count)]


def test_the_result_is_pruned_rounded_and_within_the_loss(capsys):
    dense, report, x = perceptron(), gl.CompressReport(), correlated(2000, 64)
    state = copy.deepcopy(dense.state_dict())
    fast = gl.compress(dense, batches(), max_loss=0.02, report=report)
    assert 0 < report.loss <= 0.02 and error(fast, dense, x) ** 2 / 2 == pytest.approx(report.loss, rel=0.25)
    assert any(form.sparsity and form.is_int8 for form in report.layers.values()) and report.size < report.original_size
    for name, form in report.layers.items():
        assert (fast.state_dict()[name] == 0).float().mean() >= form.sparsity - 1e-3
    assert_close(dense.state_dict(), state, rtol=0, atol=0)
    assert all(word in capsys.readouterr().err + str(report) for word in ("Loss", "Speed", "Size"))


def test_the_layer_that_matters_least_is_pruned_most():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            return torch.cat((self.loud(x), self.quiet(x) / 30), 1)

    report = gl.CompressReport()
    gl.compress(Two(), [torch.randn(50, 64) for _ in range(16)], 0.003, report=report, progress=False)
    assert report.layers["quiet.weight"].sparsity >= 0.9 and report.layers["loud.weight"].sparsity == 0


def test_the_batches_that_judge_are_never_fitted_on(monkeypatch):
    data, found = batches(), {}
    for kind, name, at in ((search.refit, "Refit", 2), (search.distillation, "train", 2), (search, "Judge", 1)):

        def watching(*given, name=name, at=at, old=getattr(kind, name)):  # noqa: B008
            found.setdefault(name, set()).update(id(batch.args[0]) for batch in given[at])
            return old(*given)

        monkeypatch.setattr(kind, name, watching)
    gl.compress(perceptron(), data, progress=False)
    assert len(found["Judge"]) == 3 and found["Judge"].isdisjoint(found["Refit"] | found.get("train", set()))


def test_with_a_score_that_nothing_meets_the_original_comes_back(capsys):
    dense, x, report = perceptron().bfloat16(), correlated(50, 64).bfloat16(), gl.CompressReport()
    expected, data = gl.freeze(dense)(x), [each.bfloat16() for each in batches()]
    fast = gl.compress(dense, data, score=lambda model: float(model(x).equal(expected)), report=report, progress=False)
    assert fast(x).equal(expected) and report.trials and "original model" in str(report) and not capsys.readouterr().err


@pytest.mark.parametrize("head, measure", [("ForSequenceClassification", "accuracy"), ("ForCausalLM", "perplexity")])
@torch.no_grad()
def test_a_loss_is_in_the_terms_of_the_model(head, measure):
    dense, ids = small("llama", head, initializer_range=0.3), torch.randint(1, 50, (60, 5))
    other = gl.sparse.prune(copy.deepcopy(dense), 0.5)
    judge, (ours, theirs) = Judge(dense, [Batch.of(ids)], None), (x(ids).logits.softmax(-1) for x in (other, dense))
    if measure == "accuracy":
        expected = sum(row.max() - row[mine.argmax()] for mine, row in zip(ours, theirs, strict=True)) / 60
    else:
        expected = (theirs * (theirs / ours).log()).sum(-1).mean()
    assert measure in judge.measure and judge.loss(other) == pytest.approx(float(expected), rel=1e-4) and expected > 0


@pytest.mark.parametrize(
    "data, options, message",
    [
        (batches(3), {}, "data has 150 examples in 3 batches.* at least 200"),
        ([correlated(900, 64)], {}, "in several batches"),
        ([*batches(), torch.full((50, 64), torch.nan)], {}, "NaN"),
        (batches(), {"max_loss": -1}, "max_loss must be"),
        (batches(), {"minutes": 0}, "minutes more than 0"),
        (batches(), {"score": lambda _: float("nan")}, "finite number"),
    ],
)
def test_bad_input_is_refused_before_any_fit(data, options, message, monkeypatch):
    monkeypatch.setattr(search, "Choices", None)
    with pytest.raises(ValueError, match=message):
        gl.compress(perceptron(), data, **options)


@pytest.fixture
def classifier(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(a + b for a in "abcdefghi" for b in "vwxyz")]
    model = small("bert", "ForSequenceClassification", id2label={0: "BAD", 1: "GOOD"}, initializer_range=0.2)
    model.save_pretrained(tmp_path / "model")
    hf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(tmp_path / "model")
    texts = [" ".join(words[n] for n in row[: 3 + row[0] % 5]) for row in torch.randint(5, 50, (260, 8)).tolist()]
    (tmp_path / "texts.csv").write_text(
        "\n".join(["mood,words", *(f"{['bad', 'good'][len(x) % 2]},{x}" for x in texts)])
    )
    return model, tmp_path


def test_the_command_writes_a_folder_and_a_stock_copy(classifier, capsys):
    model, folder = classifier
    options = (
        f"--text {folder}/texts.csv --labels mood --max-loss 1 --minutes 0.01 -o {folder}/out --stock {folder}/stock"
    )
    assert main(["compress", str(folder / "model"), *options.split()]) == 0
    assert "fall of the score" in capsys.readouterr().err
    inputs = hf.AutoTokenizer.from_pretrained(folder / "out")(["av bw cx", "dz"], padding=True, return_tensors="pt")
    stock = hf.AutoModelForSequenceClassification.from_pretrained(folder / "stock")
    assert_close(gl.load(folder / "out")(**inputs).logits, stock(**inputs).logits, atol=0.1, rtol=0)
    assert not torch.equal(stock.bert.pooler.dense.weight, model.bert.pooler.dense.weight)


def test_prune_refits_on_a_text(classifier):
    model, folder = classifier
    ids, errors = torch.randint(5, 50, (200, 6)), []
    ids[:, 0], ids[:, -1] = 2, 3
    for name, text in (("plain", []), ("fitted", ["--text", str(folder / "texts.csv")])):
        assert main(["prune", str(folder / "model"), "--sparsity=0.6", "-o", str(folder / name), *text]) == 0
        errors.append((gl.load(folder / name)(ids).logits - model(ids).logits).norm())
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.parametrize(
    "content, options, message",
    [
        ("\n \n", [], "has no text"),
        ("text,label\nav bw,1\n", [], "data has 1 examples"),
        ("text,label\nav bw,7\n", ["--labels=label"], "the label '7' is none of the model's: 0 or 'BAD', 1 or 'GOOD'"),
        ("label\n1\n0\n", ["--labels=label"], "one column for the texts and another for the labels"),
        ("text,label\nav bw,1\n", ["--labels=class"], "has no column 'class'. Pass --labels"),
    ],
)
def test_the_command_names_what_is_wrong(classifier, content, options, message, capsys):
    folder = classifier[1]
    (folder / "bad.csv").write_text(content)
    assert main(["compress", f"{folder}/model", f"--text={folder}/bad.csv", f"--out={folder}/out", *options]) == 1
    assert message in capsys.readouterr().err and not (folder / "out").exists()


def test_labels_may_be_named_or_numbered_in_any_table(tmp_path):
    (tmp_path / "a.tsv").write_text("very good\tfine\nvery bad\tawful\n")
    assert read_labelled(tmp_path / "a.tsv", None, "1") == [("fine", "very good"), ("awful", "very bad")]
    (tmp_path / "a.jsonl").write_text('{"y": 0, "body": "one two"}\n{"y": 1, "body": ""}\n')
    assert read_labelled(tmp_path / "a.jsonl", None, "y") == [("one two", "0")]
