import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless import jit
from gapless.adapters.e3nn import adapt_radial
from gapless.equivariant.symmetric import symmetric_text
from gapless.kernels.contraction import contract
from tests.products import assert_near, assert_same_function, default_dtype, o3


def launches():
    return sum(k.launches for k in jit.loaded_kernels() if k.name.startswith("contraction"))


class Network(nn.Module):
    def __init__(self):
        from e3nn.nn import Gate

        super().__init__()
        self.gate = Gate("3x0e", [torch.tanh], "4x0e", [torch.sigmoid], "2x1o+2x1e")
        self.product = self.again = o3.FullyConnectedTensorProduct("2x0e+3x1o", "0e+1o", self.gate.irreps_in)

    def forward(self, x, y):
        return self.gate(self.product(x, y) + self.again(x, y * y))


def test_products_in_any_model_are_replaced_and_nothing_else_changes():
    with default_dtype(torch.float64):
        stock, inputs = Network(), [torch.randn(5, 11), torch.randn(5, 4)]
    model, seen = copy.deepcopy(stock), []
    parameters = list(model.parameters())
    model.product.register_forward_hook(lambda *_: seen.append(1))
    assert gl.accelerate(gl.accelerate(model)) is model
    before = launches()
    model(*inputs)
    assert (launches() - before, len(seen)) == (3, 2)
    assert_same_function(model, stock, inputs, order=2)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())
    stock.load_state_dict(model.state_dict())
    assert_close(*(torch.autograd.grad(m(*inputs).sum(), m.product.weight) for m in (model, stock)))
    model.product._forward_hooks.clear()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(twin(*inputs), stock(*inputs))


def test_a_mode_with_no_kernel_is_left_with_a_warning():
    model, x = nn.ModuleList([o3.TensorSquare("2x1o"), o3.TensorSquare("0e+1o")]), torch.randn(3, 10)
    expected = model[0](x[:, :6]), model[1](x[:, 6:])
    with pytest.warns(UserWarning, match="left TensorSquare.*uvu<v"):
        gl.accelerate(model)
    assert_close((model[0](x[:, :6]), model[1](x[:, 6:])), expected)


@pytest.mark.parametrize("sizes, activation", [([9, 70, 150], torch.tanh), ([64, 100], None)])
def test_radial_networks(sizes, activation):
    from e3nn.nn import FullyConnectedNet

    stock = FullyConnectedNet(sizes, activation, variance_in=2, variance_out=3, out_act=True).double()
    model, x, before = copy.deepcopy(stock), torch.randn(701, sizes[0], dtype=torch.float64), launches()
    adapt_radial(model)
    assert_same_function(model, stock, [x], order=2)
    assert_close(*(torch.autograd.grad(m(x).square().sum(), list(m.parameters())) for m in (model, stock)))
    assert launches() > before


def test_a_radial_layer_with_its_own_forward_keeps_it():
    from e3nn.nn import FullyConnectedNet

    model, x = FullyConnectedNet([3, 4]), torch.randn(2, 3)
    stock = type(model[0])
    model[0].__class__ = type("Shifted", (stock,), {"forward": lambda self, x: stock.forward(self, x) + 1})
    expected = model(x)
    adapt_radial(model)
    assert_close(model(x), expected)


@pytest.mark.parametrize("channels, dim", [(5, 4), (16, 16)])
def test_a_symmetric_contraction_is_the_polynomial_of_its_coefficients(backend, channels, dim):
    cubic, linear, square = (
        torch.randn(shape, dtype=torch.float64) * (torch.rand(shape) < 0.3 / dim ** (len(shape) - 3))
        for shape in ((3, dim, dim, dim, 2), (3, dim, 1), (1, dim, dim, 3))
    )
    text = symmetric_text([[cubic, linear], [square]], channels, dim)

    def expected(x, weights):
        x, (a, b, c) = x.unflatten(1, (channels, dim)), weights.unflatten(1, (6, channels)).split([2, 1, 3], 1)
        vector = torch.einsum("mijkp,nci,ncj,nck,npc->ncm", cubic, x, x, x, a)
        vector = vector + torch.einsum("mip,nci,npc->ncm", linear, x, b)
        return torch.cat([vector.flatten(1), torch.einsum("mijp,nci,ncj,npc->nc", square, x, x, c)], 1)

    inputs = [torch.randn(4, channels * size, dtype=torch.float64) for size in (dim, 6)]
    assert_same_function(lambda *operands: contract(text, operands)[0], expected, inputs, order=2)


@pytest.mark.parametrize("scripted", [False, True])
def test_restore_keeps_the_keys_of_a_copy_whatever_e3nn_compiles_to_by_then(scripted):
    import e3nn

    stock, inputs = copy.deepcopy(Network()), (torch.randn(5, 11), torch.randn(5, 4))
    model, defaults = gl.accelerate(copy.deepcopy(stock)), e3nn.get_optimization_defaults()
    keys = model.state_dict().keys()
    e3nn.set_optimization_defaults(jit_script_fx=scripted)
    try:
        chosen = e3nn.get_optimization_defaults()
        assert gl.restore(model).state_dict().keys() == keys
        assert e3nn.get_optimization_defaults() == chosen
    finally:
        e3nn.set_optimization_defaults(**defaults)
    before = launches()
    assert_close(model(*inputs), stock(*inputs))
    assert launches() == before
