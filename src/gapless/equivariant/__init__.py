"""Clebsch-Gordan tensor products that skip their zero coefficients, with e3nn's arguments and results."""

from .coefficients import clebsch_gordan
from .irreps import Irrep, Irreps
from .linear import Linear
from .named import ChannelwiseTensorProduct, ElementwiseTensorProduct, FullTensorProduct, FullyConnectedTensorProduct
from .product import Convolution, TensorProduct

__all__ = [
    "ChannelwiseTensorProduct",
    "Convolution",
    "ElementwiseTensorProduct",
    "FullTensorProduct",
    "FullyConnectedTensorProduct",
    "Irrep",
    "Irreps",
    "Linear",
    "TensorProduct",
    "clebsch_gordan",
]
