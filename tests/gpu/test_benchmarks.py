"""What `make gpu` will measure runs to its end, here on small models on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import Context, measure
from benchmarks.suites import gpu_models


@pytest.mark.long
@pytest.mark.parametrize("name", gpu_models.CASES)
def test_each_contender_runs_and_agrees(monkeypatch, tmp_path, name):
    small = {"num_hidden_layers": 1, "hidden_size": 48, "num_attention_heads": 3, "intermediate_size": 16}
    monkeypatch.setattr(gpu_models, "CONFIGS", {family: x | small for family, x in gpu_models.CONFIGS.items()})
    monkeypatch.setattr(gpu_models, "LONGEST", 80)
    case = gpu_models.CASES[name](Context(tmp_path, "cpu"))
    case.budget = 0
    assert {name: x.status for name, x in measure(case, "cpu").items()} == {"stock": "ok", "gapless": "ok"}


@pytest.mark.long
def test_make_gpu_says_at_once_that_there_is_none(tmp_path):
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"OUT={tmp_path}", "CUDA_VISIBLE_DEVICES="]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode and "finds no GPU" in done.stderr and not list(tmp_path.iterdir())
