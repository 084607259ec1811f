import codecs
import re

import pytest

from gapless.cli import main
from gapless.cli.text import read_lines
from gapless.jit import current_target

LINES = ["Café au lait, s'il vous plaît", "one", "a “quoted” word and a few more after it"]
CLEAN = "\n".join(LINES)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode() + b"\r\n\x1a",
        CLEAN.replace("\n", "\r").encode(),
        ("\n \n" + CLEAN.replace("\n", " \n\n\t\n") + "\n\n").encode(),
        CLEAN.replace("é", "e\u0301").encode(),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    assert read_lines(tmp_path / "text") == LINES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"an ordinary line\nanother one\0\n.", "line 2"),
        (b" \n\n", "no text"),
        (bytes(range(255)), "not text"),
        (b"\x1f\x8b\x08\0\0\0", "not text"),
    ],
)
def test_a_bad_file_gives_one_line_and_a_failure(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert main(["demo", str(tmp_path / "text")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and str(tmp_path / "text") in line


@pytest.mark.parametrize("own_file", [True, pytest.param(False, marks=[pytest.mark.slow, pytest.mark.long])])
def test_the_demo_trains_through_the_generated_kernel(tmp_path, capsys, own_file):
    path = tmp_path / "[bold]text"
    path.write_text(CLEAN, encoding="utf-16")
    assert main(["demo", *[str(path)] * own_file]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in ("occupancy", "time", "peak memory", "attention_backward"))
    assert f"generated for {current_target().name}" in output
    assert float(re.search(r"logits: (\S+)", output)[1]) < 1e-4
    assert not own_file or ("[bold]text" in output and re.search(r"occupancy +59%", output))


def test_doctor_reports_the_machine_and_checks_a_kernel(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in (current_target().name, "threads", "back end", "cache", "attention ok"))
