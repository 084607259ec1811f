"""A Hugging Face model as a folder: its config, its tokenizer, and its weights in our own file."""

import contextlib
import copy
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..drafts import drafting
from .files import load

WEIGHTS_FILE = "gapless.safetensors"  # not a name that transformers looks for: it would skip the sparse weights
# Sizes cost nothing on the meta device, but each layer and each label is a Python object.
_MOST_OF = {r"(n|num|encoder|decoder)_(\w+_)?layers?|depths?": 2**14, "num_labels": 2**24}


def from_pretrained(folder: str | os.PathLike[str]) -> Any:
    """The Hugging Face model in a folder that `gapless prune` wrote, in eval mode. No dense weight is allocated."""
    return load(skeleton(Path(folder)), Path(folder) / WEIGHTS_FILE).eval()


def skeleton(path: Path) -> Any:
    """A folder's model, on the meta device."""
    for name in ("config.json", WEIGHTS_FILE):
        if not (path / name).is_file():
            raise FileNotFoundError(f"{path} has no {name}. Make the folder with `gapless prune MODEL -o {path}`.")
    library = transformers()
    with _reading(path / "config.json") as text:
        json.loads(text, object_hook=_check_counts)
        config = library.AutoConfig.from_pretrained(path, trust_remote_code=False)
        with torch.device("meta"):
            model = architecture(config)(config)
    if (path / "generation_config.json").is_file():
        with _reading(path / "generation_config.json"):
            model.generation_config = library.GenerationConfig.from_pretrained(path)
    return model


@contextlib.contextmanager
def writing(folder: Path, model: Any, processor: Any) -> Iterator[Path]:
    """Gives a draft of the folder that lacks only the weights. The model and the processor may be None."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with drafting(folder) as draft:
            if model is not None:
                config = copy.deepcopy(model.config)
                config.architectures = [type(model).__name__]
                config.save_pretrained(draft)
                if model.can_generate():
                    model.generation_config.save_pretrained(draft)
            if processor is not None:
                processor.save_pretrained(draft)
            yield draft
    except OSError as error:
        raise type(error)(f"can't save {folder}: {error.strerror or error}") from None


def processor_of(name: str, trust_remote_code: bool = False) -> Any:
    """A model's tokenizer or image processor, if it has one."""
    with contextlib.suppress(OSError, ValueError, ImportError, TypeError):
        processor = transformers().AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
        # For a folder with no tokenizer, transformers makes one up that knows only its special tokens.
        if getattr(processor, "vocab_size", 1) > len(getattr(processor, "all_special_ids", ())):
            return processor
    return None


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[bytes]:
    """Names the file in the errors of transformers and of the model's constructor, which are of all kinds."""
    text = file.read_bytes()
    try:
        yield text
    except ImportError:
        raise
    except Exception as error:
        cause = f"{' '.join(str(error).split()):.300}".rstrip(".")
        raise ValueError(f"can't load {file}: {cause}. Correct it, or run `gapless prune` again.") from error


def _check_counts(settings: dict[str, Any]) -> None:
    for (name, given), (kind, most) in itertools.product(settings.items(), _MOST_OF.items()):
        counts = given if isinstance(given, list) else [given]
        if re.fullmatch(kind, name) and any(isinstance(count, int) and count > most for count in counts):
            raise ValueError(f"its {name} is {given}, and the limit is {most:,}")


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
