"""A graph's edges, checked and sorted once for all the layers and derivatives that use them."""

import torch

from ...devices import Recent
from ..plan import SENDER, OutOfRange


class Graph:
    """Kernels see private copies, which can't change after the check."""

    def __init__(self, senders: torch.Tensor, receivers: torch.Tensor, nodes: int) -> None:
        self._ends, self._nodes = torch.stack([senders.long(), receivers.long()]), nodes
        self._sorted: dict[bool, dict[str, torch.Tensor]] = {}
        if ((self._ends < 0) | (self._ends >= nodes)).any():
            raise OutOfRange

    def sorted_for(self, held: str) -> dict[str, torch.Tensor]:
        """By sender if that is what is held, else by receiver. A node's edges keep their order."""
        by_sender = held == SENDER
        if by_sender not in self._sorted:
            keys, order = self._ends[int(not by_sender)].sort(stable=True)
            starts = torch.searchsorted(keys, torch.arange(self._nodes + 1, device=keys.device))
            others = self._ends[int(by_sender)][order]
            self._sorted[by_sender] = {"order": order, "keys": keys, "others": others, "starts": starts}
        return self._sorted[by_sender]


_graphs = Recent(2, "the edges of a convolution", "Run it outside the graph.")


def graph_of(senders: torch.Tensor, receivers: torch.Tensor, nodes: int) -> Graph:
    return _graphs.get((senders, receivers), nodes, lambda: Graph(senders, receivers, nodes))
