"""`load` and `from_pretrained` give a model that runs, or an error that names the file and changes nothing."""

import functools
import json
import tempfile
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

from gapless.sparse import from_pretrained, load, prune, save
from tests.differential.seeds import seeds
from tests.pruned import tiny_bert
from tests.reliability.isolation import assert_survives
from tests.reliability.mutations import damaged_bytes, damaged_tensor, damaged_tree


def network():
    layers = {"conv": nn.Conv2d(2, 3, 2), "norm": nn.BatchNorm2d(3), "dense": nn.Linear(3, 3)}
    layers |= {"wide": nn.Linear(200, 3), "tied": nn.Linear(200, 3), "words": nn.Embedding(4, 3)}
    model = nn.ModuleDict(layers | {"head": nn.Linear(3, 4)})
    model.tied.weight, model.head.weight = model.wide.weight, model.words.weight
    model.register_buffer("positions", torch.arange(3), persistent=False)
    return model


def content_of(model):
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder, "file"))
        return Path(folder, "file").read_bytes()


@functools.cache
def sound_file():
    """It has a pattern of each form."""
    torch.manual_seed(0)
    model = network()
    prune(model.conv, 0.5)
    return content_of(prune(model, 0.99, exclude=["conv", "dense"]))


def split(content):
    size = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + size]), content[8 + size :]


def joined(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def damaged_file(rng, content):
    (header, data), kind = split(content), rng.randrange(8)
    if kind == 0:
        return rng.choice([damaged_bytes(rng, content), joined(header, damaged_bytes(rng, data))])
    if kind == 1:
        return joined(damaged_tree(rng, header), data)
    metadata, tensors = header["__metadata__"], dict(sorted(safetensors.torch.load(content).items()))
    contents, (name, other) = json.loads(metadata["gapless.contents"]), rng.sample(list(tensors), 2)
    if kind in (2, 3):
        contents = damaged_tree(rng, contents)
    elif kind == 4:
        contents["tied"][name.split(":")[0]] = other.split(":")[0]
    elif kind == 5:
        tensors[rng.choice([name, other, name.split(":")[0], "extra"])] = tensors.pop(other)
        contents["derived"] += [name] * rng.randrange(2)
    else:
        tensors[name] = damaged_tensor(rng, tensors[name])
    return safetensors.torch.save(tensors, metadata | {"gapless.contents": json.dumps(contents)})


def fingerprint(model):
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return list(map(type, model.modules())), [(n, id(x), type(x), x.is_meta or x.tolist()) for n, x in tensors]


def load_case(rng, folder):
    path, form = folder / "file", rng.choice(["dense", "meta", "sparse", "masked"])
    path.write_bytes(damaged_file(rng, sound_file()))
    with torch.device("meta" if form == "meta" else "cpu"):
        model = prune(network(), 0.5) if form == "sparse" else network()
    if form == "masked":
        torch_prune.l1_unstructured(model.dense, "weight", 0.5)
    before = fingerprint(model)
    try:
        load(model, path)
    except ValueError as error:
        assert str(error).startswith(f"can't load {path}: ") and len(str(error)) < 500, error
        assert fingerprint(model) == before
    else:
        weight = model.wide.weight.detach().clone()
        picked = nn.functional.linear(torch.eye(200, dtype=weight.dtype), model.wide.weight)
        assert torch.equal(picked.T, weight) or not weight.isfinite().all()
        assert not any(x.is_meta for x in (*model.parameters(), *model.buffers()))
        assert model.head.weight is model.words.weight


@functools.cache
def sound_folder():
    torch.manual_seed(0)
    model = tiny_bert()
    model.config.architectures = [type(model).__name__]
    return json.loads(model.config.to_json_string()), content_of(model)


def folder_case(rng, folder):
    config, weights = sound_folder()
    files = {"config.json": config, "generation_config.json": {"max_length": 9, "eos_token_id": [1, 2]}}
    name = rng.choice(["config.json"] * 4 + ["generation_config.json", "gapless.safetensors"])
    contents = {name: json.dumps(tree).encode() for name, tree in files.items()} | {"gapless.safetensors": weights}
    if name not in files:
        contents[name] = damaged_file(rng, weights)
    elif rng.random() < 0.2:
        contents[name] = damaged_bytes(rng, contents[name])
    else:
        contents[name] = json.dumps(damaged_tree(rng, files[name])).encode()
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    try:
        with warnings.catch_warnings(action="ignore"):
            model = from_pretrained(folder)
    except ValueError as error:
        assert str(error).startswith(f"can't load {folder}") and len(str(error)) < 600, error
    else:
        assert not any(x.is_meta for x in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("count", [60, pytest.param(4000, marks=pytest.mark.long)])
def test_damaged_files(count):
    assert_survives(load_case, seeds(count))


@pytest.mark.long
def test_damaged_folders():
    assert_survives(folder_case, seeds(1000), seconds=30)
