"""`freeze`: a copy of a model that owns its weights, and whose modules run captured programs."""

import copy
import functools
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from ..frozen.report import FreezeReport
from ..frozen.weights import FIXED, FrozenParameter, FrozenWeight, Slabs, frozen_weight, has_kernel
from ..kernels.quantised import Quantised
from ..sparse.layers import SparseLayer
from ..sparse.sites import PROJECTIONS, conv1d_class
from ..torch_private import CONVERT_MODULE, own_parameters, pruning_mask
from . import generating, pipelines, potentials, transformers
from .apply import accelerate, module_of, restore
from .example import Example, ExampleInput
from .model_state import is_trusted
from .quantising import quantise
from .report import AccelerateReport

Model = TypeVar("Model")  # a module or a pipeline
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def freeze(model: Model, *, int8: bool = False, example: Any = None, report: FreezeReport | None = None) -> Model:
    """A copy of a model for fast inference, with the same call and the same outputs. The model stays as it is.

    The copy is in evaluation mode and owns its weights, which can't change. Its first call of each kind captures the
    forward pass for all batch sizes and lengths, which takes a few seconds. Any number of threads may call it.

    Args:
        model: any module, or a Hugging Face pipeline. A SevenNet, MACE or NequIP model gets kernels for its forces too.
        int8: whether linear layers round their weights and their inputs to 8 bits. That is about twice as fast, and
            changes the outputs by a few percent of their norm.
        example: a tuple of arguments, a mapping of keyword arguments, or one argument. The copy is called with it at
            once, so that the capture is done. Without `int8`, this raises if its outputs differ from the model's.
        report: is filled with what is captured and what runs eagerly, as the copy is called.
    """
    from ..frozen.forward import FrozenForward  # it imports LLVM

    module = module_of("freeze", model)
    if potentials.is_potential(module):
        return _frozen_potential(module, int8, example, report)  # type: ignore[return-value]
    before = None if example is None else Example(module, example, zeros=False)
    twin = frozen_copy(module, None if int8 else (), {}, report)
    if before is not None:
        if int8:
            ExampleInput.of(example).run(twin)
        else:
            before.check(twin)
        for forward in (vars(part).get("forward") for part in twin.modules()):
            if isinstance(forward, FrozenForward):
                forward.forget_reads()
    if module is model:
        return twin  # type: ignore[return-value]
    pipeline: Any = copy.copy(model)
    pipeline.model = twin
    pipelines.restore(pipeline)
    pipelines.adapt(pipeline)
    return pipeline


def _frozen_potential(module: nn.Module, int8: bool, example: Any, report: FreezeReport | None) -> nn.Module:
    from .potentials.forward import FrozenPotential

    if int8:
        raise ValueError("an interatomic potential has no int8 form, as its forces would not be smooth. Leave it out.")
    twin = _copy(module, packs=False)
    for parameter in twin.parameters():
        if type(parameter) is nn.Parameter:
            parameter.__class__ = FrozenParameter
    forward = FrozenPotential(accelerate(twin, parts="equivariant", report=AccelerateReport()), report)
    twin.forward = forward
    forward.prepare(None if example is None else ExampleInput.of(example))
    _refuse_changes(twin)
    return twin


def frozen_copy(
    module: nn.Module, int8: Collection[str] | None, given: Mapping[str, Quantised], report: FreezeReport | None = None
) -> nn.Module:
    """`int8` names the weights to round, with None for all. `given` has some that are rounded already."""
    from ..frozen.forward import Context

    is_on_cpu = all(x.is_cpu for x in (*module.parameters(), *module.buffers()))
    has_int8 = int8 is None or bool(int8 or given)
    if has_int8 and not is_on_cpu:
        raise ValueError('int8 runs only on a CPU. Move the model with .to("cpu"), or leave out int8=True.')
    twin = _copy(module, is_on_cpu)
    if has_int8:
        quantise(twin, int8, given)
    context = Context(is_trusted, explain, report)
    generating.install(twin, context.report)
    if not is_on_cpu:
        accelerate(twin, report=AccelerateReport())
        context.report.eager_calls[type(twin).__name__, "it is not on the CPU, so it is only accelerated"] = 0
    _give_forwards(twin, context, is_on_cpu)
    _refuse_changes(twin)
    return twin


def _copy(model: nn.Module, packs: bool) -> nn.Module:
    """Weights go straight from the model into their kernels' layouts, so that there is never a third copy."""
    memo: dict[int, Any] = {}
    for module in model.modules():  # torch can't copy what a pruning mask has computed
        memo |= {id(x): x.detach() for x in vars(module).values() if isinstance(x, torch.Tensor) and x.grad_fn}
    if packs:
        _pack(model, memo)
    with torch.inference_mode(False), torch.no_grad():
        twin = restore(copy.deepcopy(model, memo), parts=("ragged", "sparse", "dense")).eval().requires_grad_(False)
        for module in list(twin.modules()):
            _settle(module)
        if packs:
            twin = _without_sparse_layers(twin)
            _fix_parameters(twin)
    return twin


def _fix_parameters(model: nn.Module) -> None:
    """Packs the weights that are new. The other parameters get a class whose changes can be seen."""
    packed: dict[int, Any] = {}
    _pack(model, packed)
    parameters = list(model.parameters())  # which keeps their ids
    for table in map(own_parameters, model.modules()):
        for name, x in list(table.items()):  # TorchScript's tables have no `update`
            if id(x) in packed:
                table[name] = packed[id(x)]
    for x in parameters:
        if type(x) is nn.Parameter:
            x.__class__ = FrozenParameter


def _pack(model: nn.Module, found: dict[int, Any]) -> None:
    """Adds the frozen form of each weight, by its id. One that an embedding shares stays as it is."""
    holders = Counter(id(x) for module in model.modules() for x in own_parameters(module).values())
    layouts: dict[int, list[tuple[torch.Tensor, int, bool]]] = {}
    for module in model.modules():
        for name in _weight_names(module):
            x = own_parameters(module).get(name)
            if type(x) is nn.Parameter and has_kernel(x.dtype) and x.numel() and x.dim() > 1:
                layout = x, getattr(module, "groups", 1), isinstance(module, conv1d_class())
                layouts.setdefault(id(x), []).append(layout)
    chosen = [first for key, (first, *others) in layouts.items() if holders[key] == 1 + len(others)]
    slabs = Slabs(sum(x.nbytes for x, _, _ in chosen))
    found.update({id(layout[0]): frozen_weight(*layout, slabs) for layout in chosen})


def _weight_names(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, nn.MultiheadAttention):
        return PROJECTIONS
    if isinstance(module, _CONVOLUTIONS):
        return () if module.groups == module.in_channels > 1 else ("weight",)
    return ("weight",) if isinstance(module, (nn.Linear, conv1d_class())) else ()


def _settle(module: nn.Module) -> None:
    """A weight that is computed from others in each call becomes a parameter."""
    from ..frozen.forward import FrozenForward

    names = [name for name, _ in module.named_parameters(recurse=False)]
    for name in [name.removesuffix("_orig") for name in names if name.endswith("_orig")]:
        if pruning_mask(module, name) is not None:
            prune.remove(module, name)
    if parametrize.is_parametrized(module):
        values = {name: getattr(module, name) for name in module.get_submodule("parametrizations")}  # type: ignore[attr-defined]
        # `remove_parametrizations` would change the class, which the original model shares.
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, value in values.items():
            module.register_parameter(name, nn.Parameter(value.clone(), requires_grad=False))
    if potentials.is_potential(module):
        potentials.thaw(module)
    if isinstance(forward := vars(module).get("forward"), FrozenForward):
        forward.leave()


def _without_sparse_layers(module: nn.Module) -> nn.Module:
    """Their zeros are found again when the weights are packed."""
    if isinstance(module, SparseLayer):
        return module.to_dense()
    for name, child in module.named_children():
        if (plain := _without_sparse_layers(child)) is not child:
            setattr(module, name, plain)
    return module


def _give_forwards(model: nn.Module, context: Any, captures: bool) -> None:
    """Code around a Hugging Face model, such as a pooling, stays eager: it can then ignore the outputs' padding."""
    from ..frozen.forward import FrozenForward

    inner = set(transformers.find(model))
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        if module is model or (has_forward and next(module.children(), None) is not None):
            is_around = module not in inner and not inner.isdisjoint(module.modules())
            own = vars(module).get("forward")
            if own is None and type(module).forward is nn.TransformerEncoder.forward and module.use_nested_tensor:
                own = functools.partial(run_encoder, module)
            module.forward = FrozenForward(
                module, name or type(model).__name__, context, captures and not is_around, own
            )


def _refuse_changes(model: nn.Module) -> None:
    model.train = functools.partial(refuse_training, model)  # type: ignore[method-assign]
    for module in model.modules():
        if any(isinstance(x, FrozenWeight) for x in module.parameters()):
            vars(module)[CONVERT_MODULE] = functools.partial(refuse_conversion, module)
        if any(isinstance(x, FrozenWeight) for x in own_parameters(module).values()):
            module.register_state_dict_post_hook(with_plain_weights)
    model.register_load_state_dict_pre_hook(refuse_loading)


# A saved frozen model names the functions from here on.


def run_encoder(
    encoder: Any,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
) -> torch.Tensor:
    """In inference, torch's encoder goes through a nested tensor where it can, and so gives zeros at right padding."""
    if src_key_padding_mask is None or mask is not None or src.dim() != 3 or torch.is_autocast_enabled("cpu"):
        return nn.TransformerEncoder.forward(encoder, src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask != 0
    for layer in encoder.layers:
        src = layer(src, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
    is_on_the_right = (padding[:, 1:] >= padding[:, :-1]).all()
    src = src.masked_fill((padding & is_on_the_right)[..., None], 0)
    return src if encoder.norm is None else encoder.norm(src)


def explain(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why a Hugging Face model's call has failed, if its ids say."""
    ids = args[0] if args else kwargs.get("input_ids")
    if module not in transformers.find(module) or type(ids) is not torch.Tensor or ids.dtype != torch.int64:
        return None
    words, positions = (getattr(module.config, name, None) for name in ("vocab_size", "max_position_embeddings"))
    if words and ids.numel() and not 0 <= ids.min() <= ids.max() < words:
        wrong = int(ids.max() if ids.max() >= words else ids.min())
        return f"the id {wrong} is out of range for a vocabulary of {words}. Use the model's own tokenizer."
    has_table = any(
        isinstance(x, nn.Embedding) and 0 <= x.num_embeddings - (positions or 0) <= 2 for x in module.modules()
    )
    if positions and has_table and ids.dim() == 2 and ids.size(1) > positions - 2:  # some models reserve two
        return (
            f"the length {ids.size(1)} is past the model's table of {positions} positions. Pass truncation=True to "
            "the tokenizer."
        )
    return None


def refuse_training(model: nn.Module, mode: bool = True) -> nn.Module:
    from ..frozen.forward import NO_TRAINING

    if mode:
        raise RuntimeError(NO_TRAINING)
    return type(model).train(model, False)


def refuse_conversion(module: nn.Module, convert: Any, recurse: bool = True) -> nn.Module:
    """Libraries call `.to(device)` whether or not it changes anything."""
    for dtype in {x.dtype for x in module.parameters()}:
        probe = torch.empty(0, dtype=dtype, device="cpu")
        if ((new := convert(probe)).dtype, new.device) != (dtype, probe.device):
            raise RuntimeError("a frozen model keeps its dtype and device. Convert the original, and freeze it again.")
    return module


def refuse_loading(*_: Any) -> None:
    raise RuntimeError(FIXED)


def with_plain_weights(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, weight in own_parameters(module).items():
        if isinstance(weight, FrozenWeight):
            state[prefix + name] = weight.whole().clone()
