"""`read_matrix` gives a sound matrix, or an error that names the file."""

import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.sparse
import torch

from gapless.sparse import read_matrix
from tests.differential.seeds import seeds
from tests.reliability.isolation import assert_survives, isolated, spare_memory
from tests.reliability.mutations import EDGES, damaged_bytes, damaged_text

BANNER = "%%MatrixMarket matrix coordinate real general\n"
TEXTS = [
    ("mtx", BANNER + "% note\n3 4 3\n1 1 1.5\n3 4 -2\n2 1 3e2\n"),
    ("mtx", "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 3\n"),
    ("mtx", "%%MatrixMarket matrix array integer skew-symmetric\n3 3\n1\n0\n3\n"),
    ("mtx", "%%MatrixMarket matrix array real general\n2 2\n1\n0\n3\n4\n"),
    ("smtx", "3, 4, 4\n0 1 1 4\n1 0 2 3\n"),
]
KEYWORDS = ["array", "coordinate", "pattern", "integer", "complex", "symmetric", "skew-symmetric", "hermitian"]
FORMS = ["csr", "csc", "coo", "bsr", "dia"]
KINDS = ["?", "i1", "u1", "i4", "u4", "i8", "u8", ">i4", ">f8", "f2", "f4", "g", "c8", "S3", "U3", "O", "m8[s]", "V4"]


def arrays_of(form):
    file, matrix = io.BytesIO(), scipy.sparse.csr_array(np.array([[0, 1.5, 0, 0], [-2, 0, 4, 0]] * 2))
    scipy.sparse.save_npz(file, matrix.tobsr((2, 2)) if form == "bsr" else matrix.asformat(form))
    return dict(np.load(io.BytesIO(file.getvalue())))


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def header(descr, shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content, method, 1)
    return file.getvalue()


def damaged_member(rng, array):
    kind = rng.randrange(7)
    if kind == 0:
        return damaged_bytes(rng, npy(array))
    if kind == 1:
        shape = tuple(rng.choice(EDGES) for _ in range(rng.randrange(4)))
        return header(rng.choice([array.dtype.str, "|V0", "|S999999999"]), shape) + array.tobytes()
    if kind == 2:
        return npy(rng.choice([array[None], array[..., None], array.ravel()[1:], array.ravel()[:0], array.ravel()[0]]))
    if array.dtype.kind == "S":
        return npy(np.array(rng.choice([*FORMS, "lil", "dok", "", 3])))
    if kind == 3:
        return npy(array.astype(rng.choice(KINDS)))
    array = array.astype(rng.choice([array.dtype, np.int64, np.int64, np.float64]))
    array.flat[rng.randrange(array.size)] = np.array(rng.choice([*EDGES[:-3], -(2**63), 4, 5, 2**32 + 1]))
    return npy(array)


def assert_sound_or_refused(path, content, dtype=torch.float32):
    path.write_bytes(content)
    try:
        matrix = read_matrix(path, dtype)
    except (ValueError, MemoryError) as error:
        assert str(error).startswith(f"can't read {path}: ") and len(str(error)) < 500, error
    else:
        parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        assert torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=True).dtype == dtype


def text_case(rng, folder):
    suffix, text = rng.choice(TEXTS)
    content = damaged_text(rng, text, KEYWORDS).encode(rng.choice(["utf-8", "utf-8", "utf-16"]))
    content = rng.choice([content, content, damaged_bytes(rng, text.encode())])
    if rng.random() < 0.2:
        content = gzip.compress(content, mtime=0)
        content = rng.choice([content, damaged_bytes(rng, content)])
    assert_sound_or_refused(folder / f"m.{suffix}", content, rng.choice([torch.float16, torch.float32]))


def archive_case(rng, folder):
    arrays = arrays_of(rng.choice(FORMS))
    members, is_structural = {name: npy(array) for name, array in arrays.items()}, rng.random() < 0.75
    for name in rng.sample(list(arrays), rng.choice([1, 1, 2]) * is_structural):
        members[name] = damaged_member(rng, arrays[name])
        if rng.random() < 0.05:
            del members[name]
    content = zipped(members, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA]))
    assert_sound_or_refused(folder / "m.npz", content if is_structural else damaged_bytes(rng, content))


@pytest.mark.parametrize("count", [150, pytest.param(10_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("case", [text_case, archive_case])
def test_damaged_files(case, count):
    assert_survives(case, seeds(count))


def refusal(path):
    with spare_memory(2**26), pytest.raises((ValueError, MemoryError)) as caught:
        read_matrix(path)
    return str(caught.value)


@pytest.mark.parametrize(
    "suffix, start, filling",
    [
        ("mtx", "", "\n"),
        ("mtx", BANNER + "2 2 1\n", "1 1 1\n"),
        ("mtx", BANNER + "2 2 1\n1 1 ", "1"),
        ("smtx", "1, 1, 1\n0 1\n0\n", "% a comment that goes on and on\n"),
    ],
    ids=["blank lines", "entries", "one number", "comments"],
)
def test_text_that_unpacks_to_gigabytes_is_refused_early(tmp_path, suffix, start, filling):
    path, megabyte = tmp_path / f"m.{suffix}.gz", gzip.compress(filling.encode() * (2**20 // len(filling)))
    path.write_bytes(gzip.compress(start.encode()) + megabyte * 2048)
    assert "far more text than its header calls for" in isolated(refusal, path, seconds=60)


@pytest.mark.parametrize(
    "name, descr, shape", [("shape", "<i8", (2**23,)), ("format", f"|S{2**26}", ()), ("indptr", "<i8", (2**23,))]
)
def test_an_array_that_unpacks_to_more_than_the_matrix_needs_is_not_read(tmp_path, name, descr, shape):
    members = {name: npy(array) for name, array in arrays_of("csr").items()}
    (tmp_path / "m.npz").write_bytes(zipped(members | {name: header(descr, shape) + bytes(2**26)}))
    assert f"its {name}.npy claims" in isolated(refusal, tmp_path / "m.npz")


def test_a_matrix_that_does_not_fit_in_memory_is_named(tmp_path):
    (tmp_path / "m.mtx").write_text(BANNER + f"{2**26} 1 0\n")
    assert "m.mtx: there is not enough memory" in isolated(refusal, tmp_path / "m.mtx")
