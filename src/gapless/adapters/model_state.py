"""A model's attributes and buffers at one moment, so that a call can be undone, or repeated as it was."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..cached import cached_property
from ..padded import PaddedTensor
from ..ragged.trees import leaves
from ..torch_private import global_hooks, hooks_of, keep_only_hooks, own_parameters, storage_id, tables_of, version_of

# Their hooks recompute a weight, collect the outputs or time a layer. None keeps an activation for the user to read.
_TRUSTED = ("torch", "transformers", "peft", "accelerate", "gapless")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_LARGEST_COLLECTION = 10_000  # a larger one, such as a vocabulary, would take too long to copy in each call


class ModelState:
    def __init__(self, model: nn.Module, arguments: Any = ()) -> None:
        self._model, self._arguments, self.modules = model, arguments, list(model.modules())
        self._tables = [(table, table.copy()) for module in self.modules for table in tables_of(module)]
        self._collections = [(x, x.copy()) for module in self.modules for x in _collections_of(module)]
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with its old contents

    @cached_property
    def _lasting_memory(self) -> set[int]:
        held = [x for _, old in self._tables for x in old.values()] + [*self._parameters(), *leaves(self._arguments)]
        return {storage_id(x) for x in held if isinstance(x, torch.Tensor) and x.layout == torch.strided}

    def _parameters(self) -> list[torch.Tensor]:
        return [x for module in self.modules for x in own_parameters(module).values() if x is not None]

    def keep(self, tensor: torch.Tensor) -> None:
        """To be called before a write to a tensor, which may be the model's or an argument."""
        if tensor.layout == torch.strided and storage_id(tensor) in self._lasting_memory:
            self._overwritten.append((tensor.detach(), tensor.detach().clone()))

    def put_back(self) -> None:
        """An attribute that is new and no tensor stays: it may say that a hook was installed, and that stays too."""
        for tensor, contents in reversed(self._overwritten):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(contents)
        for table, old in self._tables:
            for name in table.keys() - old.keys():
                if isinstance(table[name], torch.Tensor | nn.Module):
                    del table[name]
            table.update({name: x for name, x in old.items() if table.get(name, table) is not x})
        for collection, contents in self._collections:
            if list(map(id, leaves(collection))) != list(map(id, leaves(contents))):
                collection.clear()
                (collection.extend if isinstance(collection, list) else collection.update)(contents)

    @contextlib.contextmanager
    def again(self) -> Iterator["ModelState"]:
        """The model as it was, less any hooks of the user's. Gives the state that it returns to afterwards."""
        present = ModelState(self._model)
        removed = [(table, name) for table, old in self._tables for name in old.keys() - table.keys()]
        try:
            for tensor, _ in self._overwritten:
                present.keep(tensor)
            self.put_back()
            for module in self.modules:
                if not all(map(is_trusted, hooks_of(module))):
                    keep_only_hooks(module, is_trusted)
            yield present
        finally:
            present.put_back()
            for table, name in removed:
                table.pop(name, None)

    def has_user_hooks(self) -> bool:
        """The model's own hooks don't count, since they see only its arguments and outputs."""
        hooks = global_hooks() + [hook for module in self.modules[1:] for hook in hooks_of(module)]
        return not all(map(is_trusted, hooks))

    def padded_attributes(self) -> list[PaddedTensor]:
        """What a call has left on the modules."""
        tables = [table for table, _ in self._tables if PaddedTensor in map(type, table.values())]
        collections = [collection for collection, _ in self._collections]
        return [x for x in leaves([tables, collections]) if type(x) is PaddedTensor]

    def weight_marks(self) -> list[tuple[int, int, int]]:
        """They change if a parameter is replaced, or if torch counts a write to it."""
        return [(id(x), version_of(x), storage_id(x)) for x in self._parameters()]


def _collections_of(module: nn.Module) -> list[Any]:
    """Its own lists and dicts, in which it may count calls or keep activations."""
    own = (vars(module)[name] for name in vars(module).keys() - _OF_EVERY_MODULE)
    return [x for x in own if type(x) in (list, dict) and len(x) <= _LARGEST_COLLECTION]


def is_trusted(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    is_a_librarys = str(getattr(hook, "__module__", "")).partition(".")[0] in _TRUSTED
    return is_a_librarys and not hasattr(hook, "keeps_outputs")
