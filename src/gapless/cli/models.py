"""Opens the Hugging Face model that a command names."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch

from .. import sparse
from ..sparse.pretrained import WEIGHTS_FILE, architecture, processor_of, transformers

_IMAGE_SIDE = 224


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or one from `gapless prune`")
    parser.add_argument("--allow-pickle", action="store_true", help="open weights that are pickled, not safetensors")


def add_out_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="OUT", help="the folder to write")
    parser.add_argument("--force", action="store_true", help="write into OUT even if it holds files")


def check_out(out: Path, force: bool) -> None:
    """Before the long work. What a killed save has left doesn't count as a file."""
    if out.exists() and (not out.is_dir() or (any(x.suffix != ".draft" for x in out.iterdir()) and not force)):
        raise ValueError(f"{out} already exists. Choose another{', or pass --force' if out.is_dir() else ''}.")
    nearest = next(x for x in (out.absolute(), *out.absolute().parents) if x.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"can't write {out}: {nearest} is not a folder that you may write to.")


def open_model(name: str, allow_pickle: bool = False, trust_remote_code: bool = False) -> tuple[Any, Any]:
    """The model, and its tokenizer or image processor if it has one."""
    library = transformers()
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    if (Path(name) / WEIGHTS_FILE).is_file():
        model = sparse.from_pretrained(name)
    else:
        try:
            config = library.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
            kind = library.AutoModel if trust_remote_code and hasattr(config, "auto_map") else architecture(config)
            options = {"use_safetensors": None if allow_pickle else True, "trust_remote_code": trust_remote_code}
            model = kind.from_pretrained(name, **options).eval()
        except Exception as error:  # the hub, JSON and safetensors each have their own
            raise ValueError(f"can't open the model {name}: {_cause(error, allow_pickle)}") from None
    return model, processor_of(name, trust_remote_code)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).strip()


def _cause(error: Exception, allow_pickle: bool) -> str:
    if "trust_remote_code" in str(error):
        return "it needs to run its own code. If you trust that, `gapless inspect` takes --trust-remote-code."
    is_pickled = not allow_pickle and isinstance(error, OSError) and "model.safetensors" in str(error)
    return first_line(error) + " If its weights are pickled, and you trust them, pass --allow-pickle." * is_pickled


def random_images(model: Any, count: int) -> torch.Tensor:
    side = getattr(model.config, "image_size", _IMAGE_SIDE)
    shape = (count, getattr(model.config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)
