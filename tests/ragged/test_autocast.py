"""Each rule's dtypes under a GPU's autocast, against torch's on fake CUDA tensors."""

import contextlib
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import gapless as gl
from gapless.kernels import devices
from gapless.ragged.dispatch import RULES, name_of

CUDA = torch.device("cuda")


class LikeCuda(TorchDispatchMode):
    """Gives each op on CPU tensors the dtype that autocast gives it on CUDA ones."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCUDA"):
            with self:
                found = op.decompose(*args, **kwargs) if op.namespace == "aten" else NotImplemented
            return op(*args, **kwargs) if found is NotImplemented else found
        dtype = tree_leaves(on_fake_tensors(op, args, kwargs))[0].dtype
        cast = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
        return op(*cast[0], **cast[1]) if dtype.is_floating_point else op(*args, **kwargs)


def on_fake_tensors(op, args, kwargs):
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with _disable_current_modes(), torch._C._ForceDispatchKeyGuard(included, excluded - keys), FakeTensorMode():
        given = tree_map_only(torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=CUDA), (args, kwargs))
        return op(*given[0], **given[1])


@contextlib.contextmanager
def cuda_autocast():
    """`torch.autocast` turns itself off where there is no GPU."""
    devices.rehearsal.device = CUDA
    torch.set_autocast_enabled("cuda", True)
    try:
        with torch.inference_mode(), LikeCuda():
            yield
    finally:
        devices.rehearsal.device = None
        torch.set_autocast_enabled("cuda", False)


def test_a_sum_of_halves_does_not_overflow():
    x = gl.pack([torch.full((length, 2), 200.0, dtype=torch.float16) for length in (512, 400)])
    with cuda_autocast():
        assert x.sum(1).tolist() == [[102400] * 2, [80000] * 2]
        assert x.cumsum(1).values().max() == 102400 and x.sum(1, dtype=torch.float16).isinf().all()


@pytest.mark.long
@pytest.mark.parametrize("part", range(4))
def test_every_rule_gives_torchs_dtypes(part):
    from tests.opinfo import OPS, Gapless, trials

    names, wrong, compared = set(map(name_of, RULES)), {}, 0
    for name, info in [(name, info) for name, info in OPS.items() if info.name.split(".")[-1] in names][part::4]:
        for trial in trials(info, 4):
            halves = tree_map_only(torch.Tensor, lambda x: x.half() if x.is_floating_point() else x, trial.leaves)
            trial, size = trial._replace(leaves=halves), trial.leaves[0].size(trial.dim)
            items = trial.items([max(size - n % 3, 1) for n in range(len(trial.leaves[0]))])
            batches = trial.packed(Gapless(), tree_map_only(torch.Tensor, torch.Tensor.detach, items))
            with cuda_autocast(), warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                expected, found = ({x.dtype for x in trial.call(changes)} for changes in ({}, batches))
                compared += 1
                if found != expected:
                    wrong[name] = found, expected
    assert not wrong and compared > 200
