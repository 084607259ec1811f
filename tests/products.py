"""e3nn as the oracle for tensor products."""

import contextlib

import torch

with torch.serialization.safe_globals([slice]):  # e3nn 0.4 unpickles its constants as it is imported
    import e3nn
    from e3nn import o3

HAS_OLD_SIGNS = e3nn.__version__.startswith("0.4")  # of the coefficients
MODES = ["uvw", "uvu", "uvv", "uuw", "uuu", "uvuv"]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5}


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def quick_e3nn(dtype=torch.float64):
    """Modules built here have coefficients of this dtype, and are neither scripted nor tuned, which takes long."""
    before = e3nn.get_optimization_defaults()
    e3nn.set_optimization_defaults(jit_script_fx=False, optimize_einsums=False)
    try:
        with default_dtype(dtype):
            yield
    finally:
        e3nn.set_optimization_defaults(**before)


def assert_near(found, expected, tolerance=None):
    """Relative to the largest entry."""
    largest = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=(tolerance or TOLERANCES[expected.dtype]) * largest)


def derivatives(function, inputs, order):
    """The output, then the gradients of a random projection of it, then those of a projection of these, and so on."""
    leaves, generator = [x.detach().requires_grad_() for x in inputs], torch.Generator().manual_seed(1)
    found = last = [function(*leaves)]
    for _ in range(order):
        # The square makes each gradient depend on the inputs too, as a force's does.
        total = sum((x.square() * torch.randn(x.shape, generator=generator, dtype=x.dtype)).sum() for x in last)
        total = total + sum(leaf.sum() for leaf in leaves) * 0
        last = torch.autograd.grad(total, leaves, create_graph=True)
        found = [*found, *last]
    return found


def assert_same_function(ours, theirs, inputs, order=1):
    for found, expected in zip(derivatives(ours, inputs, order), derivatives(theirs, inputs, order), strict=True):
        assert_near(found, expected)


def random_inputs(tp, *leading, dtype=torch.float64):
    shapes = [(*leading, tp.irreps_in1.dim), (*leading, tp.irreps_in2.dim)]
    shapes += [(*(() if tp.shared_weights else leading), tp.weight_numel)] * bool(tp.weight_numel)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def to_ir_mul(irreps, x, back=False):
    parts = [x[..., at] for at in o3.Irreps(str(irreps)).slices()]
    shapes = [(ir.dim, mul) if back else (mul, ir.dim) for mul, ir in irreps]
    return torch.cat([part.unflatten(-1, shape).mT.flatten(-2) for part, shape in zip(parts, shapes, strict=True)], -1)


def in_mul_ir(function, tp):
    """A function of x and y in the product's layout, as one of x and y in e3nn's."""

    def run(x, y, *rest):
        out = function(to_ir_mul(tp.irreps_in1, x), to_ir_mul(tp.irreps_in2, y), *rest)
        return to_ir_mul(tp.irreps_out, out, back=True)

    return function if tp.layout == "mul_ir" else run


def e3nn_convolution(tp, senders, receivers):
    def run(x, y, weight=None):
        return x.new_zeros(len(x), tp.irreps_out.dim).index_add(0, receivers, tp(x[senders], y, weight))

    return run
