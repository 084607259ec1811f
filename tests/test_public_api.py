"""The public names and signatures are promised to users. Adding to them is a decision; changing them breaks programs.

After an addition, write the list again: `python -m tests.test_public_api > tests/public_api.txt`.
"""

import argparse
import inspect
from pathlib import Path

import torch

import gapless as gl
from gapless import cli

eq = gl.equivariant


def signature(function):
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    parameters = [
        parameter for parameter in parameters if parameter.name not in ("self", "cls") and parameter.name[0] != "_"
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(name, kind):
    """Those that gapless defines. A named product's are listed under `TensorProduct`."""
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("gapless.")]
    ours = [base for base in ours if base is kind or base is not eq.TensorProduct]
    found = {key: member for base in ours for key, member in vars(base).items()}
    constructor = found.get("__init__") or found.get("__new__")
    yield name + (signature(getattr(constructor, "__func__", constructor)) if constructor else "")
    for key in sorted(key for key in found if not key.startswith("_")):
        yield f"{name}.{key}{signature(getattr(kind, key)) if inspect.isroutine(getattr(kind, key)) else ''}"


def attributes():
    """Those that a constructor sets."""
    product, stock = eq.FullyConnectedTensorProduct("0e", "0e", "0e"), set(dir(torch.nn.Module()))
    for instance, inherited in [
        (gl.AccelerateReport(), ()),
        (gl.MapReport(), ()),
        (gl.TokenBatchSampler([1], 1), dir(torch.utils.data.Sampler)),
        (gl.sparse.GradualPruning(model := torch.nn.Linear(1, 1), 0.5, torch.optim.SGD(model.parameters()), 1), ()),
        (gl.sparse.SparseLinear(1, 1), dir(torch.nn.Linear(1, 1))),
        (gl.sparse.SparseConv2d(1, 1, 1), dir(torch.nn.Conv2d(1, 1, 1))),
        (product, stock),
        (eq.Convolution(product), stock),
        (eq.Linear("0e", "0e"), stock),
    ]:
        names = {name for name in dir(instance) if not name.startswith("_")} - {*inherited, *dir(type(instance))}
        yield f"an instance of {type(instance).__name__}: {' '.join(sorted(names))}".rstrip()


def commands():
    (choices,) = (
        action.choices for action in cli.build_parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    for name, parser in choices.items():
        yield " ".join(["gapless", name, *("/".join(a.option_strings) or a.metavar for a in parser._actions)])


def public_api():
    for module in (gl, gl.sparse, eq, gl.md):
        for key in sorted(module.__all__):
            name, found = f"{module.__name__}.{key}", getattr(module, key)
            yield from (
                members(name, found)
                if inspect.isclass(found)
                else [name + (signature(found) if callable(found) else "")]
            )
    yield from attributes()
    yield from commands()


def test_the_public_api_is_the_listed_one():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
