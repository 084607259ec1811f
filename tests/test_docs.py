import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_samples_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), {})


def run_example(name, *arguments):
    done = subprocess.run([sys.executable, ROOT / "examples" / name, *arguments], capture_output=True, text=True)
    if done.returncode and "huggingface.co" in done.stderr:
        pytest.skip("can't fetch the pretrained model")
    assert done.returncode == 0 and "SlowPathWarning" not in done.stderr, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.example
def test_the_sentiment_example_learns(tmp_path):
    rows = [f"{n % 2}\t{'so ' * (n % 7)}{'wonderful' if n % 2 else 'dreadful'}" for n in range(3, 90) if n % 8]
    (tmp_path / "reviews.tsv").write_text("\r\n".join(["label\ttext", *rows, ""]), encoding="utf-8-sig")
    output = run_example("fine_tune_sentiment.py", tmp_path / "reviews.tsv", tmp_path / "out", "--max-tokens=32")
    assert "100.0%" in output and (tmp_path / "out" / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.example
def test_the_pruning_example_reports_each_sparsity(tmp_path):
    trees = ["(4 (2 A) (4 (4 wonderful) (2 film)))", "(0 (2 A) (0 (0 dreadful) (2 film)))", "(2 (2 A) (2 film))", ""]
    for name in ("train.txt", "dev.txt"):
        (tmp_path / name).write_text("\r\n".join(trees), encoding="utf-8-sig")
    output = run_example("prune_sentiment.py", tmp_path, tmp_path / "plot.png", "--sparsities=0.3", "--steps=2")
    assert "100.0% on 2 sentences" in output and "30% sparse: accuracy 100.0%" in output
    assert Image.open(tmp_path / "plot.png").size == (800, 300)


@pytest.mark.slow
@pytest.mark.example
def test_the_translation_example_learns_and_resumes(tmp_path):
    pairs = [("a cat", "con mèo"), ("a big dog barks", "con chó lớn sủa"), ("yes", "có")] * 10
    for language, side in zip(("en", "vi"), zip(*pairs, strict=True), strict=True):
        (tmp_path / f"talks.{language}").write_text("\r\n".join([*side, ""]), encoding="utf-8-sig")
    arguments = ["translate.py", tmp_path, tmp_path / "saved.pt", "--size=tiny", "--max-tokens=30", "--rate=3e-3"]
    run_example(*arguments, "--epochs=1")
    output = run_example(*arguments, "--epochs=8")
    assert "epoch 1:" not in output and all(f"{english} -> {vietnamese}\n" in output for english, vietnamese in pairs)


@pytest.mark.slow
@pytest.mark.example
def test_the_tree_example_learns(tmp_path):
    trees = ["(4 (2 A) (4 (4 fine) (2 film)))", "(0 (0 Dull) (2 film))", "(2 film)", ""]
    for name in ("train.txt", "dev.txt"):
        (tmp_path / name).write_text("\r\n".join(trees), encoding="utf-8-sig")
    assert "epoch 20: 100.0% of 3" in run_example("tree_sentiment.py", tmp_path, tmp_path / "saved.pt", "--epochs=20")


@pytest.mark.slow
@pytest.mark.example
def test_the_embedding_example_puts_like_sentences_together(tmp_path):
    (tmp_path / "in.txt").write_text("A cat sleeps.\n\nThe kitten is asleep on the warm sofa.\nTax rates rose.\n")
    run_example("embed_sentences.py", tmp_path / "in.txt", tmp_path / "out.npy")
    cat, kitten, tax = np.load(tmp_path / "out.npy")
    assert cat @ kitten > cat @ tax + 0.3


@pytest.mark.slow
@pytest.mark.example
def test_the_image_example_labels_each_image(tmp_path):
    Image.new("RGB", (90, 70), "red").save(tmp_path / "a.png")
    Image.new("L", (40, 130), 99).save(tmp_path / "b.jpg")
    (tmp_path / "notes.txt").write_text("not an image")
    assert [line.split("\t")[0] for line in run_example("classify_images.py", tmp_path).splitlines()] == [
        "a.png",
        "b.jpg",
    ]
