"""`save` and `load`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless.drafts import drafting
from tests.generators import inputs_for, lively
from tests.teachers import perceptron


def mixed():
    torch.manual_seed(0)
    model = nn.Sequential(
        perceptron(), nn.Linear(64, 70), nn.Linear(70, 40), nn.BatchNorm1d(40), nn.Linear(40, 30)
    ).eval()
    gl.sparse.prune(model[0][0], 0.97)
    gl.sparse.prune(model[0][2], 0.7)
    gl.sparse.prune(model[4], 0.8)
    return model


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("int8", [False, True])
def test_any_module_comes_back_bit_for_bit(tmp_path, int8):
    fast, x = gl.freeze(mixed(), int8=int8), torch.randn(9, 64)
    gl.save(fast, tmp_path / "a" / "b")
    with torch.device("meta"):
        empty = nn.Sequential(perceptron(), nn.Linear(64, 70), nn.Linear(70, 40), nn.BatchNorm1d(40), nn.Linear(40, 30))
    assert_close(gl.load(tmp_path / "a" / "b", empty)(x), fast(x), rtol=0, atol=0)
    assert empty[1].weight.is_meta
    with pytest.raises(ValueError, match=r"load\(folder, model\)"):
        gl.load(tmp_path / "a" / "b")


@pytest.mark.parametrize("family, dtype", [("gpt2", torch.float32), ("t5", torch.float32), ("llama", torch.bfloat16)])
def test_a_hugging_face_model_comes_back_with_its_ties_and_settings(tmp_path, family, dtype):
    stock = lively(family, tie_word_embeddings=True).to(dtype)
    fast, inputs = gl.freeze(stock, int8=True), inputs_for(stock) | {"max_new_tokens": 5}
    gl.save(fast, tmp_path / "ours")
    loaded = gl.load(tmp_path / "ours")
    assert_close(loaded.state_dict(), fast.state_dict(), rtol=0, atol=0)
    assert_close(loaded.generate(**inputs), fast.generate(**inputs))
    gl.save(loaded, tmp_path / "stock", stock=True)
    again = type(stock).from_pretrained(tmp_path / "stock")
    assert_close(again.get_input_embeddings().weight, stock.get_input_embeddings().weight)
    assert again.generation_config.eos_token_id == stock.generation_config.eos_token_id


def test_a_file_of_format_2_still_opens():
    folder = Path(__file__).parents[1] / "saved" / "int8-format-2"
    saved = safetensors.torch.load_file(folder / "expected.safetensors")
    assert_close(gl.load(folder, mixed())(saved["x"]), saved["y"], atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("1.weight:values", lambda x: torch.full_like(x, 127), "too large"),
        ("1.weight:values", lambda x: x[:, :-1], "no int8 values"),
        ("0.2.weight:values", lambda x: x.float(), "no int8 values"),
        ("1.weight:scales", lambda x: x / 0, "finite scales"),
        ("0.0.weight:indices", lambda x: x.flip(0), "increasing order"),
        ("gapless.format", lambda _: "3", "Upgrade gapless"),
        ("gapless.contents", lambda x: json.dumps(json.loads(x) | {"int8": {"1.weight": {}}}), "table of contents"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, change, message):
    gl.save(gl.freeze(mixed(), int8=True), tmp_path)
    with safetensors.safe_open(path := tmp_path / "gapless.safetensors", "pt") as file:
        metadata, tensors = file.metadata(), {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    if name in metadata:
        metadata[name] = change(metadata[name])
    else:
        tensors[name] = torch.from_numpy(
            change(tensors[name].int() if "indices" in name else tensors[name]).numpy().copy()
        )
    safetensors.torch.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=rf"gapless.safetensors.*{message}"):
        gl.load(tmp_path, mixed())


def test_an_interrupt_leaves_the_old_files_or_all_the_new(tmp_path, monkeypatch):
    gl.save(gl.freeze(lively("gpt2")), tmp_path / "out")
    old, fast, replace = contents(tmp_path / "out"), gl.freeze(lively("llama")), os.replace
    gl.save(fast, tmp_path / "new")
    for at, expected in ((1, old), (3, contents(tmp_path / "new"))):  # the first move is within the draft
        calls = iter(range(1, 99))

        def interrupted(*paths, calls=calls, at=at):
            if next(calls) == at:
                raise KeyboardInterrupt
            replace(*paths)

        monkeypatch.setattr(os, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            gl.save(fast, tmp_path / "out")
        found = contents(tmp_path / "out")
        assert found.keys() == expected.keys() and found["config.json"] == expected["config.json"]
        assert len(found["gapless.safetensors"]) == len(expected["gapless.safetensors"])


def test_a_later_save_clears_a_killed_ones_draft_but_not_a_running_ones(tmp_path):
    script = "import os, pathlib, runpy, sys\n"
    script += "with runpy.run_path(sys.argv[1])['drafting'](pathlib.Path(sys.argv[2])) as draft:\n"
    script += "    (draft / 'half').write_text('x'); os._exit(9)"
    subprocess.run([sys.executable, "-c", script, sys.modules[drafting.__module__].__file__, tmp_path])
    assert len(list(tmp_path.rglob("half"))) == 1
    with drafting(tmp_path) as running:
        (running / "other").write_text("x")
        gl.save(gl.freeze(perceptron()), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["gapless.safetensors", "other"]


def test_only_a_frozen_model_is_saved(tmp_path):
    with pytest.raises(TypeError, match=r"Call gapless\.freeze"):
        gl.save(perceptron(), tmp_path)
