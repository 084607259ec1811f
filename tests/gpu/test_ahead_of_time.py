"""Every Triton kernel compiles for each target, with every tile, and fits in that one's shared memory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_90", "sm_80", "sm_75", "gfx942"])
def test_every_kernel_compiles_and_fits(request, target):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.gpu_resources", "--targets", target]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    (request.config.cache.mkdir("gpu_resources") / f"{target}.md").write_text(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    sources = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    for name in [*re.findall(r"@gpu_kernel\ndef (\w+)", sources), "contraction"]:
        assert f"| {name}" in done.stdout
