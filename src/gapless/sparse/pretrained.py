"""Serves a folder that `gapless prune` wrote."""

import os
from pathlib import Path
from typing import Any

import torch

from .files import load

WEIGHTS_FILE = "gapless.safetensors"  # not a name that transformers looks for: it would skip the sparse weights


def from_pretrained(folder: str | os.PathLike[str]) -> Any:
    """The Hugging Face model in a folder that `gapless prune` wrote, in eval mode. No dense weight is allocated."""
    path = Path(folder)
    for name in ("config.json", WEIGHTS_FILE):
        if not (path / name).is_file():
            raise FileNotFoundError(f"{path} has no {name}. Make the folder with `gapless prune MODEL -o {path}`.")
    library = transformers()
    config = library.AutoConfig.from_pretrained(path, trust_remote_code=False)
    with torch.device("meta"):
        model = architecture(config)(config)
    if (path / "generation_config.json").is_file():
        model.generation_config = library.GenerationConfig.from_pretrained(path)
    return load(model, path / WEIGHTS_FILE).eval()


def architecture(config: Any) -> Any:
    """The class that a config's weights were saved from."""
    library, name = transformers(), (config.architectures or [None])[0]
    found = getattr(library, name, None) if name else library.MODEL_MAPPING.get(type(config), None)
    if not (isinstance(found, type) and issubclass(found, library.PreTrainedModel)):
        raise ValueError(
            f"transformers has no model called {name or config.model_type}, and gapless runs no remote code."
        )
    return found


def transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("Hugging Face models need transformers. Run: pip install transformers") from None
    return transformers
