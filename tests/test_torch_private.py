"""Each private API that gapless leans on still does what it is used for."""

import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import gapless as gl
from gapless import torch_private
from gapless.jit import threads


def test_a_ragged_tensor_can_be_seen_as_its_values():
    x = gl.pack([torch.zeros(2, 3), torch.zeros(1, 3)])
    with torch_private.as_plain_tensors():
        assert x.shape == (3, 3) and type(x + 1) is torch.Tensor


def test_transforms_and_modes_are_noticed():
    seen = [torch_private.is_transformed(), torch_private.is_observed()]
    torch.func.vmap(lambda x: seen.append(torch_private.is_transformed()) or x)(torch.zeros(1))
    with forward_ad.dual_level():
        seen.append(torch_private.is_transformed())
    with FlopCounterMode(display=False):
        seen.append(torch_private.is_observed())
    assert seen == [False, False, True, True, True]


def test_a_backward_pass_is_noticed():
    x, seen = torch.zeros((), requires_grad=True), [torch_private.is_backward_formula(torch.ops.aten.mul.Tensor)]
    x.register_hook(lambda _: seen.append(torch_private.is_backward_formula(torch.ops.aten.mul.Tensor)))
    x.backward()
    assert seen == [False, True]


def test_argument_names_come_from_the_schemas():
    assert {"self": None, "chunks": None, "dim": 0} in torch_private.signatures("chunk")
    assert not torch_private.signatures("no such op")


def test_torchs_openmp_runtime_is_found_where_it_has_one():
    assert "OpenMP" in threads.runtime_name() or not torch.backends.openmp.is_available()
