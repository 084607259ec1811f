"""Reads one column of text from a table or from JSON lines."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from .text import read_lines, read_text

_NAMES = ("text", "sentence", "review", "content")  # of a column that is taken without asking
_WITH_COLUMNS = (".csv", ".tsv", ".jsonl", ".ndjson")
_TITLES = 5  # the most rows above a header
Rows = list[list[str]]


def read_examples(path: Path, column: str | None = None) -> list[str]:
    """By the file's suffix; any other has one example a line. `column` is a name, or a number from 1."""
    if path.suffix.lower() not in _WITH_COLUMNS:
        if column:
            raise ValueError(f"{path} has one example a line, and no columns. Leave out --column.")
        return read_lines(path)
    header, rows = _columns(path, column)
    at = _chosen(path, header, rows, column) if rows else 0
    return [row[at] for row in _with_text(path, rows, at, column)]


def read_labelled(path: Path, column: str | None, labels: str) -> list[tuple[str, str]]:
    """Each text with its label. `labels` is a column too."""
    if path.suffix.lower() not in _WITH_COLUMNS:
        raise ValueError(f"{path} has one example a line, and no columns. Leave out --labels, or give a .csv file.")
    header, rows = _columns(path, column or labels)
    label = _chosen(path, header, rows, labels, "--labels") if rows else 0
    others = [[cell * (n != label) for n, cell in enumerate(row)] for row in rows]
    at = _chosen(path, header, others, column) if rows and rows[0][1:] else 0
    if rows and at == label:
        raise ValueError(f"{path} needs one column for the texts and another for the labels.")
    return [(row[at], row[label]) for row in _with_text(path, rows, at, column)]


def _with_text(path: Path, rows: Rows, at: int, column: str | None) -> Rows:
    rows = [row for row in rows if row[at]]
    if not rows:
        raise ValueError(f"{path} has no text{f' in column {column}' * bool(column)}. It needs one example a row.")
    return rows


def _columns(path: Path, column: str | None) -> tuple[list[str], Rows]:
    """The header, if there is one, and the rows."""
    suffix, text = path.suffix.lower(), read_text(path)
    if suffix in (".csv", ".tsv"):
        names = {*_NAMES, *([column.lower()] if column and not column.isdecimal() else [])}
        return _split_header(_table(path, text, names), names)
    return _records(path, text)


def _records(path: Path, text: str) -> tuple[list[str], Rows]:
    records: list[dict[str, Any]] = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            record = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep")
            raise ValueError(f"line {number} of {path} is not JSON ({reason}). Each line must be one object.") from None
        if not isinstance(record, dict | str):
            raise ValueError(f"line {number} of {path} is neither an object nor a string. Each line must be one.")
        records.append(record if isinstance(record, dict) else {"text": record})
    names = list(dict.fromkeys(name for record in records for name in record))
    return names, [[_cell(record.get(name)) for name in names] for record in records if record]


def _cell(x: Any) -> str:
    """A number may be a label. Anything else that is no string counts as empty."""
    if isinstance(x, str):
        return x.encode(errors="replace").decode().strip()  # JSON can spell half a surrogate pair
    return str(x + 0) if isinstance(x, int | float) else ""


def _table(path: Path, text: str, names: set[str]) -> Rows:
    """In the dialect that gives each row the same, largest number of cells. Sniffers mistake prose's punctuation."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    dialects = [("\t", True), ("\t", False)]  # most tab-separated corpora quote nothing, and have stray quotes
    if path.suffix.lower() == ".csv" or names & set(re.split("[,;|]", text.partition("\n")[0].lower())):
        dialects = [(",", True), (";", True), ("|", True), *dialects]
    tries = [_rows(text, delimiter, is_quoted, names) for delimiter, is_quoted in dialects]
    rows, fault = max(tries, key=lambda found: _merit(*found))
    if fault:
        raise ValueError(f"{fault.format(path)}. Quote the text, or save the file as .txt if each line is one example.")
    return rows


def _merit(rows: Rows, fault: str | None) -> tuple[bool, bool, int, int]:
    """A stray quote may join two rows of a table and leave it regular, so more rows are better."""
    width = len(rows[0]) if rows else 0
    return width > 1, fault is None, width, len(rows) if width > 1 else 0


def _rows(text: str, delimiter: str, is_quoted: bool, names: set[str]) -> tuple[Rows, str | None]:
    """From the header on, if an early row has one of the names; and what is wrong with them."""
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    rows, lines, fault = list[list[str]](), list[int](), None
    try:
        for row in reader:
            if "".join(row).strip():
                rows.append([cell.strip() for cell in row])
                lines.append(reader.line_num)
    except csv.Error:
        fault = f"line {reader.line_num} of {{}} has a quote that is not closed, or not doubled"
    top = next((n for n, row in enumerate(rows[: _TITLES + 1]) if names & set(map(str.lower, row))), 0)
    width = len(rows[top]) if rows else 0
    for line, row in zip(lines[top:], rows[top:], strict=True):
        if not fault and (any(row[width:]) or 1 == len(row) < width):
            fault = f"line {line} of {{}} has {len(row)} cells, but the first has {width}"
    return [(row + [""] * width)[:width] for row in rows[top:]], fault


def _split_header(rows: Rows, names: set[str]) -> tuple[list[str], Rows]:
    """The first row is a header if it has one of the names, or a word above a column of numbers."""
    first, rest = rows[0] if rows else [], rows[1:]
    named, columns = any(cell.lower() in names for cell in first), zip(first, *rest, strict=True)
    labelled = any(_has_letters([top]) and any(below) and not _has_letters(below) for top, *below in columns)
    return (first, [row for row in rest if row != first]) if named or labelled else ([], rows)


def _has_letters(cells: list[str]) -> bool:
    return any(letter.isalpha() for cell in cells for letter in cell)


def _has_words(cells: list[str]) -> bool:
    return any(re.search(r"[^\W\d_]{2}", cell) for cell in cells)


def _chosen(path: Path, header: list[str], rows: Rows, column: str | None, option: str = "--column") -> int:
    names, places = [name.lower() for name in header], range(len(rows[0]))
    wordy = [n for n in places if _has_words([row[n] for row in rows])]
    if column:
        found = [n for n, name in enumerate(names) if name == column.strip().lower()]
        found = found or [n for n in places if str(n + 1) == column]
    else:
        known = [n for n in wordy if names and names[n] in _NAMES]
        spaced = [n for n in wordy if any(" " in row[n] for row in rows)]
        lettered = [n for n in places if _has_letters([row[n] for row in rows])]
        found = known or (spaced if len(spaced) == 1 else wordy) or lettered
    if len(found) == 1:
        return found[0]
    choices = ", ".join(f"{n + 1} ({(header or rows[0])[n][:30]!r})" for n in found or places)
    problem = "has several columns that could be the text" if wordy else "has no column with words in it"
    problem = f"has no column {column!r}" if column and not found else problem
    raise ValueError(f"{path} {problem}. Pass {option} with a name or a number: {choices}.")
