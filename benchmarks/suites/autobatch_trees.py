"""Forward and backward of the example's Tree-LSTM, of width 256, with a loss at each node."""

import functools
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import gapless as gl
from examples.tree_sentiment import Tree, TreeLSTM, read_trees

from ..harness import OURS, Case, Contender, Context, Target, speedup

BY_HAND, BARE = "by hand, level by level", "gapless, bare ops"


@functools.cache
def _treebank(context: Context) -> tuple[list[Tree], int]:
    words = {"": torch.tensor(0)}
    return read_trees(context.data / "text" / "sst" / "train.txt", words, True), len(words)


def _bare(model: TreeLSTM) -> Callable[[Tree], Any]:
    """The same ops, with no module in between."""
    table = model.leaf.words.weight
    leaf, branch, rate = (tuple(layer.parameters()) for layer in (model.leaf.gates, model.branch.gates, model.rate))

    def encode(tree: Tree) -> Any:
        if tree.word is not None:
            write, read, content = F.linear(F.embedding(tree.word, table), *leaf).chunk(3)
            memory, below = write.sigmoid() * content.tanh(), None
        else:
            left, right = map(encode, tree.children)
            write, read, keep_left, keep_right, content = F.linear(torch.cat([left[0], right[0]]), *branch).chunk(5)
            memory = write.sigmoid() * content.tanh() + keep_left.sigmoid() * left[1] + keep_right.sigmoid() * right[1]
            below = left[2] + right[2]
        hidden = read.sigmoid() * memory.tanh()
        loss = F.cross_entropy(F.linear(hidden, *rate), tree.label)
        return hidden, memory, loss if below is None else below + loss

    return encode


def _by_hand(model: TreeLSTM, trees: list[Tree]) -> torch.Tensor:
    """Each level's states are appended to one tensor, from which the next level picks its children."""
    levels: list[list[Any]] = [[]]

    def place(tree: Tree) -> tuple[int, int]:
        children = list(map(place, tree.children))
        level = 1 + max((child[0] for child in children), default=-1)
        levels.extend([[]] * (level == len(levels)))
        levels[level].append((tree, children))
        return level, len(levels[level]) - 1

    roots = list(map(place, trees))
    starts = np.cumsum([0, *map(len, levels)]).tolist()
    labels = [torch.stack([tree.label for tree, _ in level]) for level in levels]
    states = model.leaf(torch.stack([tree.word for tree, _ in levels[0]]), labels[0])
    for level, own in zip(levels[1:], labels[1:], strict=True):
        picks = torch.tensor(
            [starts[children[side][0]] + children[side][1] for side in (0, 1) for _, children in level]
        )
        new = model.branch(*zip(*(x.index_select(0, picks).chunk(2) for x in states), strict=True), own)
        states = tuple(map(torch.cat, zip(states, new, strict=True)))
    return states[2][[starts[level] + n for level, n in roots]].sum()


def _dynet(model: TreeLSTM, trees: list[Tree]) -> Contender:
    import dynet_config

    dynet_config.set(mem=2048, autobatch=1)
    import dynet as dy

    store, width = dy.ParameterCollection(), model.rate.in_features
    table = store.lookup_parameters_from_numpy(model.leaf.words.weight.detach().numpy())
    leaf, branch, rate = (
        [store.parameters_from_numpy(x.detach().numpy()) for x in (layer.bias, layer.weight)]
        for layer in (model.leaf.gates, model.branch.gates, model.rate)
    )

    def plain(tree: Tree) -> Any:
        return int(tree.label), None if tree.word is None else int(tree.word), list(map(plain, tree.children))

    def encode(losses: list[Any], label: int, word: int | None, children: list[Any]) -> Any:
        below = [encode(losses, *child) for child in children]
        x = dy.concatenate([state[0] for state in below]) if below else table[word]
        gates = dy.affine_transform([*(branch if below else leaf), x])
        write, read, *keeps, content = (dy.pick_range(gates, n * width, (n + 1) * width) for n in range(3 + len(below)))
        memory = dy.cmult(dy.logistic(write), dy.tanh(content))
        for keep, state in zip(keeps, below, strict=True):
            memory = memory + dy.cmult(dy.logistic(keep), state[1])
        hidden = dy.cmult(dy.logistic(read), dy.tanh(memory))
        losses.append(dy.pickneglogsoftmax(dy.affine_transform([*rate, hidden]), label))
        return hidden, memory

    def run(trees: list[Any] = list(map(plain, trees))) -> list[torch.Tensor]:  # noqa: B006, B008
        dy.renew_cg()
        losses: list[Any] = []
        for tree in trees:
            encode(losses, *tree)
        total = dy.esum(losses)
        value = total.value()
        total.backward()
        return [torch.tensor(value), store]

    return Contender(run, lambda found: found[:1])


def trees(context: Context, batch: int) -> Case:
    everything, words = _treebank(context)
    model, chosen = TreeLSTM(words), random.Random(0).sample(everything, batch)

    def contender(loss: Callable[[], torch.Tensor], sparse: bool = False) -> Contender:
        def run() -> list[torch.Tensor]:
            model.zero_grad()
            model.leaf.words.sparse = sparse
            (total := loss()).backward()
            return [total]

        return Contender(run, list)

    def summed(mapper: Any, encode: Any) -> torch.Tensor:
        return torch.stack([loss for _, _, loss in mapper(encode, chosen)]).sum()

    contenders = {
        # With a dense gradient for each word looked up, the loop would be many times slower.
        "loop": partial(contender, partial(summed, map, model.encode), sparse=True),
        "DyNet": partial(_dynet, model, chosen),
        BY_HAND: partial(contender, partial(_by_hand, model, chosen)),
        OURS: partial(contender, partial(summed, gl.map, model.encode)),
        BARE: partial(contender, partial(summed, gl.map, _bare(model))),
    }
    targets = [
        speedup("loop", 12),
        speedup("DyNet", 1.5),
        Target("time over batching by hand", lambda r: r[OURS].seconds / r[BY_HAND].seconds, 2.5, True),
        Target("bare ops over the loop", lambda r: r["loop"].seconds / r[BARE].seconds, 4),
        Target("trees a second", lambda results: batch / results[OURS].seconds, 0),
    ]
    return Case(f"{batch} trees.", contenders, targets, 3, 0, 1e-4, counts_memory=False)


CASES = {f"batch {batch}": partial(trees, batch=batch) for batch in (64, 256)}
