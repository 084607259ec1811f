"""Reads text files as people really save them."""

import codecs
import re
import unicodedata
from pathlib import Path

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, stripped."""
    lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not lines:
        raise ValueError(f"{path} has no text. It needs one example a line.")
    return lines


def manual_paragraphs() -> list[str]:
    """Real text that every Python has."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ValueError("this Python was built without its manual. Give a text file.") from None
    return [text for topic in topics.values() for text in re.split(r"\n\s*\n", topic) if text.strip()]


def read_text(path: Path) -> str:
    """In composed form, and with each line ending in a line feed."""
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}.") from None
    if text is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8.")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ValueError(f"{path} is not text: line {line} has the control character {control[0]!r}. Remove it.")
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").removesuffix("\x1a"))
    return re.sub(r"\r\n?", "\n", text)


def _decode(data: bytes) -> str | None:
    encodings = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)][:1]
    if not encodings and b"\0" in data:
        # UTF-16 with no mark: Latin letters and line ends have a zero high byte. A stray NUL is not enough.
        guess = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
        if 8 * data.count(0) >= len(data) or data.decode(guess, "replace").count("\n") > 1:
            encodings = [guess]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
