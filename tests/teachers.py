"""Small models whose inputs are correlated, as real ones are, so that a fit has something to use."""

import torch
from torch import nn


def correlated(*shape, rank=12):
    mixing = torch.randn(rank, shape[-1], generator=torch.Generator().manual_seed(7))
    return torch.randn(*shape[:-1], rank) @ mixing / rank**0.5 + 0.05 * torch.randn(shape) + 0.5


def perceptron(width=64):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)).eval()


@torch.no_grad()
def error(model, dense, *args, **kwargs):
    found, expected = (each(*args, **kwargs) for each in (model, dense))
    return float((found - expected).norm() / (expected - expected.mean(0)).norm())
