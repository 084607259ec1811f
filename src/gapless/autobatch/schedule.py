"""Orders the recorded nodes into groups, in time linear in their number."""

import heapq
import itertools
from collections.abc import Iterator

from .graph import Node, Signature


def groups(nodes: list[Node]) -> Iterator[list[Node]]:
    """Each group must run before the next is asked for. A node's inputs come before it in `nodes`, or have run.

    A signature whose nodes are all ready goes first, since waiting can't enlarge it. Otherwise the one whose nodes are
    the least deep on average does, which holds back what follows, such as a loss at the end of a loop.
    """
    signatures: dict[Signature, None] = {}
    for node in nodes:
        depth = missing = 0
        for value in node.inputs:
            if type(value) is tuple and (source := value[0]).columns is None:
                source.users.append(node)
                missing += 1
                depth = source.depth if source.depth > depth else depth
        node.users = []
        node.missing = missing
        node.depth = depth + 1
        signature = node.program.signature
        if signature not in signatures:
            signatures[signature], signature.left, signature.depth, signature.ready = None, 0, 0, []
        signature.left += 1
        signature.depth += depth
        if not missing:
            signature.ready.append(node)
    ranks = {signature: signature.depth / signature.left for signature in signatures}
    agenda: list[tuple[bool, float, int, Signature]] = []
    touched, order = signatures, itertools.count()
    nodes.clear()  # so that each result is freed after its last use
    while True:
        for signature in touched:
            if signature.ready:
                heapq.heappush(
                    agenda, (len(signature.ready) < signature.left, ranks[signature], next(order), signature)
                )
        while agenda and not agenda[0][3].ready:
            heapq.heappop(agenda)
        if not agenda:
            return
        signature = heapq.heappop(agenda)[3]
        group, signature.ready, touched = signature.ready, [], {}
        signature.left -= len(group)
        yield group
        for node in group:
            for user in node.users:
                user.missing -= 1
                if not user.missing:
                    waiting = user.program.signature
                    waiting.ready.append(user)
                    touched[waiting] = None
            node.users = node.inputs = ()  # type: ignore[assignment]
