"""`save` and `load`: a frozen model as a folder. docs/sparse-files.md has the format."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..adapters.apply import module_of
from ..adapters.freezing import frozen_copy
from ..frozen.weights import FrozenWeight, Sparse
from ..kernels.int8 import Int8Weights
from ..sparse import files, pretrained, storage
from ..sparse.convert import plain_copy
from ..sparse.slot import Frame, nonzeros


def save(model: Any, folder: str | os.PathLike[str], *, tokenizer: Any = None, stock: bool = False) -> None:
    """Writes a frozen model to a folder, with its int8 and sparse weights as they are. A failure leaves the old files.

    Args:
        model: from `freeze` or `compress`; or a frozen pipeline.
        folder: is made if it doesn't exist. Files that this doesn't write stay.
        tokenizer: or another processor. By default a Hugging Face model gets the one of the name that it was loaded by.
        stock: writes a Hugging Face model in the stock format instead, for `from_pretrained`. It holds the same
            weights with their zeros, in floating point, so it is neither smaller nor faster than the original.
    """
    from ..frozen.forward import FrozenForward  # it imports LLVM

    module = module_of("save", model)
    if not isinstance(vars(module).get("forward"), FrozenForward):
        raise TypeError(f"save needs a frozen model, and this {type(module).__name__} is not. Call gapless.freeze.")
    is_pretrained = hasattr(module, "config") and hasattr(module, "name_or_path")
    if stock and not is_pretrained:
        raise TypeError("only a Hugging Face model has a stock format. Use torch.save(model.state_dict(), path).")
    if tokenizer is None and module is not model:
        tokenizer = model.tokenizer or model.processor or model.image_processor or model.feature_extractor
    if tokenizer is None and is_pretrained and module.name_or_path:
        tokenizer = pretrained.processor_of(str(module.name_or_path))
    with pretrained.writing(Path(folder), module if is_pretrained else None, tokenizer) as draft:
        if stock:
            _stock_model(module).save_pretrained(draft)
        else:
            storage.write(draft / pretrained.WEIGHTS_FILE, *_entries(module))


def load(folder: str | os.PathLike[str], model: nn.Module | None = None) -> Any:
    """The frozen model in a folder that `save` or the `gapless` command wrote. It runs no code from the folder.

    Args:
        folder: its tokenizer opens with `AutoTokenizer.from_pretrained(folder)`.
        model: for anything but a Hugging Face model, one of the same architecture. It stays as it is, and may be on
            the meta device.
    """
    path = Path(folder) / pretrained.WEIGHTS_FILE
    if model is None and path.is_file() and not path.with_name("config.json").is_file():
        raise ValueError(f"{folder} holds no Hugging Face model. Pass one of its architecture: load(folder, model).")
    skeleton = pretrained.skeleton(Path(folder)) if model is None else plain_copy(model)
    rounded = files.fill(skeleton, path)
    return frozen_copy(skeleton, (), rounded)


def _entries(model: nn.Module) -> tuple[dict[str, storage.Entry], list[str]]:
    """And the names of the buffers that `state_dict` leaves out."""
    saved, entries, made = set(model.state_dict()), dict[str, storage.Entry](), dict[int, storage.Entry]()
    for name, x in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        if id(x) not in made:
            made[id(x)] = _entry(x) if isinstance(x, FrozenWeight) else x
        entries[name] = made[id(x)]
    return entries, [name for name in entries if name not in saved]


def _entry(weight: FrozenWeight) -> storage.Entry:
    frame = Frame(tuple(weight.shape), weight.is_transposed)
    if isinstance(weight.matrix, Int8Weights):
        return storage.Rounded(frame, weight.matrix.quantised(), weight.dtype)
    whole = weight.whole().clone()
    return storage.Packed(frame, *nonzeros(frame.matrix(whole))) if isinstance(weight.matrix, Sparse) else whole


def _stock_model(frozen: Any) -> Any:
    with torch.device("meta"):
        model = type(frozen)(frozen.config)
    model.load_state_dict({name: x.detach() for name, x in frozen.state_dict().items()}, assign=True)
    model.tie_weights()
    if frozen.can_generate():
        model.generation_config = frozen.generation_config
    return model
