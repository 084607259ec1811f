import copy
import json
import os
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn.utils import prune as torch_prune
from torch.testing import assert_close

import gapless as gl
from gapless.cli import main
from gapless.measure import peak_bytes
from gapless.sparse import SparseLinear, from_pretrained, load, prune, save
from tests.pruned import with_zeros


def network():
    model = nn.ModuleDict(
        {
            "conv": nn.Conv2d(3, 8, 3),
            "norm": nn.BatchNorm2d(8),
            "attention": nn.MultiheadAttention(16, 2),
            "wide": nn.Linear(300, 20),
            "tied": nn.Linear(300, 20),
            "words": nn.Embedding(9, 16),
            "head": nn.Linear(16, 9),
        }
    )
    model.tied.weight, model.head.weight = model.wide.weight, model.words.weight
    return model


def forms(model):
    return {name: parameter.shape for name, parameter in model.named_parameters()}


@pytest.fixture
def saved(tmp_path):
    save(prune(network(), 0.98), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("sparsity", [0.2, 0.9, 0.98, 1])
@pytest.mark.parametrize("target", ["dense", "meta", "sparse", "masked"])
def test_round_trip(tmp_path, sparsity, target):
    model = prune(network(), sparsity)
    save(model, tmp_path / "file")
    with torch.device("meta" if target == "meta" else "cpu"):
        fresh = prune(network(), 0.5) if target == "sparse" else network()
    if target == "masked":
        torch_prune.l1_unstructured(fresh.conv, "weight", 0.5)
    assert load(fresh, tmp_path / "file") is fresh
    assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert forms(fresh) == forms(model) and fresh.head.weight is fresh.words.weight


def test_a_dense_file_loads_into_a_sparse_model_and_zeros_are_found(tmp_path):
    for model in (network(), with_zeros(network())):
        save(model, tmp_path / "file")
        assert_close(load(prune(network(), 0.9), tmp_path / "file").state_dict(), model.state_dict())
    assert isinstance(load(network(), tmp_path / "file").wide, SparseLinear)
    masked = torch_prune.l1_unstructured(nn.Linear(9, 9), "weight", 0.9)
    save(masked, tmp_path / "file")
    assert torch.equal(load(nn.Linear(9, 9), tmp_path / "file").weight, masked.weight)


def test_files_shrink_with_the_nonzeros(tmp_path):
    layer = nn.Linear(768, 768)
    dense = layer.weight.nbytes
    for sparsity, share in [(0.3, 0.75), (0.9, 0.14), (0.99, 0.02)]:
        save(prune(layer, sparsity), tmp_path / "file")
        assert (tmp_path / "file").stat().st_size < share * dense


def test_format_1_as_documented(tmp_path):
    tensors = {
        "0.weight:values": torch.tensor([1.0, 2, 3]),
        "0.weight:offsets": torch.tensor([0, 2, 3], dtype=torch.int32),
        "0.weight:indices": torch.tensor([0, 2, 1], dtype=torch.uint16),
        "1.weight:values": torch.tensor([4.0, 5]),
        "1.weight:mask": torch.tensor([0b01100000], dtype=torch.uint8),
    }
    sparse = {f"{n}.weight": {"shape": [2, size], "transposed": False} for n, size in enumerate((3, 2))}
    contents = json.dumps({"sparse": sparse, "tied": {}, "derived": []})
    safetensors.torch.save_file(tensors, tmp_path / "file", {"gapless.format": "1", "gapless.contents": contents})
    model = load(nn.Sequential(nn.Linear(3, 2, False), nn.Linear(2, 2, False)), tmp_path / "file")
    assert [layer.weight.tolist() for layer in model] == [[[1, 0, 2], [0, 3, 0]], [[0, 4], [5, 0]]]


def rewrite(path: Path, change):
    with safetensors.safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    change(tensors, metadata)
    safetensors.torch.save_file(tensors, path, metadata)


def claim(old, new):
    return lambda _, metadata: metadata.update({"gapless.contents": metadata["gapless.contents"].replace(old, new)})


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda _, metadata: metadata.clear(), "did not write it"),
        (lambda _, metadata: metadata.update({"gapless.format": "3"}), "format version 3"),
        (claim("{", "["), "contents is damaged"),
        (claim("[20, 300]", "[99999999999, 99999999999]"), r"wide.weight has shape \(99999999999"),
        (claim("false", "true"), "conv.weight|damaged"),
        (
            lambda t, _: t["wide.weight:indices"].view(torch.int16)[-1:].fill_(300),
            "wide.weight .* index 300 is out of range",
        ),
        (lambda t, _: t["wide.weight:offsets"][3:4].fill_(-1), "wide.weight .* offsets"),
        (lambda t, _: t.update({"wide.weight:values": torch.ones(3)}), "wide.weight .* values"),
        (lambda t, _: t.pop("wide.weight:offsets"), "wide.weight .* pattern"),
        (lambda t, _: t.pop("tied.bias"), "lacks tied.bias"),
        (lambda t, _: t.update({"tied.bias": torch.ones(3)}), r"tied.bias has shape \(3,\)"),
        (lambda t, _: t.update({"extra": torch.ones(3)}), "no such tensor"),
        (lambda t, _: t.update({"norm.num_batches_tracked": torch.tensor(1j)}), "is torch.complex64"),
        (claim('"tied": {', '"tied": {"norm.bias": "norm.weight", '), "has values of its own"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(saved, change, message):
    rewrite(saved, change)
    model = network()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=f"can't load .*model.safetensors: .*({message})"):
        load(model, saved)
    assert forms(model) == forms(before)
    assert_close(model.state_dict(), before.state_dict())


def test_truncated_foreign_and_missing_files(saved):
    whole = saved.read_bytes()
    for content in (whole[:-1], whole[:100], b"", b"PK\x03\x04" * 9, b"\xff" * 8 + whole[8:]):
        saved.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.safetensors: it is truncated, or not"):
            load(network(), saved)
    with pytest.raises(FileNotFoundError, match="absent"):
        load(network(), saved.with_name("absent"))


def test_a_load_that_runs_out_of_memory_changes_nothing(saved, monkeypatch):
    made, model = iter([nn.Parameter(torch.ones(1))]), network()
    before = copy.deepcopy(model)

    def allocate_once(*args):
        for parameter in made:
            return parameter
        raise MemoryError

    monkeypatch.setattr("gapless.sparse.files.new_parameter", allocate_once)
    with pytest.raises(MemoryError):
        load(model, saved)
    assert forms(model) == forms(before)
    assert_close(model.state_dict(), before.state_dict())


def test_tensors_that_are_hard_to_write_to(tmp_path):
    def build(row):
        layer = nn.Linear(3, 3)
        layer.register_buffer("rows", row.expand(2, 3))
        layer.register_buffer("phase", (row * 1j).conj())
        layer.register_buffer("graph", torch.eye(3).to_sparse(), persistent=False)
        return layer

    model, other = build(torch.ones(3)), build(torch.zeros(3))
    save(model, tmp_path / "file")
    with torch.inference_mode():
        served = build(torch.ones(3))
    assert_close(load(served, tmp_path / "file").state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="rows is an expanded view"):
        load(other, tmp_path / "file")
    assert not other.bias.equal(model.bias)
    model.register_buffer("edges", model.graph)
    with pytest.raises(TypeError, match=r"edges .* only dense tensors"):
        save(model, tmp_path / "file")


def test_a_save_replaces_only_a_regular_file(saved):
    os.mkfifo(saved.with_name("pipe"))
    for path in (saved.with_name("pipe"), saved.parent, saved / "inside"):
        with pytest.raises(OSError, match=f"can't save {path}: .*(not a regular file|Not a directory)"):
            save(network(), path)
    assert saved.with_name("pipe").is_fifo()


@pytest.mark.parametrize(
    "config, message",
    [
        ("{", "Expecting property name"),
        ('{"model_type": "bert", "num_hidden_layers": 2000000000}', "the limit is 16,384"),
        ('{"model_type": "bert", "hidden_size": "wide"}', "wide|str"),
    ],
)
def test_a_bad_config_is_named(saved, config, message):
    saved.rename(saved.with_name("gapless.safetensors"))
    saved.with_name("config.json").write_text(config)
    with pytest.raises(ValueError, match=rf"can't load .*config\.json: .*({message})"):
        from_pretrained(saved.parent)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def run_out_of_space(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", run_out_of_space)
    with pytest.raises(OSError, match=r"can't save .*model\.safetensors: No space"):
        save(network(), saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [pytest.param("bert", marks=pytest.mark.long), "gpt2", pytest.param("llama", marks=pytest.mark.long), "resnet"],
)
def test_the_command_writes_a_folder_that_serves_without_dense_weights(kind, tmp_path, capsys):
    sizes = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 2, "intermediate_size": 1024}
    options = {"depths": [1, 1], "hidden_sizes": [512, 1024]} if kind == "resnet" else sizes | {"vocab_size": 50}
    auto = {"bert": "SequenceClassification", "resnet": "ImageClassification"}.get(kind, "CausalLM")
    config = transformers.AutoConfig.for_model(kind, **options, max_position_embeddings=40)
    dense = getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()
    dense.save_pretrained(tmp_path / "in")
    command = ["prune", str(tmp_path / "in"), "--sparsity", "0.9", "--block", "4x1", "-o", str(tmp_path / "out")]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("90.0%", "Speed-up", "ruins accuracy"))
    peak, served = peak_bytes(lambda: from_pretrained(tmp_path / "out"))
    assert peak < 0.4 * sum(parameter.nbytes for parameter in dense.parameters())
    prune(dense.base_model, 0.9, (4, 1))
    x = torch.randn(1, 3, 32, 32) if kind == "resnet" else torch.randint(50, (2, 9))
    assert_close(gl.accelerate(served)(x).logits, dense(x).logits)
    assert main(command) == 1 and "--force" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_keeps_the_tokenizer(tmp_path, capsys):
    status = main(["prune", "sentence-transformers/all-MiniLM-L6-v2", "--sparsity", "0.8", "-o", str(tmp_path)])
    if status and "huggingface.co" in capsys.readouterr().err:
        pytest.skip("can't fetch the pretrained model")
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path)("A cat.", return_tensors="pt")
    assert from_pretrained(tmp_path)(**batch).last_hidden_state.shape == (1, 5, 384)


def test_the_command_refuses_bad_input_in_one_line(tmp_path, capsys):
    for model, sparsity, message in [(str(tmp_path), "0.9", "can't open the model"), ("any", "90", "from 0 to 1")]:
        assert main(["prune", model, "--sparsity", sparsity, "-o", str(tmp_path / "out")]) == 1
        error = capsys.readouterr().err
        assert message in error and error.count("\n") == 1 and not (tmp_path / "out").exists()
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        from_pretrained(tmp_path)
