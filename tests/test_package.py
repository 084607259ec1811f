"""The package as a stranger gets it."""

import graphlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import gapless as gl
from tests.oracle import run_python

ROOT = Path(__file__).parents[1]
EXTRAS = ("transformers", "e3nn", "scipy", "matplotlib", "triton", "ase", "PIL")


@pytest.mark.slow
@pytest.mark.long
def test_the_wheel_from_the_sdist_runs_outside_the_checkout_with_no_extras(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src" / "gapless", source / "src" / "gapless", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    shutil.unpack_archive(*(source / "dist").glob("*.whl"), site, "zip")
    assert "gapless.cli:main" in next(site.glob("*/entry_points.txt")).read_text()
    code = f"""
import contextlib, sys
sys.modules.update(dict.fromkeys({EXTRAS}))
import gapless.cli
with contextlib.redirect_stderr(sys.stdout):
    print(gapless.__file__, gapless.cli.main(["demo", "--part=all"]), gapless.cli.main(["inspect", "any"]))
"""
    output = run_python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site), "COLUMNS": "120"})
    assert output.endswith(f"{site / 'gapless' / '__init__.py'} 0 1\n") and "pip install transformers" in output
    assert all(f"\n{part} " in output for part in ("ragged", "autobatch", "sparse", "equivariant"))


@pytest.mark.slow
def test_importing_loads_no_compiler_and_leaves_torch_as_it_was(tmp_path):
    code = f"""
import gc, os, sys, threading, warnings, torch
from torch._functorch import eager_transforms
from torch.utils.data._utils.collate import default_collate_fn_map

def state():
    owners = torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.autograd.Function, eager_transforms
    settings = torch.get_num_threads(), torch.get_rng_state().tolist(), gc.isenabled(), threading.active_count()
    return *map(dict, (*map(vars, owners), os.environ, default_collate_fn_map)), *settings, list(warnings.filters)

before = state()
import gapless
print(before == state(), [name for name in ("llvmlite", "rich", "torch._dynamo", *{EXTRAS}) if name in sys.modules])
print(hasattr(torch.ops.gapless, "sparse_product"), len(torch.serialization.get_safe_globals()) > 0)
"""
    assert run_python(code, env=os.environ | {"GAPLESS_CACHE": str(tmp_path)}).split() == ["True", "[]", "True", "True"]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_manual_builds_and_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reference = (tmp_path / "api.html").read_text()
    for module in (gl, gl.sparse, gl.equivariant):
        for name in set(module.__all__) - {"sparse", "equivariant"}:
            assert f'id="{module.__name__}.{name}"' in reference


def test_no_modules_import_each_other():
    imports = grimp.build_graph("gapless", cache_dir=None)
    graph = {module: imports.find_modules_directly_imported_by(module) - {module} for module in imports.modules}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 400  # it raises on a circle
