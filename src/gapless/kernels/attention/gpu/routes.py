"""Chooses between torch's flash kernel, ours, and torch's on a padded batch, by timing them."""

import functools
from collections.abc import Callable

import torch

from ....jit.gpu import fastest
from ....torch_private import is_tracked
from ...devices import is_capturing
from ..plan import UNLIMITED, AttentionArguments
from . import flash, padded

Route = Callable[[AttentionArguments], torch.Tensor]


def attend(call: AttentionArguments, ours: Route) -> torch.Tensor:
    """Every route is differentiable."""
    query = call.query
    if call.seed is not None and is_capturing(query.device):  # our seed is a constant of the launch
        if not padded.applies(call):
            raise RuntimeError("each replay of a CUDA graph would repeat this attention's dropout. Set it to 0.")
        return padded.attend(call)
    routes: list[Route] = [flash.attend, ours] if flash.applies(call) else [ours]
    if padded.applies(call) and not torch.are_deterministic_algorithms_enabled():
        routes.append(padded.attend)
    # Checkpointing repeats a call with gradients on. The same route must then draw the same dropout.
    is_training = call.seed is not None or is_tracked(*call[:3], call.bias)
    emptiness = call.queries.count * call.queries.longest * call.keys.longest // max(call.pairs, 1)
    window = [min(limit, UNLIMITED).bit_length() for limit in (call.before, call.after)]
    kind = (call.variant, routes.index(ours), len(routes), is_training, emptiness.bit_length(), *window)
    trials = [functools.partial(_trial, route, call, is_training) for route in routes]
    return routes[fastest("attention's route", kind, call.pairs * query.size(1) * query.size(2), query, trials)](call)


def _trial(route: Route, call: AttentionArguments, is_training: bool) -> None:
    """It leaves no trace: on the generators, on autograd's graph, or on the hooks that checkpointing counts with."""
    device = call.query.device
    with (
        torch.random.fork_rng([device] if call.query.is_cuda else []),
        torch.inference_mode(False),
        torch.set_grad_enabled(is_training),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
    ):
        query, key, value = (x.detach().clone().requires_grad_(is_training) for x in call[:3])
        bias, seed = (None if x is None else x.detach().clone() for x in (call.bias, call.seed))
        out = route(call._replace(query=query, key=key, value=value, bias=bias, seed=seed))
        if is_training:
            torch.autograd.grad(out, (query, key, value), out.detach())
