"""Random damage to bytes, text, JSON and tensors."""

import re

import torch

EDGES = [0, 1, -1, 2, 3, 255, 65535, 65536, 2**26 + 1, 2**31 - 1, 2**31, -(2**31), 2**62, 2**63, 2**64, 10**30]
WORDS = ["", " ", "\n", "\0", "%", "#", ",", "-", "+", "nan", "inf", "1e999", "0.5", "0x1", "1_0", "²", "٣", "9" * 5000]
ODDITIES = [None, True, "", "text", "x" * 5000, 0.5, -1.0, float("nan"), float("inf"), [], {}, [[]], [None], {"a": 1}]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.uint64]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat]


def damaged_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, span = rng.randrange(len(content) + 1), rng.choice([1, 1, 2, 4, 8, 40])
        kind = rng.randrange(8)
        if kind == 0:
            del content[at : rng.choice([at + span, None])]
        elif kind == 1:
            content[at:at] = rng.choice([rng.randbytes(span), content[at : at + span]])
        elif kind == 2:
            content[at : at + span] = rng.choice([b"\0", b"\xff", b"\x7f", b"9"]) * span
        elif kind == 3:
            content[at : at + span] = rng.randbytes(span)
        elif at < len(content):
            content[at] ^= 1 << rng.randrange(8)
    return bytes(content)


def damaged_text(rng, text, words=()):
    tokens = re.findall(r"[0-9.]+|[A-Za-z-]+|.", text, re.S) or [""]
    for _ in range(rng.choice([1, 1, 2, 4])):
        tokens[rng.randrange(len(tokens))] = str(rng.choice(rng.choice([EDGES, WORDS, tokens, words or tokens])))
    return "".join(tokens)


def damaged_tree(rng, tree):
    """Nested lists and dicts, with one part replaced, dropped, repeated or swapped for a sibling."""
    if not (isinstance(tree, dict | list | tuple) and tree) or rng.random() < 0.08:
        near = [tree + 1, tree - 1, -tree, float(tree), not tree] if isinstance(tree, int) else EDGES
        return rng.choice(rng.choice([EDGES, ODDITIES, near]))
    is_dict, kind = isinstance(tree, dict), rng.randrange(10)
    entries = list(tree.items() if is_dict else enumerate(tree))
    at = rng.randrange(len(entries))
    key, value = entries[at]
    if kind == 0:
        del entries[at]
    elif kind == 1:
        entries.insert(at, (f"{key}2", value))
    else:
        entries[at] = key, rng.choice(entries)[1] if kind == 2 else damaged_tree(rng, value)
    return dict(entries) if is_dict else type(tree)(value for _, value in entries)


def damaged_tensor(rng, tensor):
    kind, flat = rng.randrange(4), tensor.flatten()
    if kind == 0:
        return tensor.to(rng.choice(DTYPES))
    if kind == 1 or not len(flat):
        return rng.choice([tensor[None], tensor[..., None], flat[1:], flat[:0], torch.tensor(1).to(tensor)]).clone()
    raw = flat.clone().view(torch.uint8)
    raw[rng.randrange(len(raw))] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
    return raw.view(tensor.dtype).view(tensor.shape)
