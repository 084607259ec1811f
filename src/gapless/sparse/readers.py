"""Reads sparse matrices from Matrix Market, `.smtx` and SciPy's `.npz` files.

SciPy reads its own format. Text goes through NumPy's parser, because SciPy's takes `1,5` and `1D3` for 1.
"""

import bz2
import gzip
import io
import math
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.offsets import running_sum
from ..kernels.operator import FLOATS
from ..quiet import no_warnings

Array = np.ndarray[Any, Any]
_MOST_ROWS = 2**26  # and columns: the row offsets alone then take 512 MiB
_MOST_ENTRIES = 2**29
_MOST_SETTINGS, _WIDEST_NUMBER = 64, 16  # numbers in an array such as the shape, and bytes in a number
_INDEX_ARRAYS = ("indices", "indptr", "row", "col", "coords", "offsets")
_LONGEST_HEADER = 1 << 16  # characters in a line
_SPARE_TEXT, _ENTRY_TEXT = 1 << 20, 1 << 10  # bytes that an archive may unpack to: for comments, and for each entry
_ARCHIVES: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open}  # by their first bytes
_LONGEST_CAUSE = 300  # characters: other libraries' errors quote whole lines


class Entries(NamedTuple):
    """In any order, counted from 0. Repeated ones add up."""

    shape: tuple[int, int]
    rows: Array
    columns: Array
    values: Array


def read_matrix(path: str | os.PathLike[str], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The CSR tensor in a `.mtx`, `.smtx` or `.npz` file. The first two may end in `.gz` or `.bz2`.

    Repeated entries add up, and the entries of a file that holds only a pattern are 1.
    """
    file = Path(path)
    kind = Path(file.name.lower().removesuffix(".gz").removesuffix(".bz2")).suffix
    if dtype not in FLOATS:
        raise TypeError(f"a matrix is read as a floating dtype, not {dtype}.")
    if kind not in _READERS:
        raise ValueError(f"can't read {file}: its name must end in .mtx, .smtx or .npz.")
    with file.open("rb") as raw:
        try:
            with no_warnings():  # of NumPy on no entries, and of torch on CSR's beta state
                return _csr(_READERS[kind](raw), dtype)
        except UnicodeError:
            cause = "it is not a text file."
        except (EOFError, zlib.error, OSError, zipfile.BadZipFile) as error:
            cause = f"it is truncated or damaged ({error})."
        except (ValueError, _Excess) as error:
            cause = str(error)
        except MemoryError:
            raise MemoryError(f"can't read {file}: there is not enough memory for its matrix.") from None
    raise ValueError(f"can't read {file}: {cause[:_LONGEST_CAUSE]}")


class _Excess(Exception):
    """No ValueError, which would be taken for a bad entry."""


class _Unpacked(io.BufferedReader):
    """A megabyte can unpack to a gigabyte, so this stops at what the header accounts for."""

    allowed = _SPARE_TEXT

    def read1(self, size: int = -1) -> bytes:
        if self.tell() > self.allowed:
            raise _Excess("it unpacks to far more text than its header calls for. If that is right, unpack it first.")
        return super().read1(size)


def _text(raw: io.BufferedReader) -> io.TextIOWrapper:
    unpack = _ARCHIVES.get(raw.peek(2)[:2])
    stream = _Unpacked(unpack(raw)) if unpack else raw
    wide = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
    return io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="replace")  # comments are in any encoding


def _line(text: io.TextIOWrapper, comments: bool = True, limit: int = _LONGEST_HEADER) -> str:
    """The next line that holds something; empty at the end of the file."""
    while line := text.readline(limit):
        if len(line) == limit:
            raise ValueError(f"a line that starts with {line[:20]!r} is longer than the header allows.")
        if (line := line.strip()) and not (comments and line.startswith(("%", "#"))):
            return line
    return ""


def _sizes(text: io.TextIOWrapper, names: str) -> list[int]:
    line = _line(text)
    fields = line.replace(",", " ").split()
    if len(fields) != len(names.split(", ")) or not all(field.isdecimal() and len(field) < 99 for field in fields):
        raise ValueError(f"expected a line with the {names}, but found {line[:60]!r}.")
    sizes = [int(field) for field in fields]
    entries = sizes[2] if len(sizes) > 2 else sizes[0] * sizes[1]
    _check_size(sizes[0], sizes[1], entries)
    if isinstance(text.buffer, _Unpacked):
        text.buffer.allowed += _ENTRY_TEXT * (sizes[0] + entries)
    return sizes


def _check_size(rows: int, columns: int, entries: int) -> None:
    if max(rows, columns) > _MOST_ROWS or entries > _MOST_ENTRIES:
        raise ValueError(
            f"it claims {rows:,} x {columns:,} with {entries:,} entries. The limits are {_MOST_ROWS:,} rows or "
            f"columns, and {_MOST_ENTRIES:,} entries."
        )


def _table(lines: Any, fields: list[tuple[str, str]], count: int) -> Array:
    try:
        table = np.loadtxt(lines, fields, comments="%", ndmin=1)
    except ValueError as error:
        raise ValueError(
            f"each entry must be `{' '.join(name for name, _ in fields)}`: {str(error).split(';')[0]}"
        ) from None
    if len(table) != count:
        cause = "Is it truncated?" if len(table) < count else "Correct the header."
        raise ValueError(f"its header promises {count:,} entries, but it holds {len(table):,}. {cause}")
    return table


def _matrix_market(raw: io.BufferedReader) -> Entries:
    text = _text(raw)
    banner = _line(text, comments=False).lower().lstrip("%").split()
    if len(banner) != 5 or banner[:2] != ["matrixmarket", "matrix"]:
        raise ValueError("it doesn't start with a line such as `%%MatrixMarket matrix coordinate real general`.")
    layout, field, symmetry = banner[2:]
    fields = ("real", "double", "integer", *["pattern"] * (layout == "coordinate"))
    for found, known in ((layout, ("coordinate", "array")), (field, fields), (symmetry, tuple(_MIRRORS))):
        if found not in known:
            raise ValueError(f"it holds a {found[:30]} matrix, and gapless reads {', '.join(known)}.")
    coordinates, sign = layout == "coordinate", _MIRRORS[symmetry]
    height, width, *count = _sizes(text, "rows, columns, entries" if coordinates else "rows, columns")
    if sign and height != width:
        raise ValueError(f"a {symmetry} matrix must be square, not {height} x {width}.")
    if coordinates:
        table = _table(text, [("row", "i8"), ("column", "i8"), *[("value", "f8")] * (field != "pattern")], count[0])
        rows, columns = table["row"] - 1, table["column"] - 1
        values = np.ones(len(table)) if field == "pattern" else table["value"]
    else:  # column by column; of a symmetric matrix, the lower triangle
        values = _table(text, [("value", "f8")], height * (height + sign) // 2 if sign else height * width)["value"]
        columns, rows = np.triu_indices(height, sign < 0) if sign else np.divmod(np.arange(len(values)), max(height, 1))
        rows, columns, values = (x[values != 0] for x in (rows, columns, values))
    entries = _in_range(Entries((height, width), rows, columns, values), first=1)
    if not sign:
        return entries
    if len(np.intersect1d((rows * width + columns)[rows > columns], (columns * width + rows)[rows < columns])):
        raise ValueError(f"it says {symmetry}, but lists both triangles. Change that word to `general`.")
    mirrored = [x[rows != columns] for x in (columns, rows, sign * values)]
    return Entries(entries.shape, *(np.concatenate(pair) for pair in zip(entries[1:], mirrored, strict=True)))


def _smtx(raw: io.BufferedReader) -> Entries:
    text = _text(raw)
    height, width, count = _sizes(text, "rows, columns, nonzeros")

    def numbers(what: str, size: int) -> Array:
        line = _line(text, limit=32 * size + _LONGEST_HEADER)
        try:
            found = np.loadtxt([line.replace(",", " ")], np.int64, comments="%", ndmin=1)
        except ValueError as error:
            raise ValueError(f"its {what} are not all integers: {error}") from None
        if len(found) != size:
            raise ValueError(f"its header calls for {size:,} {what}, but it holds {len(found):,}. Is it truncated?")
        return found

    offsets, columns = numbers("row offsets", height + 1), numbers("column indices", count)
    if offsets[0] != 0 or offsets[-1] != count or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"its row offsets must rise from 0 to the {count:,} nonzeros.")
    if extra := _line(text):
        raise ValueError(f"it has more than three lines: {extra[:20]!r} follows the column indices.")
    return _in_range(Entries((height, width), np.repeat(np.arange(height), np.diff(offsets)), columns, np.ones(count)))


def _npz(raw: io.BufferedReader) -> Entries:
    try:
        import scipy.sparse
    except ImportError:
        raise ImportError("reading .npz files needs SciPy. Run: pip install scipy") from None
    try:
        _check_archive(raw)
        matrix = scipy.sparse.load_npz(raw)
        if hasattr(matrix, "check_format"):  # SciPy's conversions trust the indices
            matrix.check_format(full_check=True)
            if (np.diff(matrix.indptr) < 0).any():
                raise ValueError("its offsets decrease.")
    except (ValueError, MemoryError, EOFError, zipfile.BadZipFile):
        raise
    except Exception as error:  # each decompressor and NumPy's parser of headers have their own
        raise ValueError(f"scipy.sparse.save_npz did not write it, or it is damaged ({error}).") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise ValueError(f"it holds {matrix.ndim} dims of {matrix.dtype}, not a real matrix.")
    found = matrix.tocoo()
    return _in_range(Entries(found.shape, found.row.astype(np.int64), found.col.astype(np.int64), found.data))


def _check_archive(raw: io.BufferedReader) -> None:
    """NumPy allocates what an array's header claims before it reads the array."""
    counts = {}
    with zipfile.ZipFile(raw) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                old = np.lib.format.read_magic(stream) == (1, 0)
                shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
                    stream
                )
            name, count = member.filename.removesuffix(".npy"), math.prod(shape)
            most = _MOST_SETTINGS if name in ("format", "shape", "_is_array") else _MOST_ENTRIES
            if max(count, *shape, 0) > most or count * dtype.itemsize > min(member.file_size, _WIDEST_NUMBER * most):
                raise ValueError(f"its {member.filename} claims {shape} of {dtype}: more than it holds, or can need.")
            if name in _INDEX_ARRAYS and dtype.kind not in "iu":  # SciPy would round them
                raise ValueError(f"its {member.filename} holds {dtype}, not integers.")
            counts[name] = count
    raw.seek(0)
    with np.load(raw) as arrays:
        shape = arrays["shape"].tolist()
        _check_size(shape[0], shape[-1], 0)
        stored = counts.get("data", 0)
        for name, most in (("indptr", max(shape) + 1), *((name, stored) for name in ("indices", "row", "col"))):
            if counts.get(name, 0) > most:
                raise ValueError(f"its {name}.npy claims {counts[name]:,} numbers, but the matrix has {most:,}.")
        if "offsets" in counts and (np.abs(arrays["offsets"].astype(np.float64)) > _MOST_ROWS).any():
            raise ValueError("a diagonal lies far outside the matrix.")  # SciPy would wrap it into 32 bits
    raw.seek(0)


def _in_range(entries: Entries, first: int = 0) -> Entries:
    """`first` is what the file counts from."""
    (height, width), rows, columns, _ = entries
    outside = np.flatnonzero((rows < 0) | (rows >= height) | (columns < 0) | (columns >= width))
    if len(outside):
        at = outside[0]
        raise ValueError(
            f"entry {at + 1} is at row {rows[at] + first}, column {columns[at] + first}, out of range for "
            f"{height} x {width}. Indices count from {first}."
        )
    return entries


def _csr(entries: Entries, dtype: torch.dtype) -> torch.Tensor:
    height, width = entries.shape
    places, targets = np.unique(entries.rows * width + entries.columns, return_inverse=True)
    exact = torch.from_numpy(np.bincount(targets, entries.values.astype(np.float64), len(places))).double()
    if (exact.to(dtype).isinf() & exact.isfinite()).any():
        raise ValueError(f"it holds values too large for {dtype}. Pass dtype=torch.float64.")
    rows, columns = np.divmod(places, max(width, 1))
    offsets = torch.from_numpy(running_sum(np.bincount(rows, minlength=height)))
    # An empty NumPy array has a stride of 0, which older versions of torch refuse in a CSR tensor.
    parts = torch.from_numpy(columns), exact.to(dtype)
    indices, values = (part if len(part) else part.new_empty(0) for part in parts)
    return torch.sparse_csr_tensor(offsets, indices, values, entries.shape, check_invariants=False)


_MIRRORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}  # the sign across the diagonal
_READERS: dict[str, Callable[[io.BufferedReader], Entries]] = {".mtx": _matrix_market, ".smtx": _smtx, ".npz": _npz}
