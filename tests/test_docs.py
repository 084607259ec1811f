"""The manual's samples. Those marked `py` need a potential's package, and run in tests/potentials."""

import csv
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import gapless as gl
from examples.prune_sentiment import read_sentences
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


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [x for page in PAGES for _, code in blocks(page) for x in re.findall(r"^gapless (.*)", code, re.M)],
    ids=lambda command: command.split()[0],
)
def test_commands_run_as_written(command, data, tmp_path):
    rows = read_sentences(data / "text" / "sst" / "train.txt")[:1000]
    (tmp_path / "sentences.txt").write_text("\n".join(text for text, _ in rows), "utf-8")
    with open(tmp_path / "reviews.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])

    words = shlex.split(command, comments=True)
    done = subprocess.run([sys.executable, "-m", "gapless", *words], cwd=tmp_path, capture_output=True, text=True)
    if done.returncode and "huggingface.co" in done.stderr:
        pytest.skip("can't fetch the pretrained model")
    assert done.returncode == 0, done.stderr[-3000:]

    options = build_parser().parse_args(words)
    if words[0] == "inspect":
        assert options.model in (tmp_path / options.html).read_text("utf-8")
    else:
        load = gl.load if words[0] == "compress" else gl.sparse.from_pretrained
        assert load(tmp_path / options.out).config.vocab_size == 30522
