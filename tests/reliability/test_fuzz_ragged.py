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
from tests.reliability.mutations import damaged_bytes, damaged_tensor, damaged_tree


class Forged:
    """Is saved as a call with these arguments."""

    def __init__(self, restore, arguments):
        self.call = restore, tuple(arguments)

    def __reduce__(self):
        return self.call


def batch(rng):
    sizes = rng.choice([[3, 0, 2], [0, 0], [(2, 3), (1, 1), (0, 2)]])
    return gl.pack(randn(sizes, 2, dtype=torch.float32)).transpose(rng.randrange(3), 1)


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    return file.getvalue()


def assert_sound(x):
    assert 0 <= x.occupancy <= 1
    if x.is_meta:
        return
    assert x.offsets()[-1] == len(x.values()) and (x.lengths() >= 0).all()
    assert "RaggedTensor" in repr(x)
    if x.dtype == torch.float32 and x._form.batch_dim == 0 and 0 < x.numel() < 1000 * x.occupancy:
        torch.testing.assert_close(x.sum(1).unbind(), [item.sum(0) for item in x.unbind()], equal_nan=True)


def forged_case(rng, folder):
    restore, arguments = batch(rng).__reduce_ex__(2)
    arguments, at = list(arguments), rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4])
    if at == 1 and rng.random() < 0.8:
        values = arguments[1]
        others = [values.to_sparse(), values.to("meta"), values[:1].expand(values.shape), torch.nn.Parameter(values)]
        arguments[1] = rng.choice([damaged_tensor(rng, values), rng.choice([*others, batch(rng)])])
    else:
        arguments[at] = damaged_tree(rng, arguments[at])
    try:
        x = torch.load(io.BytesIO(saved(Forged(restore, arguments))), weights_only=True)
    except ValueError as error:
        assert "RaggedTensor" in str(error) and len(str(error)) < 500, error
    else:
        assert_sound(x)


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
@pytest.mark.parametrize("case", [forged_case, bytes_case])
def test_damaged_files(case, count):
    assert_survives(case, seeds(count))
