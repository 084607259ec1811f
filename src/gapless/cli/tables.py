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
_WELL_QUOTED = re.compile(r'"((?:[^"]|"")*)"', re.S)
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
    at = _chosen(path, header, others, column) if rows else 0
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
        # With no tab, a .tsv is one column, unless its header shows that a spreadsheet saved it another way.
        is_tabbed = suffix == ".tsv" and ("\t" in text or not _is_header(re.split("[,;|]", text.partition("\n")[0])))
        return _split_header(_table(path, text, "\t" if is_tabbed else ",;\t|"), column)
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


def _table(path: Path, text: str, delimiters: str) -> Rows:
    """With the delimiter that gives every row the most columns. Titles above the table are left out."""
    skipped = 0
    if hint := re.match(r'"?sep=(.)"?.*\n', text):  # for Excel
        text, delimiters, skipped = text[hint.end() :], hint[1], 1
    tables, faults = list[Rows](), list[tuple[int, str]]()
    for delimiter in delimiters:
        numbered = _rows(text, delimiter)
        if isinstance(numbered, int):
            width = text.lstrip().partition("\n")[0].count(delimiter) + 1
            faults += [(width, f"line {numbered + skipped} of {path} has a quote that is not closed, or not doubled")]
            continue
        while _is_title([row for _, row in numbered]):
            numbered = numbered[1:]
        width = len(numbered[0][1]) if numbered else 1
        ragged = [(number, row) for number, row in numbered if any(row[width:]) or 1 == len(row) < width]
        if not ragged:
            tables.append([(row + [""] * width)[:width] for _, row in numbered])
        else:
            number, row = ragged[0]
            faults += [(width, f"line {number + skipped} of {path} has {len(row)} cells, but the first has {width}")]
    best = max(tables, key=lambda rows: len(rows[0]) if rows else 0, default=None)
    if best is None or (best and len(best[0]) == 1 < max(faults, default=(0,))[0]):
        raise ValueError(f"{max(faults)[1]}. Quote the text, or save the file as .txt if each line is one example.")
    return best


def _is_title(rows: Rows) -> bool:
    """Whether a header of several cells follows the first row: at once, or if that has one cell, soon."""
    if not rows or _is_header(rows[0]):
        return False
    below = rows[1:2] if sum(map(bool, rows[0])) > 1 else rows[1:6]
    return any(sum(map(bool, row)) > 1 and _is_header(row) for row in below)


def _is_header(row: list[str]) -> bool:
    return any(cell.strip(' "').lower() in _NAMES for cell in row)


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]] | int:
    """The rows that are not blank, with their line numbers; or the number of the line that can't be read.

    Most tab-separated corpora don't quote, and have stray quotes in their text. So where tabs alone make a regular
    table, only a cell that is properly quoted loses its quotes.
    """
    lines = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if delimiter == "\t" and len({len(row) for _, row in lines}) == 1 and len(lines[0][1]) > 1:
        return [(number, [*map(_unquoted, row)]) for number, row in lines]
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        found = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error:
        return reader.line_num
    return [(number, row) for number, row in found if any(row)]


def _unquoted(cell: str) -> str:
    quoted = _WELL_QUOTED.fullmatch(cell.strip())
    return (quoted[1].replace('""', '"') if quoted else cell).strip()


def _split_header(rows: Rows, column: str | None) -> tuple[list[str], Rows]:
    """The first row is a header if it has a known name, or a word above a column of numbers."""
    first, rest = rows[0] if rows else [], rows[1:]
    names = {*_NAMES, *([column.lower()] if column and not column.isdecimal() else [])}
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
        found = known or (spaced if len(spaced) == 1 else wordy) or list(places)
    if len(found) == 1:
        return found[0]
    choices = ", ".join(f"{n + 1} ({(header or rows[0])[n][:30]!r})" for n in found or places)
    problem = "has several columns that could be the text" if wordy else "has no column with words in it"
    problem = f"has no column {column!r}" if column and not found else problem
    raise ValueError(f"{path} {problem}. Pass {option} with a name or a number: {choices}.")
