"""Elementary functions on vectors, with no call into a maths library."""

import functools
import math

import numpy as np
import torch

from .values import Value, fma, ir_type, mangled, maximum, minimum, where

# dtype: (integer of the same width, mantissa bits, exponent bias, degree of the polynomial)
_FORMATS = {torch.float32: (torch.int32, 23, 127, 5), torch.float64: (torch.int64, 52, 1023, 11)}
# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2 = {
    torch.float32: (0.693359375, -2.1219444005469058e-4),
    torch.float64: (0.6931471803691238, 1.9082149292705877e-10),
}
_GELU_REACH = 6.0  # from here on, gelu is relu to within 1e-8


def exp(x: Value) -> Value:
    """e**x within 3 units in the last place. exp(0) is 1, exp(-inf) is 0, and NaN stays NaN.

    Results under 0.71 of the smallest normal number become 0, and over 0.71 of the largest, inf.
    """
    integer, mantissa, bias, degree = _FORMATS[x.dtype]
    x = minimum((bias + 1) * math.log(2), maximum(-bias * math.log(2), x))
    # x = n ln 2 + r. Adding `shift` rounds to an integer and leaves n + bias in the lowest bits.
    shift = 1.5 * 2**mantissa + bias
    shifted = fma(x, 1 / math.log(2), shift)
    n, (high, low) = shifted - shift, _LN2[x.dtype]
    r = fma(n, -low, fma(n, -high, x))
    return _polynomial(r, _coefficients(degree)) * (shifted.view(integer) << mantissa).view(x.dtype)


def gelu(x: Value) -> Value:
    """x times the normal distribution function of x, for fp32, within 3e-7 times max(1, |x|)."""
    size = minimum(abs(x), _GELU_REACH)
    return fma(-size, exp(_polynomial(size, _log_tail())), maximum(0, x))


def tanh(x: Value) -> Value:
    """For fp32. Near 0, where the quotient would cancel, it is the Taylor series."""
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return where(abs(x) < 0.25, series, 1 - 2 / (exp(2 * x) + 1))


def sqrt(x: Value) -> Value:
    return x.like(x.k.intrinsic(f"llvm.sqrt.{mangled(x.dtype, x.lanes)}", ir_type(x.dtype, x.lanes), x))


def larger(a: Value, b: Value) -> Value:
    """As `torch.maximum`: NaN if either is."""
    return where(a.differs(a), a, maximum(a, b))


def smaller(a: Value, b: Value) -> Value:
    return where(a.differs(a), a, minimum(a, b))


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    total = x.k.value(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


@functools.cache
def _log_tail() -> list[float]:
    """A polynomial for the logarithm of the normal distribution's tail, fitted most closely where the tail is large."""
    points = np.linspace(0, _GELU_REACH, 400)
    tail = np.array([math.erfc(point / math.sqrt(2)) / 2 for point in points])
    fitted = np.polynomial.polynomial.polyfit(points, np.log(tail), 7, w=tail + 1e-6)
    return fitted.astype(np.float32).tolist()


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """A polynomial for e**r on |r| <= ln(2) / 2, lowest power first, that starts with exactly 1.

    It is the Taylor series of (e**r - 1) / r, cut in the Chebyshev basis, which spreads the error evenly.
    """
    reach = math.log(2) / 2
    taylor = [reach**power / math.factorial(power + 1) for power in range(degree + 6)]
    cut = np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.poly2cheb(taylor)[:degree])
    return [1.0, *(float(c) / reach**power for power, c in enumerate(cut))]
