"""`torch.load` gives a ragged batch whose sizes fit its values, or raises."""

import io
import warnings
import zipfile

import pytest
import torch

import gapless as gl
from tests.differential.seeds import seeds
from tests.oracle import randn
from tests.reliability.isolation import assert_survives
from tests.reliability.mutations import damaged_bytes


def batch(rng):
    sizes = rng.choice([[3, 0, 2], [0, 0], [(2, 3), (1, 1), (0, 2)]])
    return gl.pack(randn(sizes, 2, dtype=torch.float32)).transpose(rng.randrange(3), 1)


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    return file.getvalue()


def assert_sound(x):
    assert x.shape.numel() >= x.values().numel() and x.offsets()[-1] == len(x.values()) and (x.lengths() >= 0).all()
    assert "RaggedTensor" in repr(x)
    if x.dtype == torch.float32 and not x.is_meta and x._form.batch_dim == 0 and 0 < x.shape.numel() < 1000:
        torch.testing.assert_close(x.sum(1).unbind(), [item.sum(0) for item in x.unbind()], equal_nan=True)


def bytes_case(rng, folder):
    content, file = saved(batch(rng)), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, damaged_bytes(rng, old.read(name)) if name.endswith(".pkl") else old.read(name))
    try:
        with warnings.catch_warnings(action="ignore"):
            x = torch.load(io.BytesIO(rng.choice([file.getvalue(), damaged_bytes(rng, content)])), weights_only=True)
    except Exception:  # torch's own reader raises all kinds
        return
    if isinstance(x, gl.RaggedTensor):
        assert_sound(x)


@pytest.mark.parametrize("count", [100, pytest.param(5000, marks=pytest.mark.long)])
@pytest.mark.parametrize("case", [bytes_case])
def test_damaged_files(case, count):
    assert_survives(case, seeds(count))
