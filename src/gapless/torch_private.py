"""Every private PyTorch API that gapless uses, except those of `dynamo_private`.

A name that is gone raises when it is used, not on import. tests/test_torch_private.py fails when one changes.
It also tests the methods that torch calls on a subclass, which can't be moved here: `_save_to_state_dict`,
`_load_from_state_dict` and `__prepare_scriptable__`.
"""

import contextlib
import functools
import logging
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad

from .missing import Names, private

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

_C, _functorch, _autograd = Names("torch._C"), Names("torch._C._functorch"), Names("torch._C._autograd")
_frames, _device = Names("torch._C._dynamo.eval_frame"), Names("torch.utils._device")
_python_dispatch, pyfunctorch = Names("torch.utils._python_dispatch"), Names("torch._functorch.pyfunctorch")
eager_transforms, vmap = private("torch._functorch.eager_transforms"), private("torch._functorch:vmap")

PLAIN = (torch.Tensor, torch.nn.Parameter)
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_NO_OVERRIDE = _C._disabled_torch_function_impl
# Inside this context a RaggedTensor is its packed values.
as_plain_tensors = _C.DisableTorchFunctionSubclass
# Inside this context neither subclasses nor modes see a call.
without_torch_function = _C.DisableTorchFunction
# False inside either.
sees_subclasses = _C._is_torch_function_enabled
# Inside this context they do again.
with_torch_function = _C._EnableTorchFunction
# False during `torch.autograd.grad`, where a nested backward pass would add to `.grad` and not to the result.
can_nest_backward = private("torch.autograd._is_checkpoint_valid")
# Inside `keeping_version(tensor)`, writes to it are not counted.
keeping_version = private("torch.autograd._unsafe_preserve_version_counter")
# Inside this context no dispatch mode or tracer sees an op.
unobserved = _C._DisableTorchDispatch
is_any_autocast_enabled = _C._is_any_autocast_enabled
# Tells apart the backward passes that go through one graph; -1 outside any.
backward_pass_id = _C._current_graph_task_id
# TransformerEncoder asks this before it converts a batch to torch's own nested tensor.
mask_is_left_aligned = private("torch._nested_tensor_from_mask_left_aligned")
# What `nn.utils.rnn.pack_padded_sequence` calls once it has sorted the items.
pack_padded_sequence = private("torch._pack_padded_sequence")
# What forward-mode autograd calls to attach a tangent and to read it.
make_dual, unpack_dual = private("torch._make_dual"), private("torch._unpack_dual")
# Whether a tensor belongs to a `torch.func` transform, even one that has returned.
is_transform_wrapper = _functorch.is_functorch_wrapped_tensor
# How `default_collate` treats each type: the documented way to extend it, in a private module.
default_collate_fn_map = private("torch.utils.data._utils.collate.default_collate_fn_map")
# `tree_map_only(kind, change, tree)`: the same containers, with each leaf of that type changed.
tree_map_only = private("torch.utils._pytree.tree_map_only")
# The op that `F.scaled_dot_product_attention` runs on a CPU, and the one for a layer of an LSTM.
CPU_ATTENTION = private("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu")
CPU_LSTM = private("torch:ops.aten.mkldnn_rnn_layer")
# The documented way to see every op, in a private module.
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
# Private attributes and methods of a tensor that torch's own Python code reads, and so that need a rule.
TENSOR_ATTRIBUTES = "_base _version _backward_hooks _post_accumulate_grad_hooks _cdata"
TENSOR_QUESTIONS = "_is_view _is_zerotensor"
# The private attributes whose value is a tensor that others hold too.
SHARED_TENSORS = ("_base", "_grad")
# The method that `nn.DataParallel` calls on each module for a copy that shares its attributes.
REPLICATE = "_replicate_for_data_parallel"
# The node that `DistributedDataParallel` may put behind each output.
DISTRIBUTED_SINK = "_DDPSinkBackward"
# Whether `only_inlined` works. If not, only `torch.compile` is lost.
CAN_MARK_FRAMES = {"_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy"} <= vars(_frames).keys()
# The file of the extension module whose dependencies include torch's OpenMP runtime.
extension_path: str = torch._C.__file__


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work, which see only ops that torch knows."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a tracer or a dispatch mode (fake tensors, selective checkpointing) must see each op."""
    return _C._len_torch_dispatch_stack() > 0 or _C._get_tracing_state() is not None


def is_plain_inference(*tensors: torch.Tensor | None) -> bool:
    """Whether these are ordinary CPU tensors, and no autograd, autocast, transform or tracer needs to see an op."""
    return are_plain(*tensors) and not is_tracked(*tensors) and not is_any_autocast_enabled()


def are_plain(*tensors: torch.Tensor | None) -> bool:
    """Whether these are ordinary CPU tensors, and no transform or tracer needs to see an op."""
    for x in tensors:
        if x is None:
            continue
        if type(x) not in PLAIN or not x.is_cpu or x.is_nested or x.layout is not torch.strided or x.is_neg():
            return False
    return not (is_transformed() or is_observed())


def is_tracked(*tensors: torch.Tensor | None) -> bool:
    """Whether autograd would record an op on these."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def overrides_ops(x: object) -> bool:
    """Whether its own class will take a call. `has_torch_function` is also true for any tensor while a mode is on."""
    handler = getattr(type(x), "__torch_function__", _NO_OVERRIDE)
    return handler is not _NO_OVERRIDE and _C._is_torch_function_enabled()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which it is a view, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_parameter(x: object) -> bool:
    """Whether it is an `nn.Parameter` on which ops run as usual, as a sparse layer's is."""
    kind: Any = type(x)
    return issubclass(kind, torch.nn.Parameter) and kind.__torch_function__ is _NO_OVERRIDE


def outside_mode(kind: type, function: Callable[..., Any], *args: Any) -> Any:
    """Calls the function with the innermost torch function mode set aside, if that is of this kind."""
    if not _C._len_torch_function_stack() or type(torch.overrides._get_current_function_mode()) is not kind:
        return function(*args)
    with torch.overrides._pop_mode_temporarily():
        return function(*args)


def has_mode(kind: type) -> bool:
    """Whether a torch function mode of this kind is on. It is not while it handles a call."""
    return kind in map(type, map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


def add_outermost_mode(mode: Any) -> None:
    """Each `with` block removes the innermost mode when it ends. The default device expects to be outermost."""
    modes = _take_modes()
    has_default_device = any(isinstance(x, _device.DeviceContext) and hasattr(x, "old_device") for x in modes[:1])
    modes.insert(int(has_default_device), mode)
    for each in modes:
        _C._push_on_torch_function_stack(each)


def remove_modes(kind: type) -> None:
    for mode in _take_modes():
        if type(mode) is not kind:
            _C._push_on_torch_function_stack(mode)


def _take_modes() -> list[Any]:
    return [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]


def is_backward_formula(op: object) -> bool:
    """Whether `op` is an ATen op that a dispatch mode is passing on from autograd's own backward pass."""
    return isinstance(op, torch._ops.OpOverload) and backward_pass_id() != -1


def needed_gradients(ctx: Any, count: int) -> list[bool]:
    """Which of a node's last `count` inputs, all tensors, the running backward pass needs a gradient for.

    `needs_input_grad` is also true for parameters when `autograd.grad` asks only for forces.
    """

    def is_needed(node: Any) -> bool:
        try:
            return node is not None and _C._will_engine_execute_node(node)
        except RuntimeError:  # for a leaf that `autograd.grad` was asked for
            return True

    return [is_needed(node) for node, _ in ctx.next_functions[-count:]]


def only_inlined(function: Function) -> Function:
    """Lets `torch.compile` trace a function as part of its caller, but never by itself or for an eager caller."""
    if CAN_MARK_FRAMES:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, but with no cost per call and without importing the compiler, which takes a second."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return only_inlined(function)


def methods_never_compiled(cls: Class) -> Class:
    """`never_compiled` for each of a class's own methods and properties."""
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, types.FunctionType):
            never_compiled(function)
    return cls


def run_by_the_compiler(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler: it runs at trace time."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def trace_again() -> NoReturn:
    """Makes `torch.compile`, which is inspecting the caller, start over with the function that it is tracing."""
    raise torch._dynamo.exc.RestartAnalysis


def is_compiler_asking() -> bool:
    """Whether `torch.compile` is itself running this code, to inspect an input."""
    return torch._guards.CompileContext.try_get() is not None


def intercept_transforms(into_grad: Function, out_of_grad: Function, vmapped: Function) -> None:
    """Routes each tensor that enters or leaves a `torch.func` transform through `hook(original, tensor, *rest)`.

    The transforms wrap tensors in C++, with no call of `__torch_function__`, so this is the only place to see them.
    """
    for module, name, hook in (
        (eager_transforms, "_wrap_for_grad", into_grad),
        (eager_transforms, "_unwrap_for_grad", out_of_grad),
        (vmap, "_add_batch_dim", vmapped),
        (vmap, "_remove_batch_dim", vmapped),
    ):
        setattr(module, name, functools.partial(hook, getattr(module, name)))


def intercept_functions(on_apply: Callable[..., Any], on_save: Callable[..., None]) -> None:
    """Routes each `autograd.Function` through `on_apply(original, cls, args, kwargs)` and `on_save(ctx, tensors)`.

    It is the base class that changes, since programs keep `Function.apply` under other names.
    """
    base = APPLY_FUNCTION[0]
    context: Any = torch.autograd.function.FunctionCtx
    save = context.save_for_backward

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return on_apply(super(base, cls).apply, cls, args, kwargs)

    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        on_save(ctx, tensors)
        save(ctx, *tensors)

    base.apply, context.save_for_backward = classmethod(never_compiled(apply)), never_compiled(save_for_backward)


def intercept_scripts(hook: Callable[..., Any]) -> None:
    """Routes each call of a TorchScript function through `hook(original, function, args, kwargs)`."""
    kind: Any = torch.jit.ScriptFunction
    call = kind.__call__
    kind.__call__ = never_compiled(lambda function, /, *args, **kwargs: hook(call, function, args, kwargs))


def intercept_copying(kinds: tuple[type, ...], hook: Callable[..., torch.Tensor]) -> None:
    """Has `torch.tensor(x)` and its kin call `hook(name, x, ...)` if `x` is of one of these kinds."""

    def wrapped(original: Any) -> Any:
        name = original.__name__

        @only_inlined
        def function(*args: Any, **kwargs: Any) -> torch.Tensor:
            for keyword in ("data", "obj"):
                if not args and isinstance(kwargs.get(keyword), kinds):
                    args = (kwargs.pop(keyword),)
            if args and isinstance(args[0], kinds):
                return hook(name, *args, **kwargs)
            return original(*args, **kwargs)

        function.__name__, function.__qualname__, function.__module__ = name, name, "torch"
        function.__doc__ = original.__doc__
        return function

    _device._device_constructors()  # `torch.device` and TorchScript remember the originals
    torch.jit._builtins._get_builtin_table()
    for name in ("tensor", "as_tensor", "asarray"):
        original = getattr(torch, name)
        setattr(torch, name, wrapped(original))
        if builtin := torch.jit._builtins._find_builtin(original):
            torch.jit._builtins._register_builtin(getattr(torch, name), builtin)


def intercept_constructors(kinds: tuple[type, ...], refuse: Callable[[], None]) -> None:
    """For `x` of one of these kinds, `Variable(x)` keeps the kind, and `torch.Tensor(x)` calls `refuse`."""
    plain: Any = torch.Tensor
    meta: Any = type(torch.autograd.Variable)

    def initialise(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if args and type(tensor) is torch.Tensor and isinstance(args[0], kinds):
            refuse()

    def detached(data: Any, requires_grad: bool = False, **ignored: Any) -> torch.Tensor:
        return data.detach().requires_grad_(requires_grad)

    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0] if args else kwargs.get("data"), kinds):
            return detached(*args, **kwargs)
        return type.__call__(cls, *args, **kwargs)

    plain.__init__, meta.__call__ = only_inlined(initialise), only_inlined(construct)


def describe_saved_as_plain() -> None:
    """Has checkpointing see a subclass's storage both when it saves a tensor and when it checks the recomputed one."""
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    describe = checks["default"]

    def plainly(x: torch.Tensor) -> Any:
        with as_plain_tensors():
            return describe(x)

    checks["default"] = plainly


def without_storage(cls: type, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that has `like`'s shape and dtype, no memory, and counts as a parameter."""
    made: Any = torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    made._is_param = True
    return made


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Makes one Python object hold the other's tensor, as a plain one. `other` must not be used afterwards."""
    _C._swap_tensor_impl(tensor, other)
    vars(tensor).clear()
    tensor.__class__ = torch.Tensor


def with_no_memory(cls: type, shape: torch.Size, like: torch.Tensor) -> Any:
    """A contiguous instance of a tensor subclass that has no memory, with `like`'s dtype and device."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def swap_contents(a: torch.Tensor, b: torch.Tensor) -> None:
    """Makes each of two Python objects be the other: its tensor, class and attributes."""
    _C._swap_tensor_impl(a, b)
    a.__class__, b.__class__ = type(b), type(a)
    a.__dict__, b.__dict__ = vars(b), vars(a)


def memory_users(tensor: torch.Tensor) -> int:
    """How many tensors share its memory, itself included."""
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) - 1


def storage_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory, also on the meta device."""
    while is_transform_wrapper(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return _C._storage_address(tensor)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module runs more than its `forward`."""
    hooks = [getattr(module, f"_{k}") or getattr(torch.nn.modules.module, f"_global_{k}") for k in _HOOKS]
    return any(hooks) or module._compiled_call_impl is not None


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """The module's own forward and backward hooks."""
    kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for kind in kinds if kind for hook in kind.values()]


def keep_only_hooks(module: torch.nn.Module, is_kept: Callable[[Any], bool]) -> None:
    """Gives the module new dicts of hooks, so that its old ones can be put back."""
    for kind in _HOOKS:
        hooks = getattr(module, f"_{kind}")
        vars(module)[f"_{kind}"] = type(hooks)((key, hook) for key, hook in hooks.items() if is_kept(hook))


def global_hooks() -> list[Any]:
    """The forward and backward hooks of all modules."""
    return [hook for kind in _HOOKS for hook in getattr(torch.nn.modules.module, f"_global_{kind}").values()]


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold a module's attributes, buffers and submodules."""
    return vars(module), module._buffers, module._modules


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call of an ATen op changes in place."""
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return [named.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def is_view_op(op: Any) -> bool:
    """Whether an ATen op may give a view of its first argument."""
    return op.is_view


def decomposed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of an ATen op that is defined by other ops, got by calling those; else `NotImplemented`."""
    if not op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return NotImplemented
    return op.decompose(*args, **kwargs)


def overloads_of(op: Any) -> Any:
    """`aten.add` for `aten.add.Tensor`."""
    return op.overloadpacket


def counted_multiplications(overloads: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """By the formulas of torch's FLOP counter; 0 for an op that has none."""
    from torch.utils.flop_counter import flop_registry  # it imports Triton

    return flop_registry[overloads](*args, **kwargs, out_val=result) // 2 if overloads in flop_registry else 0


def version_of(tensor: torch.Tensor) -> int:
    """Counts the in-place changes that autograd knows of."""
    return 0 if tensor.is_inference() else tensor._version


@functools.cache
def ignoring_overrides(function: Any) -> Any:
    """A Python function of torch's that runs its own body for any tensors. The ops in it still dispatch."""
    names = function.__globals__ | dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


def pruning_mask(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    """The mask that `torch.nn.utils.prune` applies to a parameter, if any."""
    pruned = any(getattr(hook, "_tensor_name", None) == name for hook in module._forward_pre_hooks.values())
    return getattr(module, f"{name}_mask", None) if pruned else None


def forget_pruning(module: torch.nn.Module, name: str) -> None:
    """`torch.nn.utils.prune.remove`, except that the parameter is not written to and comes first, as it did."""
    hooks, parameters = module._forward_pre_hooks, module._parameters
    for key in [key for key, hook in hooks.items() if getattr(hook, "_tensor_name", None) == name]:
        del hooks[key]
    del vars(module)[name], module._buffers[f"{name}_mask"]
    module._parameters = {name: parameters.pop(f"{name}_orig")} | parameters


def forget_load_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> None:
    """Removes a hook that runs after `load_state_dict`. Its handle would not survive a copy of the module."""
    hooks = module._load_state_dict_post_hooks
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]


def is_assigning(metadata: dict[str, Any]) -> bool:
    """Whether the `load_state_dict` that gave a module this metadata has `assign=True`."""
    return bool(metadata.get("assign_to_params_buffers"))


def border_of(conv: torch.nn.Conv2d) -> list[int]:
    """What a convolution whose `padding_mode` is not "zeros" gives `F.pad`. Only its constructor sets that."""
    return conv._reversed_padding_repeated_twice


def copy_border(source: torch.nn.Conv2d, target: torch.nn.Conv2d) -> None:
    target._reversed_padding_repeated_twice = border_of(source)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its parameters, in order."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def parameter_of(module: torch.nn.Module, name: str) -> Any:
    """`getattr(module, name)`, without the microsecond that a module's `__getattr__` takes."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def signatures(op_name: str) -> list[dict[str, Any]]:
    """The argument names and defaults of each overload of an ATen op; none if there is no such op."""
    schemas = _C._jit_get_schemas_for_operator(f"aten::{op_name}")
    return [{argument.name: argument.default_value for argument in schema.arguments} for schema in schemas]


def allocation_events(profile: torch.profiler.profile) -> list[tuple[int, int]]:
    """The time and the change in bytes of each CPU allocation and release in a finished profile."""
    events: list[Any] = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    on_cpu = (e for e in events if e.name() == "[memory]" and e.device_type() == torch.autograd.DeviceType.CPU)
    return [(event.start_ns(), event.nbytes()) for event in on_cpu]


def hooks_ever_added() -> int:
    """It grows with each hook that is registered on any module or tensor."""
    return torch.utils.hooks.RemovableHandle.next_id


# torch has two vmaps. `is_grads_batched` and `vectorize` use the old one, and `torch.func.vmap` the new one. In both,
# a batched tensor has the shape of one row and no memory, and a *level* numbers the vmaps that are nested.
# Whether a tensor is batched by the old vmap.
is_old_batched = _functorch.is_legacy_batchedtensor
# Whether the caller is inside a `torch.func` transform.
is_in_transform = _C._are_functorch_transforms_active
# Inside this context, the innermost `torch.func` transform is set aside.
outside_transform = pyfunctorch.temporarily_pop_interpreter_stack


def outside_old_vmap() -> Any:
    """Inside this context, random ops are allowed again."""
    return _C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_C._dispatch_key_parse("VmapMode")))


def old_level(x: torch.Tensor) -> int:
    """That of the innermost old vmap that batches `x`, or 0. torch can't be asked, so levels are removed in turn."""
    level = 0
    while is_old_batched(x):
        level += 1
        x = torch._remove_batch_dim(x, level, 1, 0)
    return level


def old_rows(x: torch.Tensor, level: int) -> torch.Tensor | None:
    """`(rows, *x.shape)`, or None if the old vmap of this level, the innermost, does not batch `x`."""
    return torch._remove_batch_dim(x, level, 1, 0) if old_level(x) == level else None


def old_batched(rows: torch.Tensor, level: int) -> torch.Tensor:
    """The reverse of `old_rows`."""
    return torch._add_batch_dim(rows, 0, level)


def new_level() -> int:
    """That of the innermost `torch.func` transform if it is a vmap, or 0."""
    transform = _functorch.peek_interpreter_stack()
    if transform is None or transform.key() != _functorch.TransformType.Vmap:
        return 0
    return transform.level()


def new_rows(x: torch.Tensor, level: int) -> torch.Tensor | None:
    """`(rows, *x.shape)`, or None if the new vmap of this level, the innermost, does not batch `x`."""
    values, dim = _functorch._unwrap_batched(x, level)
    return None if dim is None else values.movedim(dim, 0)


def new_batched(rows: torch.Tensor, level: int) -> torch.Tensor:
    """The reverse of `new_rows`."""
    return _functorch._add_batch_dim(rows, 0, level)


# Whether the running backward pass has `retain_graph=True`.
keeps_graph = _autograd._get_current_graph_task_keep_graph
# The torch function modes that are on, the innermost last.
function_modes = private("torch.overrides._get_current_function_mode_stack")
# Inside this context, all `torch.func` transforms are set aside.
outside_transforms = pyfunctorch.temporarily_clear_interpreter_stack
# `as_subclass(cls, tensor)`: a detached alias. Unlike a change of `__class__`, this turns `__torch_dispatch__` on.
as_subclass = private("torch:Tensor._make_subclass")

# Functions that torch looks up for each call, and so that can be replaced: what holds each, and its name.
# Every `Function.apply` comes here, also one that a program keeps under another name.
APPLY_FUNCTION = private("torch.autograd.function._SingleLevelFunction"), "apply"
# Saves the arguments of a checkpoint with `use_reentrant=False`.
_GENERATOR = "_checkpoint_without_reentrant_generator" + ("_impl" if torch.__version__ >= "2.14" else "")
START_CHECKPOINT = torch.utils.checkpoint, _GENERATOR
# Each tensor that is passed to a `torch.func` transform is the first argument of one of these.
ENTER_GRAD, ENTER_VMAP = (eager_transforms, "_wrap_for_grad"), (vmap, "_add_batch_dim")
SET_DEFAULT_DTYPE = torch._C, "_set_default_dtype"


def compiler_choice() -> tuple[Any, str] | None:
    """Likewise, once the compiler is imported. A compiled function runs as plain Python if this one returns None."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return (frames, "_callback_from_stance") if hasattr(frames, "_callback_from_stance") else None


@contextlib.contextmanager
def only_modes(modes: Sequence[Any]) -> Iterator[None]:
    """Inside, exactly these torch function modes are on, subclasses see calls, and no `torch.func` transform does."""

    def replace(stack: Sequence[Any]) -> None:
        _take_modes()
        for mode in stack:
            _C._push_on_torch_function_stack(mode)

    before = function_modes()
    try:
        replace(modes)
        with with_torch_function(), outside_transforms():
            yield
    finally:
        replace(before)


@contextlib.contextmanager
def in_secret() -> Iterator[None]:
    """For trial calls: no mode sees them, and no hook gets what they save for backward."""
    is_hooked = _autograd._top_saved_tensors_default_hooks(True) is not None
    if is_hooked:
        _autograd._push_saved_tensors_default_hooks(lambda x: None, lambda x: None)
    try:
        with without_torch_function(), unobserved():
            yield
    finally:
        if is_hooked:
            _autograd._pop_saved_tensors_default_hooks()


def tensor_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """What `register_hook` has added. A change to the dict takes effect."""
    return tensor._backward_hooks or {}


def function_of(node: Any) -> type:
    """The custom autograd function that made a node."""
    return node._forward_cls


def skip_backward_if(node: Any, is_skipped: Callable[[], bool]) -> None:
    """A custom autograd function's node then gives no gradients, and does not run, whenever the condition holds."""
    reference = weakref.ref(node)

    def guarded(name: str) -> Callable[..., Any]:
        def apply(*grads: Any) -> Any:
            ctx: Any = reference()
            if is_skipped():
                return (None,) * len(ctx.needs_input_grad)
            return getattr(type(ctx), name)(ctx, *grads)

        return apply

    for name in ("apply", "apply_boxed"):
        if hasattr(node, name):
            setattr(node, name, guarded(name))


# The method behind a module's `to`, `half` and the like.
CONVERT_MODULE = "_apply"
# Inside this context, a view is not tied to its base, even if that was made outside inference mode.
without_view_tracking = _C._AutoDispatchBelowADInplaceOrView
# Inside this context no dispatch mode sees an op, but a tensor subclass still does.
outside_dispatch_modes = _python_dispatch._disable_current_modes


def schema_of(op: Any) -> Any:
    """An ATen op's name, overload and arguments."""
    return op._schema


class SymbolicTensors:
    """Tensors with no data whose sizes are symbols, and what the ops on them have assumed of those sizes."""

    def __init__(self) -> None:
        from torch._functorch import config
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):  # or an extension would get a null pointer
            self.mode = FakeTensorMode(shape_env=self._shapes, static_shapes=True)
        self.sizes: list[Any] = []

    def new_size(self, value: int) -> Any:
        """A `SymInt` that has this value now, and is taken to be at least 2."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(f"size{len(self.sizes)}")
        symbol = self._shapes.create_symbol(value, source, DimDynamic.DYNAMIC)
        self.sizes.append(self._shapes.create_symintnode(symbol, hint=value, source=source))
        return self.sizes[-1]

    @staticmethod
    def call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an op on such tensors. Its C++ code would often need the sizes as plain ints. torch logs no failure."""
        from torch._dispatch.python import enable_python_dispatcher

        logger = logging.getLogger("torch._subclasses.fake_tensor")
        was_disabled, logger.disabled = logger.disabled, True
        try:
            with enable_python_dispatcher():
                return op(*args, **kwargs)
        finally:
            logger.disabled = was_disabled

    def assumptions(self) -> Callable[[Sequence[int]], bool]:
        """Tells whether other values of the sizes would have taken the same path."""
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        source = self._shapes.produce_guards_expression(self.sizes, ignore_static=False) or "True"
        holds, names = eval(f"lambda L: {source}", dict(SYMPY_INTERP)), [f"t{n}" for n in range(len(self.sizes))]
        return lambda values: bool(holds(dict(zip(names, values, strict=True))))


def expression_of(number: Any) -> Any:
    """The sympy expression of a `SymInt`, `SymFloat` or `SymBool`, given all that is assumed by now."""
    return number.node.expr


def python_source(expression: Any) -> str:
    """It may name `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)
