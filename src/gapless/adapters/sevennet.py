"""Fuses SevenNet's convolutions, through the class that the package has for fused kernels."""

import sys

from torch import nn

from .e3nn import FUSED, adapt_radial, can_convolve, convolve
from .patching import instances, is_patched, patch, unpatch
from .report import Log

_MODULE, _FUSED = "sevenn.nn.convolution", "IrrepsScatterGatterFusedConvolution"


def adapt(model: nn.Module, log: Log) -> None:
    fused = getattr(sys.modules.get(_MODULE), _FUSED, None)
    for layer in instances(model, _MODULE, "IrrepsConvolution"):
        if fused and type(layer) is sys.modules[_MODULE].IrrepsConvolution and can_convolve(layer.convolution):
            # The fused class reads this private size for a graph with no edges.
            layer.__class__, layer._out_dim = fused, layer.convolution.irreps_out.dim
            patch(layer.convolution, convolve)
            adapt_radial(layer)
    for layer in instances(model, _MODULE, _FUSED):
        if is_patched(layer.convolution or layer, convolve):
            log.changed(layer, FUSED)


def restore(model: nn.Module) -> None:
    for layer in instances(model, _MODULE, _FUSED):
        if unpatch(layer, convolve):
            layer.__class__ = sys.modules[_MODULE].IrrepsConvolution
            del layer._out_dim
