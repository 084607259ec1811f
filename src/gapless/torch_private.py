"""Every private PyTorch API that gapless uses. tests/test_torch_private.py fails when one changes."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.data._utils import collate

# Inside this context a RaggedTensor is its packed values.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# TransformerEncoder asks this before it converts a batch to torch's own nested tensor.
mask_is_left_aligned = torch._nested_tensor_from_mask_left_aligned
# What `nn.utils.rnn.pack_padded_sequence` calls once it has sorted the items.
pack_padded_sequence = torch._pack_padded_sequence
# How `default_collate` treats each type: the documented way to extend it, in a private module.
default_collate_fn_map = collate.default_collate_fn_map
# The file of the extension module whose dependencies include torch's OpenMP runtime.
extension_path: str = torch._C.__file__


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work, which see only ops that torch knows."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a tracer or a dispatch mode (fake tensors, selective checkpointing) must see each op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


def is_backward_formula(op: object) -> bool:
    """Whether `op` is an ATen op that a dispatch mode is passing on from autograd's own backward pass."""
    return isinstance(op, torch._ops.OpOverload) and torch._C._current_graph_task_id() != -1


def argument_names(op_name: str) -> list[list[str]]:
    """The argument names of each overload of an ATen op; none if there is no such op."""
    return [[a.name for a in schema.arguments] for schema in torch._C._jit_get_schemas_for_operator(f"aten::{op_name}")]


def allocation_events(profile: torch.profiler.profile) -> list[tuple[int, int]]:
    """The time and the change in bytes of each CPU allocation and release in a finished profile."""
    events: list[Any] = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    on_cpu = (e for e in events if e.name() == "[memory]" and e.device_type() == torch.autograd.DeviceType.CPU)
    return [(event.start_ns(), event.nbytes()) for event in on_cpu]
