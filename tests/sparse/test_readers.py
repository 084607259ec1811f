import bz2
import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from gapless.sparse import SparseLinear, read_matrix

BANNER = "%%MatrixMarket matrix coordinate real general\n"
EXPECTED = [[0, 1.5, 0], [-2, 0, 4]]


@pytest.fixture
def read(tmp_path):
    def read(content, name="matrix.mtx"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        matrix = read_matrix(tmp_path / name)
        parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        return torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=True).to_dense().tolist()

    return read


def test_untidy_files(read):
    text = "\n %%matrixmarket MATRIX Coordinate REAL General\n% café\n\n"
    text += "2 3 4\n2\t3 1\n\n% note\n 1 2 15E-1\n2 1 -2\n2 3 +3."
    for content in (text, text.replace("\n", "\r\n"), text.replace("\n", "\r")):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
            assert read(content.encode(encoding)) == EXPECTED
    assert read(gzip.compress(text.encode()), "M.MTX.GZ") == EXPECTED
    assert read(bz2.compress(text.encode()), "m.mtx.bz2") == EXPECTED
    assert read(BANNER + "2 1 0\n") == [[0], [0]]
    assert read("% note\r\n2, 3, 4\r\n\r\n0 1 4 \r\n1 2 0 2 \r\n", "m.smtx") == [[0, 1, 0], [1, 0, 2]]
    assert read("1, 2, 0\n0 0\n\n", "m.smtx") == [[0, 0]]


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("field", ["real", "integer"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
def test_what_scipy_writes(read, symmetry, field, form):
    matrix = np.random.default_rng(0).integers(-2, 3, (6, 6))
    matrix += {"general": 0, "symmetric": 1, "skew-symmetric": -1}[symmetry] * matrix.T
    file = io.BytesIO()
    scipy.io.mmwrite(file, form(matrix), field=field, symmetry=symmetry)
    assert read(file.getvalue()) == matrix.tolist()


def npz(matrix=None, **changes):
    file = io.BytesIO()
    scipy.sparse.save_npz(file, scipy.sparse.csr_array(np.array(EXPECTED)) if matrix is None else matrix)
    arrays, file = dict(np.load(io.BytesIO(file.getvalue()))) | changes, io.BytesIO()
    np.savez(file, **{name: array for name, array in arrays.items() if array is not None})
    return file.getvalue()


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(read, form):
    assert read(npz(scipy.sparse.csr_array(np.array(EXPECTED)).asformat(form)), "m.npz") == EXPECTED


def absurd_npz():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, archive.open("data.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    return file.getvalue()


BAD = [
    ("mtx", "", "doesn't start with"),
    ("mtx", b"\x89PNG\r\n\x00\xff", "doesn't start with"),
    ("mtx", BANNER.replace("real", "complex"), "complex"),
    ("mtx", BANNER + "2 2 2\n1 1 1\n", "promises 2 entries, but it holds 1"),
    ("mtx", BANNER + "2 2 1\n1 1 1\n2 2 1\n", "holds 2"),
    ("mtx", BANNER + "2 2 1\n3 1 1\n", "row 3, column 1, out of range"),
    ("mtx", BANNER + "2 2 1\n0 1 1\n", "count from 1"),
    ("mtx", BANNER + "2 2 1\n1 1 1,5\n", "1,5"),
    ("mtx", BANNER + "2 2 1\n1 1\n", "row column value"),
    ("mtx", BANNER + "2 2 1\n1 1 1e300\n", "too large"),
    ("mtx", BANNER + "2 -2 1\n", "rows, columns, entries"),
    ("mtx", BANNER + "99999999999 2 0\n", "limits are 67,108,864"),
    ("mtx", BANNER + "9 9 99999999999\n", "limits are"),
    ("mtx", BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1\n", "both triangles"),
    ("mtx", BANNER.replace("general", "symmetric") + "2 3 0\n", "square"),
    ("mtx.gz", gzip.compress((BANNER + "1 1 1\n1 1 1\n").encode(), mtime=0)[:-9], "truncated"),
    ("mtx.bz2", bz2.compress((BANNER + "1 1 1\n1 1 1\n").encode())[:-19], "truncated"),
    ("mtx.bz2", b"BZh9 is no archive", "damaged"),
    ("mtx.bz2", bz2.compress((BANNER + "%\n" * 2**20).encode()), "far more text"),
    ("smtx", "2, 2, 2\n0 1 2\n0\n", "2 column indices, but it holds 1"),
    ("smtx", "2, 2, 2\n0 3 2\n0 1\n", "offsets must rise"),
    ("smtx", "2, 2, 2\n0 1 2\n0 2\n", "out of range"),
    ("smtx", "2, 2, 2\n0 1 2\n0 x\n", "not all integers"),
    ("smtx", "99999999999, 2, 0\n", "limits are"),
    ("npz", "text", "truncated or damaged"),
    ("npz", npz()[:-30], "truncated or damaged"),
    ("npz", npz(indices=np.array([1, 0, 99])), "must be < 3"),
    ("npz", npz(indptr=np.array([0, 9, 3])), "decreas"),
    ("npz", npz(shape=np.array([10**12, 3])), "limits are"),
    ("npz", npz(shape=None), "did not write it"),
    ("npz", npz(data=np.array([1j, 2, 3])), "not a real matrix"),
    ("npz", absurd_npz(), "claims"),
    ("npz", npz(indices=np.array([1.5, 0, 2])), "not integers"),
    ("npz", npz(scipy.sparse.dia_array(np.eye(2)), offsets=np.array([2**32])), "far outside"),
    ("csv", "1,2", "must end in"),
]


@pytest.mark.parametrize("suffix, content, message", BAD, ids=[f"{suffix}: {message}" for suffix, _, message in BAD])
def test_a_bad_file_is_named_with_the_cause(read, suffix, content, message):
    with pytest.raises(ValueError, match=f"can't read .*bad.{suffix}: .*{message}"):
        read(content, f"bad.{suffix}")


def test_real_files(data):
    for path in (data / "sparse" / "mtx").glob("*.mtx"):
        if "complex" not in path.name:
            expected = scipy.sparse.coo_array(scipy.io.mmread(path)).toarray()
            assert np.array_equal(read_matrix(path, torch.float64).to_dense(), expected), path.name
    for path in (data / "sparse").glob("*.smtx"):
        matrix = read_matrix(path)
        x = torch.randint(9, (70, matrix.size(1))).float()
        assert torch.equal(SparseLinear.from_csr(matrix)(x), x @ matrix.to_dense().T)
