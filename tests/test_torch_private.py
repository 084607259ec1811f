"""Each private API that gapless leans on still does what it is used for."""

import copy

import torch
from torch.autograd import forward_ad
from torch.nn.utils import prune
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


def test_inference_is_plain_only_when_nothing_watches():
    x, trained = torch.zeros(1), torch.zeros(1, requires_grad=True)
    assert torch_private.is_plain_inference(x, None) and not torch_private.is_plain_inference(x, trained)
    with torch.autocast("cpu"):
        assert not torch_private.is_plain_inference(x)


def test_in_place_changes_are_seen():
    x, y = torch.zeros(1), torch.ones(1)
    assert torch_private.written_arguments(torch.ops.aten.add_.Tensor, (x, y), {}) == [x]
    assert torch_private.version_of(x) < torch_private.version_of(x.add_(y))


def test_torchs_pruning_is_found_and_forgotten():
    layer = prune.l1_unstructured(torch.nn.Linear(4, 2), "weight", 0.5)
    assert torch_private.pruning_mask(layer, "weight").sum() == 4
    torch_private.forget_pruning(layer, "weight")
    assert list(torch_private.own_parameters(layer)) == list(layer.state_dict()) == ["weight", "bias"]
    assert torch_private.parameter_of(layer, "weight") is layer.weight


def test_a_tensor_can_become_another():
    x, weight = (
        torch_private.make_subclass(type("Odd", (torch.Tensor,), {}), torch.zeros(2)),
        torch.ones(3, requires_grad=True),
    )
    torch_private.become(x, weight * 2)
    assert type(x) is torch.Tensor and torch.autograd.grad(x.sum(), weight)[0].tolist() == [2, 2, 2]
    assert torch_private.storage_id(x[1:]) == torch_private.storage_id(x) != torch_private.storage_id(weight)


def test_hooks_and_overrides_are_noticed():
    layer = torch.nn.ReLU()
    assert not torch_private.has_hooks(layer) and not torch_private.overrides_ops(torch.nn.Parameter(torch.zeros(1)))
    layer.register_forward_pre_hook(print)
    assert torch_private.has_hooks(layer) and torch_private.overrides_ops(gl.pack([torch.zeros(1)]))


def test_each_backward_pass_has_its_own_id():
    x, ids = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: ids.append(torch_private.backward_pass_id()))
    for _ in range(2):
        (2 * x).backward()
    assert len({*ids, torch_private.backward_pass_id()}) == 3


def test_a_load_hook_can_be_removed_from_a_copy():
    def hook(module, keys):
        calls.append(module)

    layer, calls = torch.nn.Linear(1, 1), []
    layer.register_load_state_dict_post_hook(hook)
    twin = copy.deepcopy(layer)
    torch_private.forget_load_hook(twin, hook)
    for each in (layer, twin):
        each.load_state_dict(layer.state_dict())
    assert calls == [layer]
