"""Reads text files as people really save them."""

import re
import unicodedata
from pathlib import Path

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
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
    import chardet  # here, since most commands read no text

    try:
        data = path.read_bytes()
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}.") from None
    if not data.strip():
        return ""
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding=None)
    if found["encoding"] is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8.")
    text = data.decode(found["encoding"])
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ValueError(f"{path} is not text: line {line} has the control character {control[0]!r}. Remove it.")
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").removesuffix("\x1a"))
    return re.sub(r"\r\n?", "\n", text)
