"""The manual's samples. Those marked `py` need a potential's package, and run in tests/potentials."""

import re
import shlex
from pathlib import Path

import pytest

from gapless.cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LONG = ("README.md", "fine-tuning.md", "freeze.md", "generation.md", "ragged.md")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, marks=pytest.mark.long if x.name in LONG else ()) for x in PAGES if "python" in dict(blocks(x))],
    ids=lambda page: page.name,
)
def test_code_samples_run(page):
    try:
        exec("\n".join(code for language, code in blocks(page) if language == "python"), {"__name__": "sample"})
    except OSError as error:
        if "huggingface.co" in str(error):
            pytest.skip("can't fetch the pretrained model")
        raise


def test_no_sample_escapes_the_tests_and_each_command_parses():
    commands = []
    for page in PAGES:
        for language, code in blocks(page):
            assert language in ("python", "sh") or (language, page.name) == ("py", "potentials.md"), page
            commands += re.findall(r"^(?:mpirun -np \d+ )?gapless (.*)", code, re.M)
    for command in commands:
        build_parser().parse_args(shlex.split(command, comments=True))
    assert len(commands) >= 4
