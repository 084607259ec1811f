"""The programs in examples/, and the readers of their files."""

import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from examples import translate, tree_sentiment

ROOT = Path(__file__).parents[1]


def test_a_word_has_one_form_however_its_accents_were_saved(tmp_path):
    (tmp_path / "a.en").write_text("a cat\nit &apos;s\n")
    (tmp_path / "a.vi").write_text(unicodedata.normalize("NFD", "con mèo\nnó là\n"), encoding="utf-8")
    assert translate.read_pairs(tmp_path) == [(["a", "cat"], ["con", "mèo"]), (["it", "'s"], ["nó", "là"])]
    (tmp_path / "trees").write_text("(3 (2 Café) (2 cafe\u0301 ))\n(2\t8\xa01/2)", encoding="utf-8")
    words = {"": torch.tensor(0)}
    assert len(tree_sentiment.read_trees(tmp_path / "trees", words, grow=True)) == 2
    assert list(words) == ["", "café", "8\xa01/2"]


@pytest.mark.example
def test_quoted_reviews_lose_their_quotes_and_others_keep_them(tmp_path):
    from examples.fine_tune_sentiment import read_reviews

    (tmp_path / "reviews.tsv").write_text('"label"\t"text"\n"1"\t"A ""warm"" film"\n0\t"Wow" is not "it"\n')
    assert read_reviews(tmp_path / "reviews.tsv") == [(1, 'A "warm" film'), (0, '"Wow" is not "it"')]


@pytest.mark.parametrize(
    "example, files",
    [(translate, {"a.en": "a\na\na", "a.vi": "b\nb\nb"}), (tree_sentiment, {"train.txt": "(2 a)", "dev.txt": "(2 a)"})],
)
@pytest.mark.example
def test_a_checkpoint_of_other_words_is_refused(example, files, tmp_path, monkeypatch):
    options = ["--epochs=1", *["--size=tiny"] * (example is translate)]
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path), str(tmp_path / "saved.pt"), *options])
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    example.main()
    for name, text in files.items():
        (tmp_path / name).write_text(text.replace("a", "z"))
    with pytest.raises(SystemExit, match="trained on other words"):
        example.main()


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


@pytest.mark.slow
@pytest.mark.example
def test_the_summary_example_writes_a_line_for_each_text(tmp_path):
    texts = [
        "The cat slept on the sofa all day, and the cat purred.",
        "",
        "Taxes rose again, and taxes will rise more.",
    ]
    (tmp_path / "in.txt").write_text("\r\n".join(texts), encoding="utf-8-sig")
    (tmp_path / "out.txt").write_text("old\n" * 9)
    run_example("summarise.py", tmp_path / "in.txt", tmp_path / "out.txt")
    cat, tax = (tmp_path / "out.txt").read_text().lower().splitlines()
    assert "cat" in cat and "tax" in tax
