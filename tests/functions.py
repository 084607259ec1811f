"""Functions with a hand-written backward, as model code has them."""

import torch
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint


class Softmax(Function):
    @staticmethod
    def forward(ctx, x, dim):
        y, ctx.dim = x.softmax(dim), dim
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return y * (grad - (grad * y).sum(ctx.dim, keepdim=True)), None


class Cube(Function):
    @staticmethod
    def forward(x):
        return x.tanh() ** 3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        y = ctx.saved_tensors[0].tanh()
        return 3 * y**2 * (1 - y**2) * grad


class Centre(Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.dim = dim
        return x - x.mean(dim, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.sum(ctx.dim, keepdim=True) / grad.size(ctx.dim), None


class Mean(Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.shape, ctx.dim = x.shape, dim
        return x.mean(dim)

    @staticmethod
    def backward(ctx, grad):
        return grad.unsqueeze(ctx.dim).expand(ctx.shape) / ctx.shape[ctx.dim], None


class Product(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return b * grad, grad * a


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.dim = dim
        return x.flip(dim)

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(ctx.dim), None


def written(x, index, value=0.5):
    x[index] = value
    return x


scripted_mean = torch.jit.CompilationUnit("def f(x, dim: int): return x.sum(dim) / (x.size(dim) + 1)\n").f
FUNCTIONS = {f.__name__: f for f in (Softmax, Cube, Centre, Mean, Product, Reverse, written, checkpoint)}
FUNCTIONS["scripted_mean"] = scripted_mean
