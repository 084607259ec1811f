"""A random ragged program gives its eager values and gradients when it is compiled, also for other lengths."""

import warnings
from collections import Counter

import torch

import gapless as gl
from gapless.ragged.stand_ins import StandIn
from gapless.ragged.tensor import RaggedTensor
from tests.differential.ragged_program import Program, assert_same, library
from tests.differential.ragged_steps import write


def function_of(lines, inputs, outputs):
    names = dict(library())
    body = "".join(f"    {line}\n" for line in lines)
    exec(f"def function({', '.join(inputs)}):\n{body}    return [{', '.join(outputs)}]", names)
    return names["function"]


def new_inputs(program, names, is_other):
    """Like the program's own. Other ones have more items, some of them longer than any number in a line."""
    count = program.count + 2 * is_other
    twin, lengths = Program(0), {}
    twin.count, twin.random = count, type(program.random)(1)
    for name in names:
        x, make, kind = program._inputs[name]
        for each in x.sizes:
            if isinstance(each, tuple) and each not in lengths:
                lengths[each] = (*each[::-1], 37 - len(lengths), 1) if is_other else each
        yield getattr(twin, make.__name__)([lengths.get(n, n) for n in x.sizes], kind)[0], twin.leaves


def plain_parts(x):
    """A batch of equal lengths counts as dense, since some eager ops give a dense tensor for it."""
    if isinstance(x, StandIn):
        return []
    if not isinstance(x, RaggedTensor):
        return [x.clone().as_subclass(torch.Tensor)]
    return [x.padded()] if x.occupancy == 1 else list(x.unbind(x._form.batch_dim))


def run(function, program, names, is_other):
    """The outputs and the inputs afterwards, in plain parts, and the gradients."""
    inputs, (leaves, *_) = zip(*new_inputs(program, names, is_other), strict=True)
    results = function(*inputs)
    parts = [part for x in (*results, *inputs) for part in plain_parts(x)]
    tracked = [part for part in parts if part.requires_grad]
    weights = [torch.arange(part.numel()).view(part.shape).cos().to(part.dtype) for part in tracked]
    return parts, torch.autograd.grad(tracked, leaves, weights, materialize_grads=True) if tracked else ()


def check(seed, backend="eager"):
    """Compiles the last few lines that one variable needs, and counts what became of them."""
    program, tally = Program(seed), Counter()
    with warnings.catch_warnings(action="ignore"):
        try:
            write(program)
        except RuntimeError:
            return tally
        lines = [line for line in program.lines if not line.startswith("#")][: 1 + seed % 3]
        assigned = [line.split(" = ")[0] for line in lines if line.split(" = ")[0].isidentifier()]
        used = set(compile("\n".join(lines), "", "exec").co_names)
        names = [name for name in program.notes if name in used]
        if not names:
            return tally
        function = function_of(lines, names, assigned[-1:] if seed % 2 else assigned)
        program.size = gl.pack([torch.ones(1)]).size(1) if seed % 5 == 0 else None  # turns a mode on
        try:
            _compare(program, function, names, backend, seed, tally)
        except Exception as error:
            error.add_note(f"GAPLESS_FIRST_SEED={seed} GAPLESS_CASES=1, the first {len(lines)} lines of:\n{program}")
            raise
        finally:
            program.size = None
    return tally


def _compare(program, function, names, backend, seed, tally):
    def counting(module, inputs):
        tally["graphs with a batch"] += any("checked_offsets" in str(node.target) for node in module.graph.nodes)
        return torch._dynamo.lookup_backend(backend)(module, inputs)

    torch.compiler.reset()
    compiled = torch.compile(function, backend=counting, dynamic=True if seed % 4 else None)
    for is_other in (False, True):
        try:
            parts, grads = run(function, program, names, is_other)
        except (RuntimeError, ValueError, IndexError):
            continue
        our_parts, our_grads = run(compiled, program, names, is_other)
        for ours, theirs in zip(our_parts, parts, strict=True):
            assert_same(ours, theirs, "a compiled result")
        for ours, theirs in zip(our_grads, grads, strict=True):
            assert_same(ours.where(theirs.isfinite(), theirs), theirs, "a compiled gradient")
        tally["calls"] += 1
