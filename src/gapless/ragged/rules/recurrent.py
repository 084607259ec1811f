"""LSTM, GRU and RNN, on torch's own kernels for packed sequences."""

from typing import Any

import numpy as np
import torch

from ...kernels.devices import on_device
from ...torch_private import pack_padded_sequence
from .. import batch_dims
from ..dispatch import Op, rule
from ..form import BATCH, STATIC
from ..rearrange import take_rows
from ..sizes import Length
from ..tensor import RaggedTensor, mark
from ..time_order import time_order
from .attention import as_sequences


@rule(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def recurrent(op: Op, x: RaggedTensor, initial: Any, weights: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    """Final states are those at each item's own last step. An empty item keeps its initial state."""
    *options, batch_first = settings
    x = as_sequences(op, x, (BATCH, 0, STATIC) if batch_first else (0, BATCH, STATIC))
    order, device, states = time_order(x._form.layout), x.device, list(initial) if op is torch.lstm else [initial]
    data = take_rows(x, order.rows)
    if not len(data):
        width = states[0].size(2) * (2 if options[-1] else 1)
        return mark(data.new_zeros(0, width), x._form), *states
    live = on_device(order.items[: order.batch_sizes[0]], device)
    started = [state.index_select(1, live) for state in states]
    output, *finals = op(data, order.batch_sizes, started if op is torch.lstm else started[0], weights, *options)
    finals = [state.to(final.dtype).index_copy(1, live, final) for state, final in zip(states, finals, strict=True)]
    for final in finals:
        batch_dims.note(final, batch_dims.Source.BATCH, 1)
    return mark(output.index_select(0, on_device(order.places, device)), x._form), *finals


@rule(pack_padded_sequence)
def to_time_order(op: Op, x: Any, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """`pack_padded_sequence`, for code that calls it already. By now it has sorted the items."""
    x = as_sequences(op, x, (*((BATCH, 0) if batch_first else (0, BATCH)), *[STATIC] * (x.dim() - 2)))
    dim, wanted = int(batch_first), lengths.numpy()
    if len(wanted) != x.size(1 - dim) or (np.diff(wanted) > 0).any() or (wanted < 1).any():
        raise ValueError(
            "pack_padded_sequence needs one positive length for each item, sorted if enforce_sorted is on."
        )
    x = x.narrow(dim, 0, Length(int(wanted.max(initial=0)), wanted, x.size(dim).origin))
    order = time_order(x._form.layout)
    return take_rows(x, order.rows), order.batch_sizes.clone()
