"""Fuses SevenNet's convolutions, through the class that the package has for fused kernels."""

import functools
import sys

from torch import nn

from .e3nn import FUSED, adapt_radial, convolve, instances, is_adapted, is_patched, unpatch
from .report import Log

_MODULE = "sevenn.nn.convolution"


def adapt(model: nn.Module, log: Log) -> None:
    fused = getattr(sys.modules.get(_MODULE), "IrrepsScatterGatterFusedConvolution", None)
    for layer in instances(model, _MODULE, "IrrepsConvolution"):
        if fused and type(layer) is sys.modules[_MODULE].IrrepsConvolution and is_adapted(layer.convolution):
            layer.__class__, layer._out_dim = fused, layer.convolution.irreps_out.dim
            layer.convolution.forward = functools.partial(convolve, layer.convolution)
            adapt_radial(layer)
        if is_patched(getattr(layer, "convolution", None) or layer, convolve):
            log.changed(layer, FUSED)


def restore(model: nn.Module) -> None:
    for layer in instances(model, _MODULE, "IrrepsScatterGatterFusedConvolution"):
        if unpatch(layer, convolve):
            layer.__class__ = sys.modules[_MODULE].IrrepsConvolution
            del layer._out_dim
