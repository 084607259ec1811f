import json
import re
import shutil
import subprocess

import pytest
import torch
import transformers

from gapless.cli import main
from gapless.cli.tables import read_examples
from gapless.measure import waste
from tests.pruned import tiny_bert

TEXTS = ["Good, but long", 'She said "no"; twice', "Café"]
HOSTILE = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> \x1b[2J [bold]"


@pytest.mark.parametrize(
    "name, content, column",
    [
        ("a.csv", 'id,text\n1,"Good, but long"\n\n2,"She said ""no""; twice"\n3,Café\n,\n', None),
        ("a.CSV", 'sep=;\r\n Review ;stars\r\nGood, but long;4\r\n"She said ""no""; twice";1,5\r\nCafé;3\r\n', None),
        ("a.csv", 'Exported today,\n\nlabel,text\npos,"Good, but long"\nneg,"She said ""no""; twice"\npos,Café', None),
        ("a.csv", '1,"Good, but long"\n0,"She said ""no""; twice"\n1,Café', None),
        ("a.csv", 'n,body\n1,"Good, but long"\n0,"She said ""no""; twice"\n1,Café', None),
        ("a.csv", 'q,a\na b,"Good, but long"\nc d,"She said ""no""; twice"\ne f,Café', "A"),
        ("a.csv", 'text\n"Good, but long"\n"She said ""no""; twice"\nCafé', None),
        ("a.tsv", 'Good, but long\tx y\nShe said "no"; twice\tz\nCafé\t', "1"),
        ("a.tsv", 'label\ttext\n1\tGood, but long\n0\t"She said ""no""; twice"\n1\tCafé', None),
        ("a.jsonl", "\n".join(json.dumps({"id": "ab", "text": text}) for text in [*TEXTS, None]) + "\n\n", None),
        ("a.tsv", 'id;text\n1;Good, but long\n2;"She said ""no""; twice"\n3;Café', None),
        ("a.csv", 'Part;Details\nid;text\n1;Good, but long\n2;"She said ""no""; twice"\n3;Café', None),
        ("a.jsonl", "\n".join(map(json.dumps, TEXTS)), None),
        ("a.txt", "\n".join(TEXTS), None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tables_read_the_same_however_they_were_saved(tmp_path, name, content, column, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_examples(tmp_path / name, column) == TEXTS


def test_quotes_span_lines_in_csv_and_are_plain_text_in_an_unquoted_tsv(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"two\nlines"\n')
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"An open quote\n2\ta closed one"\n')
    assert read_examples(tmp_path / "a.csv") == ["two\nlines"]
    assert read_examples(tmp_path / "a.tsv") == ['"An open quote', 'a closed one"']


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "<b>[red]model"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "long"]
    tiny_bert().save_pretrained(path)
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(path)
    return path


@pytest.fixture
def command(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(waste, "_SECONDS", 0)
    (tmp_path / "text.txt").write_text("\n".join([*TEXTS, HOSTILE.replace("\x1b", "\x7f")]))
    return ["inspect", str(folder), "--text", str(tmp_path / "text.txt")]


def test_the_table_and_the_json(command, capsys):
    assert main(command) == 0
    assert re.search(r"2 x bert.encoder.layer.\*.output.dense +[\d.]+ M +\d+% +\d+% +- ", capsys.readouterr().out)
    assert main([*command, "--json", "--batch=3"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert len(found["lengths"]) == 3 and found["error"] < 1e-5 and found["total"]["zero_weights"] > 0


def test_names_stay_text_in_the_terminal_and_the_page():
    model = torch.nn.Sequential()
    model.add_module(HOSTILE.replace(".", "-"), torch.nn.Linear(2, 2))
    found = waste.inspect(model, torch.ones(2))
    assert "\\x1b[2J [bold]" in str(found) and "\x1b" not in str(found) + found.to_json() + found.to_html()
    assert "&lt;script&gt;" in found.to_html() and "<script" not in found.to_html()


def test_the_report_overwrites_only_by_force_and_a_browser_shows_the_text_as_text(command, tmp_path, capsys):
    (page := tmp_path / "report.html").write_text("mine")
    assert main([*command, "--html", str(page)]) == 1 and page.read_text() == "mine"
    assert "pass --force" in capsys.readouterr().err
    assert main([*command, "--html", str(page), "--force"]) == 0
    assert page.read_text().count("data:image/png") == 12 and not re.search(r"https?:|<script", page.read_text())
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium to open the page in")
    options = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    dom = subprocess.check_output(
        [browser, *options.split(), f"--user-data-dir={tmp_path}/profile", page.as_uri()], text=True
    )
    assert "<title>gapless: " in dom and "&lt;b&gt;[red]model</h1>" in dom and dom.count("<img") == 12
    assert "&lt;script&gt;document.title='run'&lt;/script&gt;" in dom


@pytest.mark.parametrize(
    "name, content, more, message",
    [
        ("a.csv", None, [], "No such file"),
        ("a.csv", b"", [], "has no text"),
        ("a.csv", b"id,text\n", [], "has no text"),
        ("a.jsonl", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", [], "not text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', [], "line 2 of .* is not JSON"),
        ("a.jsonl", b'{"a": "one film", "b": "the other"}', [], r"several columns.*--column.*1 \('a'\), 2 \('b'\)"),
        ("a.csv", b"text,review\nab cd,ef gh", [], "several columns"),
        ("a.csv", b"id,text\n1,ab", ["--column=body"], "no column 'body'"),
        ("a.csv", b"id,text\n1,ab\n2,ab, cd", [], "line 3 of .* has 3 cells"),
        ("a.csv", b'id,text\n1,"ab\n2,cd', [], "quote that is not closed"),
        ("a.csv", b"id,label\n1,0\n2,1", [], "no column with words"),
        ("a.tsv", b"label\n1\n0", [], "no column with words"),
        ("a.txt", b"ab", ["--column=1"], "no columns"),
        ("a.txt", b"ab", ["--html=no/such/folder.html"], "no folder"),
    ],
)
def test_a_bad_file_gives_one_line(folder, tmp_path, capsys, name, content, more, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert main(["inspect", str(folder), "--text", str(tmp_path / name), *more]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.parametrize(
    "arguments", [[], ["inspect"], ["inspect", "m", "--batch=0"], ["demo", "--part=x"], ["-z", "doctor"]]
)
def test_a_bad_flag_gives_one_line(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert "--help" in line


def test_pickles_and_a_models_own_code_need_a_flag(command, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    pickled, coded = (shutil.copytree(folder, tmp_path / name) for name in ("pickled", "coded"))
    (pickled / "model.safetensors").unlink()
    torch.save(tiny_bert().state_dict(), pickled / "pytorch_model.bin")
    config = json.loads((coded / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (coded / "config.json").write_text(json.dumps(config))
    (coded / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n"
    )
    for path, flag in ((tmp_path / "missing", None), (pickled, "--allow-pickle"), (coded, "--trust-remote-code")):
        assert main(["inspect", str(path), *command[2:]]) == 1 and not (tmp_path / "ran").exists()
        (line,) = capsys.readouterr().err.splitlines()
        assert "can't open the model" in line and (flag or "") in line
        assert not flag or main(["inspect", str(path), *command[2:], flag]) == 0
        capsys.readouterr()


def test_it_shows_its_steps_and_the_gain_on_sorted_batches(command, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("\n".join("good " * (1 + n % 3 * 20) for n in range(30)))
    assert main([*command, "--batch=4"]) == 0
    out, steps = capsys.readouterr()
    assert re.search(r"Batches sorted by length have an occupancy of 100%: [\d.]+x the speed", out)
    assert "counting multiplications...\n" in steps and "timing batches sorted by length...\n" in steps
