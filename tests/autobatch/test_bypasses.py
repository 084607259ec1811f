"""Code that a torch function mode does not see, and changes that no `setattr` shows, get the loop's answer or raise."""

import threading
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import gapless as gl
from tests.mapped import BOTH_WAYS, MAY_WAIT, Reversed, assert_like_the_loop, loop, sequences
from tests.reliability.isolation import isolated

pytestmark = MAY_WAIT
LENGTHS = [3, 2, 3, 4]


def scripted(source):
    return torch.jit.CompilationUnit(source).function


reverse, double = Reversed.apply, scripted("def function(x):\n    return x * 2\n")
BYPASSES = {
    "a function under another name": lambda x: reverse(x * 3).sin() + reverse(x),
    "a script": lambda x: double(x * 3),
    "vmap": lambda x: torch.func.vmap(torch.sin)(x * 2),
    "grad": lambda x: torch.func.grad(lambda y: (y * x).sin().sum())(x * 2),
    "jacrev": lambda x: torch.func.jacrev(torch.sin)(x[0] * 2),
    "as_subclass": lambda x: (x * 2).as_subclass(torch.Tensor) + 1,
    "pack": lambda x: gl.pack([x * 2, x[:1] * 3]).sin().sum(1),
}


@BOTH_WAYS
@pytest.mark.parametrize("name", BYPASSES)
def test_it_gets_the_values_and_the_gradients(name, interleave):
    assert_like_the_loop(BYPASSES[name], sequences(LENGTHS, 4), interleave=interleave)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
def test_forward_mode_gradients():
    def run(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x * 2, x * 3).sin()).tangent

    assert_like_the_loop(run, sequences(LENGTHS, 4))


@pytest.mark.slow
@BOTH_WAYS
def test_a_compiled_function_is_batched_like_any_other(interleave):
    compiled = torch.compile(lambda x: x.sin() * 2, backend="eager")
    report = assert_like_the_loop(lambda x: compiled(x * 3), sequences([3, 3, 3], 4), interleave=interleave)
    assert (report.calls, report.groups) == (9, 3)


@pytest.mark.parametrize("wrap", [torch.Tensor, torch.autograd.Variable])
def test_other_such_code_raises_and_names_a_way_out(wrap):
    items = list(torch.randn(3, 4))
    with pytest.raises(RuntimeError, match=r"has no value yet.*data_ptr\(\) first"):
        gl.map(lambda x: wrap(x * 2), items)

    def computed_first(x):
        y = x * 2
        y.data_ptr()
        return wrap(y) + 1

    assert_like_the_loop(computed_first, items)


def in_a_thread(x):
    thread = threading.Thread(target=lambda: x.detach().add_(1))
    thread.start()
    thread.join()


@torch.no_grad()
def by_set(x):
    x.set_(torch.ones(4))


@pytest.mark.parametrize("shared", [torch.Tensor, nn.Parameter])
@pytest.mark.parametrize("write", [in_a_thread, by_set])
def test_an_unseen_write_raises(write, shared):
    total = shared(torch.zeros(4))
    with pytest.raises(RuntimeError, match=r"was changed where it can't see.*a clone"):
        gl.map(lambda x: (x + total, write(total)), torch.randn(3, 4))


def test_a_gradient_is_read_before_a_backward_pass_adds_to_it():
    def trial(mapper):
        weight = nn.Parameter(torch.ones(4))
        weight.grad = torch.ones(4)
        return mapper(lambda loss: (weight.grad * 2, loss.backward()), [weight.sum() for _ in range(3)])

    assert_close(trial(gl.map), trial(loop))


def test_an_attribute_of_a_tensor_is_kept():
    def run(x):
        y = x * 2
        y.length = len(x)
        return y

    assert [vars(y) for y in gl.map(run, sequences(LENGTHS, 4))] == [{"length": length} for length in LENGTHS]


class Scaled(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.ones(4))
        self.layers = nn.Sequential(nn.Linear(4, 4))

    def forward(self, x):
        return self.layers(x) * self.scale + self.shift


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module):
        return module.shift.add_(1).clone()


increment = scripted("def function(x):\n    return x.add_(1)\n")


def with_other_weights(module, x):
    return torch.func.functional_call(module, {"shift": x[0] * 2, "layers.0.bias": x[1]}, x * 1)


def with_an_attribute_for_a_while(module, x):
    module.scale = 5.0
    y = module(x * 1)
    del module.scale
    return y


CHANGES = {
    "functional_call": with_other_weights,
    "a new buffer": lambda module, x: module.register_buffer("shift", x[0].detach().clone()),
    "a new layer": lambda module, x: len(module.layers.append(nn.Tanh())),
    "a class attribute": lambda module, x: setattr(type(module), "scale", float(len(x))),
    "a deleted attribute": with_an_attribute_for_a_while,
    "a custom function's write": lambda module, x: Counting.apply(module),
    "a script's write": lambda module, x: increment(module.shift).clone(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_module_that_was_recorded_whole_sees_a_change(name):
    items = sequences(LENGTHS, 4, dtype=torch.float32)

    def trial(mapper):
        torch.manual_seed(0)
        module = type("Own", (Scaled,), {"scale": 1.0})()
        return mapper(lambda x: (module(x * 1), CHANGES[name](module, x), module(x * 1)), items)

    assert_close(trial(gl.map), trial(loop))


class Swapping(Scaled):
    def forward(self, x):
        return torch.func.functional_call(self.layers, {"0.bias": x}, x * 1)


def test_functional_call_inside_a_module():
    module = Swapping()
    assert_like_the_loop(module, list(torch.randn(3, 4)), parameters=module.parameters())


def test_the_default_dtype_is_that_of_each_call():
    def run(x):
        single = (x > 0) * 0.1
        torch.set_default_dtype(torch.float64)
        try:
            return single, (x > 0) * 0.1
        finally:
            torch.set_default_dtype(torch.float32)

    assert_like_the_loop(run, sequences(LENGTHS, 4))


@BOTH_WAYS
def test_a_ragged_size_from_outside(interleave):
    batch = gl.pack(sequences([1, 3], 4))
    length = batch.size(1)

    def run(x):
        return batch.sum(1) * x[0].sin() / length, (batch + (x[0] * 2).expand(9, 4)[:length]).sum(1)

    assert_like_the_loop(run, sequences(LENGTHS, 4), interleave=interleave)


class Constant(nn.Module):
    def forward(self, x):
        return F.relu(x) * torch.tensor(2.0)


def copy_inside_a_map(is_packed_first):
    """What `gl.map` and the loop give, and the calls that were recorded."""
    if is_packed_first:
        gl.pack([torch.ones(1), torch.ones(2)])
    module, items, report = Constant(), sequences(LENGTHS, 4), gl.MapReport()

    def run(x):
        y = module(x * 2)
        copy, same = torch.tensor(y.detach()), torch.as_tensor(y)
        copy += 1
        return copy, same is y, reverse(torch.asarray(y.detach()))

    with warnings.catch_warnings(action="ignore"):
        for mapper in (partial(gl.map, report=report), partial(gl.map, interleave=True)):
            assert_close(mapper(run, items), loop(run, items))
    report = assert_like_the_loop(module, items)
    assert_close(torch.tensor(gl.pack(items).detach()).unbind(), items)
    return report.calls


@pytest.mark.slow
@pytest.mark.parametrize("is_packed_first", [False, True])
def test_it_does_not_matter_whether_a_ragged_batch_came_first(is_packed_first):
    """The first ragged batch wraps `torch.tensor` and `Function.apply`."""
    assert isolated(copy_inside_a_map, is_packed_first) == len(LENGTHS)
