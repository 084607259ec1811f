"""Random lines for a ragged program, one function for each family of rules.

Each takes the program and a variable, and returns a line that would be right for a batch of one, or None.
"""

import math

import torch

from tests.differential.ragged_program import B

STEPS = []
LARGEST = 600  # elements in an item that is still used as an operand


def step(weight=1):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def write(p):
    p.variables.append(first_input(p))
    p.make(p.variables[0].name)
    wanted = p.random.randint(2, 8)
    for _ in range(10 * wanted):
        usable = [x for x in p.variables if x.ragged and x.dtype == torch.float64 and is_small(x)]
        x, family = usable[-1] if p.random.random() < 0.6 else p.random.choice(usable), p.random.choice(STEPS)
        if family is through_a_view:  # it also takes dense views, such as x[:, 0]
            x = p.random.choice([x for x in p.variables if x.dtype == torch.float64 and x.inner])
        if (line := family(p, x)) and p.run(line) and len(p.lines) == wanted:
            return


def first_input(p):
    t, u, c, h = p.lengths(), p.lengths(4), p.random.randint(1, 4), p.random.randint(1, 3)
    v = p.lengths(3)
    shapes = [[B, t, c], [B, t, c], [B, t], [B, c, t], [t, B, c], [B, h, t, c], [B, t, h, c], [B, t, u], [B, t, t]]
    return p.packed(one(p, *shapes, [B, h, t, u], [B, t, u, c], [B, v, h, u], [B, v, u, v]))


def is_small(x):
    return x.rank <= 5 and math.prod(max(n) if isinstance(n, tuple) else n for n in x.sizes if n != B) <= LARGEST


def one(p, *choices):
    return p.random.choice(choices)


def spelled(p, x, dim):
    return one(p, dim, dim - x.rank)


def any_dim(p, x):
    return p.random.choice(x.inner + x.ragged)


def some_dims(p, x):
    return [spelled(p, x, dim) for dim in p.random.sample(x.inner, p.random.randint(1, len(x.inner)))]


def replaced(sizes, dim, size):
    return [*sizes[:dim], size, *sizes[dim + 1 :]]


def at(dim, index):
    return ", ".join([":"] * dim + [str(index)])


def operand(p, sizes, kind=float):
    """An earlier result with these sizes, or a new input."""
    earlier = [x for x in p.variables if x.sizes == sizes and x.dtype == torch.float64 and kind is float]
    if earlier and p.random.random() < 0.5:
        return p.random.choice(earlier)
    return p.packed(sizes, kind) if B in sizes and p.random.random() < 0.7 else p.dense(sizes, kind)


def broadcasting(p, sizes, kind=float):
    """An operand that broadcasts to these sizes."""
    fitting = [
        x
        for x in p.variables
        if (x.dtype == torch.bool) == (kind is bool)
        and B in sizes
        and x.rank <= len(sizes)
        and all(n in (1, size) for n, size in zip(x.sizes[::-1], sizes[::-1], strict=False))
    ]
    if fitting and p.random.random() < 0.4:
        return p.random.choice(fitting)
    sizes = [1 if p.random.random() < 0.25 else size for size in sizes]
    return operand(p, sizes[one(p, 0, 0, p.random.randint(0, len(sizes))) :], kind)


def untied(p, x):
    """`x` with no two elements equal, since torch does not say which of them gets the gradient."""
    return f"({x}.nan_to_num(0, 0, 0) + {p.packed(x.sizes)})"


def length(p, x):
    size = f"{x}.size({spelled(p, x, p.random.choice(x.ragged))})"
    rare = [one(p, f"abs({size} - 2)", f"({size} >> 1)", f"({size} & 1)", f"divmod({size}, 2)[0]")]
    return one(
        p, size, size, f"({size} - 1)", f"({size} // 2)", f"({size} + 1)", f"(2 * {size})", f"({size} % 3)", *rare
    )


@step(2)
def unary(p, x):
    return "y = " + one(
        p, "{}.tanh()", "torch.sin({})", "F.gelu({})", "-{}", "{} * 0.5 + 1", "2 - {}", "{}.sigmoid()", "F.relu({})",
        "{}.clamp(-0.4, 0.7)", "{}.clone()", "{}.detach()", "{} > 0.1", "({} * 3.1 + 0.37).long()", "F.softplus({})",
        "torch.ones_like({0}) + {0}", "F.dropout({}, 0.5, False)", "{0}.new_ones({0}.shape) - {0}", "{}.data * 2",
        "torch.ones({0}.shape, dtype={0}.dtype) * {0}", "torch.view_as_real(torch.complex({0}, {0} * 2).exp())",
    ).format(x)  # fmt: skip


@step(5)
def pointwise(p, x):
    wider = p.packed([one(p, 1, 2, p.lengths(3)) if n == 1 else n for n in x.sizes])
    a, b = p.random.sample([x, one(p, wider, broadcasting(p, [2, *x.sizes]), *[broadcasting(p, x.sizes)] * 3)], 2)
    if p.random.random() < 0.25:
        mask = broadcasting(p, x.sizes, bool)
        return "y = " + one(p, f"torch.where({mask}, {a}, {b})", f"{x}.masked_fill({mask}, 0.3)", f"{x} * {mask}")
    return "y = " + one(
        p, f"{a} + {b}", f"{a} * {b}", f"{a} - {b}", f"{a} / ({b} * {b} + 1)", f"torch.atan2({a}, {b} * {b} + 1)",
        f"torch.add({a}, other={b}, alpha=2)", f"torch.addcmul({a}, {b}, {x})", f"{a} < {b} + 0.013",
        f"torch.maximum({a}, {b} + 0.013)", f"torch.broadcast_tensors({a}, {b})[{one(p, 0, 1)}] * 1",
        f"{x} - {x}[{at(any_dim(p, x), one(p, ':1', '-1:'))}]",
        f"F.mse_loss({x}, {operand(p, x.sizes)}, reduction='none')",
    )  # fmt: skip


@step(3)
def size_arithmetic(p, x):
    n, dim = length(p, x), any_dim(p, x)
    dims = one(p, x.ragged, x.inner, x.ragged[:1], [dim])
    return "y = " + one(
        p, f"{x} * {n}", f"{n} - {x}", f"{x} / ({n} + 2)", f"{x}.sum({dims}) / ({n} + 2)", f"{x}.clamp(max={n})",
        f"{x}.sum({dims}, keepdim=True) * {n}", f"torch.full_like({x}, {n})", f"{x}.masked_fill({x} > 0.1, {n})",
        f"({x} > 0.1) * {n}", f"({x} > 0.1).sum({dims}) - {n}", f"torch.where({x} > 0.1, {x}, {n})",
        f"{x}.new_full({x}.shape, {n})", f"torch.add({x}, {x}, alpha={n})", f"{x}.sigmoid() ** {n}",
        f"{x}.sum({dims}).clamp(max={n})", f"F.pad({x}, (1, 0), value={n})", f"{x}.sum({dims}).add({n})",
        f"{untied(p, x)}.topk({n}, {dim}).values", f"F.hardtanh({x}, -0.3, {n})",
        f"torch.full({x}.shape, {n})", f"F.one_hot(({x} > 0.1).long(), {n} + 3)", f"F.threshold({x}, 0.1, {n})",
        f"{x}.scatter({dim}, torch.zeros_like({x}).long(), {n})", f"torch.fft.fft({x}, {n} + 2, {dim}).real * 1",
        f"torch.linalg.vector_norm({x} + 0.013, {n} + 2, {dims})", f"{x}.repeat_interleave({n}, {dim})",
        f"{x}.unfold({dim}, 1, {n} + 2) * 1", f"{x}.tensor_split([{n}], {dim})[0] * 1",
        f"{x}.split({n} + 2, {dim})[0] * 1", f"{x}.sum({dims}).lerp({x}.mean({dims}), {n})",
        f"{x}.chunk({n} + 2, {dim})[0] * 1", f"{x}.sum({dims}).masked_fill({x}.sum({dims}) > 0.1, {n})",
        f"{x}.repeat({', '.join(n if d == dim else '1' for d in range(x.rank))})", f"{x}.diff({n}, {dim})",
    )  # fmt: skip


@step(2)
def per_token(p, x):
    last, n = x.sizes[-1], p.random.randint(1, 4)
    if last == B:
        return None
    if isinstance(last, tuple):
        return "y = " + one(p, f"F.linear({x}, {p.dense([n, last])})", f"F.layer_norm({x}, {x}.shape[-1:])")
    return "y = " + one(
        p, f"F.linear({x}, {p.dense([n, last])}, {p.dense([n])})", f"F.linear({x}, {p.dense([last])})",
        f"F.layer_norm({x}, [{last}], {p.dense([last])}, eps=0.1)", f"F.rms_norm({x}, [{last}], eps=0.1)",
        f"F.glu({x})", f"F.embedding(({x} > 0.1).long(), {p.dense([2, n])})", f"torch.fft.rfft({x}).real * 1",
        f"F.bilinear({x}, {operand(p, x.sizes)}, {p.dense([n, last, last])})",
    )  # fmt: skip


@step(5)
def reduction(p, x):
    dims, dim, keep = some_dims(p, x), spelled(p, x, any_dim(p, x)), one(p, True, False)
    return "y = " + one(
        p, f"{x}.{one(p, 'sum', 'mean', 'amax', 'amin', 'logsumexp', 'nansum', 'nanmean')}({dims}, {keep})",
        f"torch.{one(p, 'sum', 'mean', 'amax')}({x}, dim={dims}, keepdim={keep})", f"{x}.prod({dim}, {keep})",
        f"{x}.{one(p, 'max', 'min', 'median')}({dim}, {keep}).values", f"{x}.var({dims}, keepdim={keep})",
        f"torch.var_mean({x}, {dims}, correction=0, keepdim={keep})[{one(p, 0, 1)}]",
        f"torch.linalg.vector_norm({x} + 0.013, {one(p, 1, 2, 3)}, {dims}, {keep})",
        f"({x} > 0.1).{one(p, 'any', 'all', 'sum')}({dims}, {keep})", f"F.normalize({x}, dim={dim}, eps=0.1)",
        f"({x} > 0.1).long().{one(p, 'argmax', 'argmin', 'amax')}({dim}, {keep})", f"({x} > 0.1).count_nonzero({dim})",
        f"F.cosine_similarity({x} + 0.013, {p.packed(x.sizes)}, {dim})",
    )  # fmt: skip


@step(4)
def scan(p, x):
    dim, k = spelled(p, x, any_dim(p, x)), p.random.randint(0, 2)
    return "y = " + one(
        p, f"{x}.{one(p, 'softmax', 'log_softmax', 'cumsum')}({dim})", f"F.softmin({x}, {dim})",
        f"{x}.tanh().{one(p, 'cumprod', 'logcumsumexp')}({dim})", f"({x} > 0.1).cumsum({dim})",
        f"{untied(p, x)}.sort(dim={dim}, descending={k > 0}, stable=True)[{one(p, 0, 1)}]",
        f"{untied(p, x)}.topk({k}, {dim}).values", f"{untied(p, x)}.cummax({dim})[0]",
        f"{x}.flip({some_dims(p, x)})", f"{x}.roll({one(p, 1, -2, length(p, x))}, {dim})", f"{x}.diff({k + 1}, {dim})",
    )  # fmt: skip


@step(5)
def reorder(p, x):
    a, b = (spelled(p, x, p.random.randrange(x.rank)) for _ in range(2))
    static = [dim for dim in x.inner if dim not in x.ragged]
    choices = [f"{x}.transpose({a}, {b})", f"{x}.movedim({a}, {b})", f"{x}.mT", f"{x}[..., None]"]
    choices += [f"{x}.permute({p.random.sample(range(x.rank), x.rank)})", f"{x}.unsqueeze({a})", f"{x}.view_as({x})"]
    for dim in p.random.sample(static, min(len(static), 1)):
        choices += [f"{x}[{at(dim, one(p, 0, -1, '1:', '::2', ':1'))}]", f"{x}.chunk(2, {dim})[-1]"]
        choices += [f"{x}.squeeze({dim})", f"{x}.unbind({dim})[0]", f"{x}.narrow({dim}, 0, 1)"]
    return "y = " + p.random.choice(choices)


@step(5)
def reshape(p, x):
    dim, sizes = any_dim(p, x), [f"{x}.size({d})" for d in range(x.rank)]
    side = range(x.batch + 1, x.rank) if dim > x.batch else range(x.batch)
    end = p.random.randint(dim, side[-1])
    product = " * ".join(sizes[dim : end + 1])
    new = one(p, ["-1"], [product], [1, product], ["-1", 2], [2, "-1"], [f"{product} // 2", 2], ["-1", sizes[end]])
    new = one(p, new, new, sizes[dim : end + 1][::-1], [sizes[end], "-1"])
    listed = ", ".join(map(str, [*sizes[:dim], *new, *sizes[end + 1 :]]))
    return "y = " + one(
        p, f"{x}.reshape({listed})", f"{x}.contiguous().view(({listed}))", f"{x}.flatten({dim}, {end})",
        f"{x}.unflatten({dim}, {one(p, (1, -1), (-1, 1), (2, -1), (-1, 2))})", f"{x}.contiguous()",
        f"{x}.flatten({dim}, {end}).tanh().reshape({x}.shape)", f"{x}.reshape({listed}).reshape_as({x})",
    )  # fmt: skip


@step(2)
def through_the_batch_dim(p, x):
    """Ops that merge or reorder items, and then undo that."""
    b, sizes = x.batch, [f"{x}.size({d})" for d in range(x.rank)]
    choices = [f"{x}.flip({b}).tanh().flip({b})", f"{x}.roll(1, {b}).sin().roll(-1, {b})"]
    choices += [f"torch.cat([{x}[{at(b, ':1')}], {x}[{at(b, '1:')}]], {b})", f"torch.cat({x}.split(1, {b}), {b})"]
    choices += [f"torch.cat([{x}.sin(), {x}], {b}).chunk(2, {b})[0]"]
    if b <= 1:
        rest = ", ".join(sizes[2:])
        flat = one(p, f"{x}.flatten(0, 1)", f"{x}.reshape({one(p, -1, ' * '.join(sizes[:2]))}, {rest})")
        back = one(p, f"reshape({x}.shape)", f"reshape({', '.join(sizes)})", f"unflatten(0, {x}.shape[:2])")
        choices += [f"({flat} @ {flat}.mT @ {flat}).{back}"] * 3 * (x.rank == 4 and isinstance(x.sizes[1], int))
        choices += [f"{flat}.{one(p, 'tanh()', 'softmax(-1)' if rest else 'sin()')}.{back}"] * 5
    return "y = " + p.random.choice(choices)


@step(5)
def slices(p, x):
    dim = any_dim(p, x)
    n, k = f"{x}.size({dim})", p.random.randint(0, 3)
    rows = "torch.tensor([[0], [1]])"
    start, stop = (one(p, "", "", 1, 2, -1, -2, f"{n} // 2", f"{n} - 1", length(p, x)) for _ in range(2))
    index = one(p, f"{start}:{stop}", f"{start}:{stop}:2", 0, -1, f"{n} - 1", f"{n} // 2", [0, -1], rows)
    pair = [":"] * x.rank
    for d in x.inner:
        pair[d] = one(p, ":", ":", "1:", ":-1", 0, -1, "None, :", [0, 0])
    return "y = " + one(
        p, f"{x}[{at(dim, index)}]", f"{x}[{at(dim, index)}]", f"{x}[{', '.join(map(str, pair))}]",
        f"{x}.narrow({dim}, {one(p, 0, 1, -1, f'{n} // 2')}, {one(p, k, f'{n} - 1', f'{n} // 2')})",
        f"{x}.split([1, {n} - 1], {dim})[{k % 2}]", f"{x}.chunk(2, {dim})[0]", f"{x}.split(2, {dim})[0]",
        f"{x}.tensor_split({one(p, 2, 3, [1, 2])}, {dim})[{k % 2}]", f"{x}.unfold({dim}, {k + 1}, {one(p, 1, 2)})",
        f"{x}.index_select({dim}, torch.tensor([{k}, 0]))", f"{x}.select({dim}, {k - 1})",
    )  # fmt: skip


@step(3)
def repeat(p, x):
    dim, new = any_dim(p, x), p.random.randint(0, x.rank)
    sizes = [one(p, "-1", f"{x}.size({d})") for d in range(x.rank)]
    sizes.insert(new, str(one(p, 2, length(p, x))))
    times = [1 if n == B else one(p, 1, 1, 2) for n in x.sizes]
    choices = [f"{x}.unsqueeze({new}).expand({', '.join(sizes)}) * 1", f"{x}.repeat({one(p, times, [2, *times])})"]
    choices += [f"{x}.repeat_interleave(2, {dim})", f"{x}.sum({dim}, keepdim=True).expand_as({x}) * 1"]
    choices += [f"{x}.sum({dim}, keepdim=True).expand({x}.shape) * 1", f"{x}.tile({times})"]
    if B not in x.sizes[-2:]:
        choices += [f"{x}.{one(p, 'tril', 'triu')}({one(p, 0, 1, -1, length(p, x))})", f"{x}.diagonal(0, -2, -1)"]
    return "y = " + p.random.choice(choices)


def index_along(p, x, dim):
    """Positions that every item has, in a tensor whose other sizes are those of `x`."""
    size = x.sizes[dim]
    bound = min(size) if isinstance(size, tuple) else size
    return bound and p.packed(replaced(x.sizes, dim, one(p, 1, 2, size, p.lengths(3))), bound)


@step(3)
def gather_and_scatter(p, x):
    dim = any_dim(p, x)
    if not (index := index_along(p, x, dim)):
        return None
    if p.random.random() < 0.15:
        return f"y = {p.dense([9, 2])}[{index}]"
    if isinstance(index.sizes[dim], int) and p.random.random() < 0.3:
        index = p.dense(index.sizes, 1)
    source, dim = p.packed(index.sizes), spelled(p, x, dim)
    return "y = " + one(
        p, f"{x}.gather({dim}, {index})", f"{x}.take_along_dim({index}, {dim})", f"{x}.scatter({dim}, {index}, 0.5)",
        f"{x}.scatter_add({dim}, {index}, {source})",
        f"{x}.scatter_reduce({dim}, {index}, {source}, {one(p, 'amax', 'mean', 'prod')!r})",
    )  # fmt: skip


@step(4)
def join(p, x):
    dim = any_dim(p, x)
    parts = [x, p.packed(replaced(x.sizes, dim, one(p, 1, 2, p.lengths(3)))), p.packed(x.sizes)]
    if dim not in x.ragged:
        parts[2] = operand(p, x.sizes)
    parts = ", ".join(map(str, p.random.sample(parts[: one(p, 2, 3)], 2)))
    pads = [one(p, 0, 1, 2, -1, length(p, x)) * (n != B) or 0 for n in x.sizes[::-1] for _ in range(2)]
    pads = ", ".join(map(str, pads[: 2 * p.random.randint(1, x.rank)]))
    return "y = " + one(
        p, f"torch.cat([{parts}], {spelled(p, x, dim)})", f"torch.cat(({parts}, {x}), dim={dim})",
        f"torch.stack([{x}, {operand(p, x.sizes)}], {p.random.randint(-x.rank - 1, x.rank)})",
        f"F.pad({x}, ({pads}), value=0.5)", f"F.pad({x}, ({pads}), {one(p, 'reflect', 'replicate', 'circular')!r})",
    )  # fmt: skip


@step(5)
def product(p, x):
    if B in x.sizes[-2:]:
        return x.sizes[-1] != B and f"y = {x} @ {p.dense([x.sizes[-1], 2])}"
    *lead, rows, columns = x.sizes
    lead, new = one(p, lead, lead, [], [n if n == B else 1 for n in lead]), one(p, 1, 3, p.lengths(3), rows)
    if not (B in lead and isinstance(new, tuple)):
        right, left = operand(p, [*lead, columns, one(p, 1, 2)]), operand(p, [*lead, one(p, 1, 3), rows])
    else:
        right, left = p.packed([*lead, columns, new]), p.packed([*lead, new, rows])
    return "y = " + one(
        p, f"{x} @ {right}", f"torch.matmul({left}, {x})", f"{x} @ {x}.mT", f"{x}.mT @ {x}",
        f"{x} @ {p.dense([columns])}", f"{p.dense([rows])} @ {x}", f"({x} @ {x}.mT).softmax(-1) @ {x}",
    )  # fmt: skip


@step(3)
def einsum(p, x):
    sizes = dict(zip("abcdefg", [*x.sizes, 2, p.lengths(3)], strict=False))
    own, batch = list(sizes)[: x.rank], list(sizes)[x.batch]
    other = p.random.sample(list(sizes), p.random.randint(1, min(4, len(sizes))))
    other = other if batch in other else [letter for letter in other if letter != list(sizes)[-1]] or own[:1]
    result = [letter for letter in dict.fromkeys(own + other) if letter == batch or p.random.random() < 0.6]
    p.random.shuffle(result)
    theirs = [sizes[letter] for letter in other]
    terms = [("".join(own), x), ("".join(other), p.packed(theirs) if batch in other else p.dense(theirs))]
    (left, a), (right, b) = p.random.sample(terms, 2)
    return f"y = torch.einsum('{left},{right}->{''.join(result)}', {a}, {b})"


@step(4)
def attention(p, x):
    if B not in x.sizes[:-2] or x.sizes[-1] != 2:  # each width is a kernel to compile
        return B not in x.sizes[-2:] and f"y = {x} @ {p.dense([x.sizes[-1], 2])}"
    *lead, queries, width = x.sizes
    keys = one(p, queries, queries, p.lengths(4), 3)
    heads = one(p, lead, lead, [n if n == B else 1 for n in lead])
    key, value = (x if (heads, keys) == (lead, queries) else p.packed([*heads, keys, width]) for _ in range(2))
    pairs, band = [*lead, queries, keys], f"torch.ones(({x}.size(-2), {key}.size(-2)), dtype=torch.bool).tril()"
    option = one(p, "", "is_causal=True", "scale=0.3", band, f"{band}.triu(-1)", float, bool)
    if option in (float, bool):
        option = operand(p, [1 if p.random.random() < 0.3 else n for n in pairs][one(p, 0, -2) :], option)
    return f"y = F.scaled_dot_product_attention({x}, {key}, {value}, {option})"


@step(3)
def layer(p, x):
    if x.rank != 3 or x.batch == 2 or 2 in x.ragged:
        return None
    if x.sizes[2] != 2 or x.batch:
        return f"y = {x}.movedim({x.batch}, 0) @ {p.dense([x.sizes[2], 2])}"
    keys, state = p.packed([B, one(p, x.sizes[1], p.lengths(4)), 2]), p.dense([1, B, 2])
    masks = one(p, "", f"attn_mask={p.dense([x.sizes[1], keys.sizes[1]])}", f"key_padding_mask={keys}[..., 0]")
    return "y = " + one(
        p, f"layers.attention({x}, {keys}, {keys}, need_weights={one(p, True, False)}, {masks})[0]",
        f"layers.attention({x}, {keys}, {keys}, {masks})[1]", f"layers.lstm({x})[{one(p, '0', '1][0', '1][1')}]",
        f"layers.gru({x}, {state})[{one(p, 0, 1)}]",
    )  # fmt: skip


@step(2)
def tables(p, x):
    """Dense tensors that the program cuts or builds from sizes."""
    dim = p.random.choice(x.ragged)
    n, spread, table = f"{x}.size({dim})", ", None" * (x.rank - 1 - dim), p.dense([41, 41])
    last = f"{x}.movedim({dim}, -1)"
    return "y = " + one(
        p, f"{x} + {table}[0][:{n}{spread}]", f"{x} * torch.arange({n})[:{spread}]",
        f"{last} @ {table}[:{n}, :{n}] * {last}", f"{x} + {table}[0][torch.arange({n}){spread}]",
        f"{last}[..., None] * {last}[..., None, :] * torch.ones({n}, {n}).tril()",
        f"{x}.new_full(({x}.size({x.batch}),), {n})",
        f"{x}.movedim(({x.batch}, {dim}), (0, 1))[torch.arange({x}.size({x.batch})), -1]",
    )  # fmt: skip


@step(6)
def window(p, x):
    axes, channels = x.rank - 2, x.sizes[1]
    if x.batch or not 1 <= axes <= 2 or channels == 0:
        return None
    if not isinstance(channels, int):
        return f"y = {x}.movedim(-1, 1)"
    size, stride, pad, ceil = one(p, 1, 2, 3), one(p, 1, 2), one(p, 0, 1), one(p, True, False)
    taps, linear = [size] * axes, "linear" if axes == 1 else one(p, "bilinear", "bicubic")
    target = one(p, "size=3", "scale_factor=2", "scale_factor=1.5", f"size={x}.shape[2:]")
    return "y = " + one(
        p, f"F.conv{axes}d({x}, {p.dense([2, channels, *taps])}, {p.dense([2])}, {stride}, {pad}, {one(p, 1, 2)})",
        f"F.conv{axes}d({x}, {p.dense([channels, 1, *taps])}, padding='same', groups={channels})",
        f"F.conv_transpose{axes}d({x}, {p.dense([channels, 2, *taps])}, None, {stride}, {pad}, {stride - 1})",
        f"F.max_pool{axes}d({untied(p, x)}, {size}, {stride}, {pad}, ceil_mode={ceil})",
        f"F.avg_pool{axes}d({x}, {size}, {stride}, {pad}, {ceil}, {one(p, True, False)})",
        f"F.adaptive_{one(p, 'avg', 'max')}_pool{axes}d({untied(p, x)}, {size})",
        f"F.interpolate({x}, {target}, mode={one(p, 'nearest', 'nearest-exact', 'area')!r})",
        f"F.interpolate({x}, {target}, mode={linear!r}, align_corners={ceil})",
        f"F.group_norm({x}, {one(p, 1, channels)}, {p.dense([channels])}, eps=0.1)", f"F.instance_norm({x}, eps=0.1)",
        f"F.prelu({x} + 0.013, {p.dense([channels])})", f"F.avg_pool{axes}d({x}, {x}.shape[2:])",
        f"F.cross_entropy({x}, {operand(p, [B, *x.sizes[2:]], channels)}, reduction='none')",
    )  # fmt: skip


@step(7)
def in_place(p, x):
    if not p.is_writable(x):
        return f"y = {x}.clone()"
    dim, other, mask = any_dim(p, x), f"{broadcasting(p, x.sizes)}.clone()", broadcasting(p, x.sizes, bool)
    part = at(dim, one(p, 0, -1, "1:", ":-1", "::2", [0], f"{x}.size({dim}) // 2:"))
    index = index_along(p, x, dim)
    return one(
        p, f"{x}.add_({other})", f"{x} -= {other}", f"{x}.mul_(0.5)", f"{x}.masked_fill_({mask}, 0.3)",
        f"{x}.copy_({other})", f"{x}[{part}] = {one(p, 0.5, length(p, x))}", f"{x}[{part}] += 1",
        f"{x}[{part}] = {x}[{part}].sin()", f"{x}[{part}] = {p.packed(x.sizes)}[{part}]", f"{x}[{x} > 0.1] = 0.7",
        f"{x}[{x} > 0.1] *= 2", f"{x}[...] = {other}", f"{x}.add_({length(p, x)})", f"{x}.fill_({length(p, x)})",
        f"{x}.scatter_({dim}, {index}, 0.5)" if index else f"{x}.zero_()", f"F.leaky_relu({x}.add_(0.013), 0.1, True)",
        f"{x}.triu_(1)" if B not in x.sizes[-2:] else f"{x}.neg_()", f"{x}.masked_fill_({mask}, {length(p, x)})",
    )  # fmt: skip


@step(10)
def through_a_view(p, x):
    if not p.is_writable(x):
        return None
    dim = any_dim(p, x)
    n = f"{x}.size({dim})"
    view = one(
        p, f"{x}", f"{x}[{at(dim, one(p, 0, -1, '1:', ':-1', '::2', f'{n} // 2:', f'{n} - 1'))}]",
        f"{x}.narrow({dim}, {one(p, 0, 1)}, {one(p, 1, f'{n} - 1')})", f"{x}.select({dim}, 0)",
        f"{x}[{at(dim, '1:')}][{at(dim, one(p, 0, '::2'))}]", f"{x}.diagonal(0, {dim}, {any_dim(p, x)})",
        f"{x}[{at(dim, ':-1')}].transpose(0, -1)", f"{x}.unfold({dim}, 1, 2)", f"{x}[{at(dim, '1:')}].detach()",
    )  # fmt: skip
    return view + one(
        p, ".zero_()", ".add_(1)", ".mul_(0.5)", f".copy_({view}.clone().sin())", f".add_({view}.clone().cos())",
        "[...] = 0.3", ".clamp_(max=0.213)", f".copy_({view}.clone() * {n})",
    )  # fmt: skip


def made_from_a_size(p, n):
    """A vector with an entry for each of `n` positions, and a matrix for each pair."""
    table, double = p.dense([41, 41]), "dtype=torch.float64"
    vector = one(
        p, f"{table}[0][-{n}:]", f"{table}[:{n}, 1]", f"{table}[2:{n} + 2, 0]", f"torch.arange({n}, {double})",
        f"torch.linspace(0, 1, {n}, {double})", f"torch.hann_window({n}, {double})",
        f"torch.full(({n},), {n}, {double})",
        f"F.interpolate({table}[None, :1], size={n}, mode='linear')[0, 0]", f"torch.arange({n}, 0, -1).double()",
        f"{table}[3][torch.arange({n})]", f"{table}.narrow(0, 1, {n})[:, 0]", f"{table}[0, :1].repeat({n})",
        f"torch.ones({n}, {n}, {double}).tril().sum({one(p, 0, 1)})", f"({table}[:{n}, :2] @ {table}[:2, :3])[:, 1]",
        f"F.embedding(torch.arange({n}), {table})[..., 0]", f"{table}[:2 * {n}:2, 0]", f"{table}[0, 0].expand({n})",
    )  # fmt: skip
    for _ in range(p.random.randint(0, 2)):
        vector = one(
            p, "{}.flip(0)", "{}.softmax(0)", "{}.cumsum(0)", "{}.sin()", f"({{}} / {n})", "({0} - {0}.mean())",
            "{}.roll(1, 0)", "{}.view(-1, 1).t()[0]", "torch.cat([{0}[1:], {0}[:1]])", "{}.clone().mul_(2)",
            "torch.stack([{0}, -{0}], 1)[:, 1]", "F.normalize({}, dim=0, eps=0.1)", "({0} * {0}[-1])", "Cube.apply({})",
            "written({}.clone(), -1)", "written({}.clone(), slice(1, None))", "written({}.clone(), 0)",
            "F.pad({}, (1, 0))[:-1]", "torch.outer({0}, {0}).diagonal()", "F.layer_norm({0}, {0}.shape, eps=0.1)",
        ).format(vector)  # fmt: skip
    matrix = one(
        p, f"({vector}[:, None] - {vector})", f"torch.eye({n}, {double})", f"{table}[:{n}, -{n}:]",
        f"torch.outer({vector}, {vector}).triu(1)", f"{table}[:{n}, :{n}].softmax({one(p, 0, 1)})",
        f"torch.ones({n}, {n}, {double}).tril().flip(1)", f"torch.einsum('i,j->ji', {vector}, {vector}.cos())",
    )  # fmt: skip
    return vector, matrix


@step(12)
def with_a_size(p, x):
    """Numbers and dense tensors that stand for each item's own."""
    dim = p.random.choice(x.ragged)
    n, b, table = f"{x}.size({dim})", f"{x}.size({x.batch})", p.dense([41, 41])
    vector, matrix = made_from_a_size(p, n)
    last, pooled = f"{x}.movedim({dim}, -1)", f"{x}.sum({one(p, x.ragged, x.inner)})"
    rows = f"{x}.sum({x.inner})"
    number = one(
        p, f"(1.0 / {n})", f"{n} ** -0.5", f"({n} / 2)", f"math.ceil({n} / 2)", f"{table}[{n} - 1, 0]",
        f"{vector}.sum()", f"{vector}[-1]", f"torch.tensor({n})", f"{vector}.numel()", f"({n} * 0.5 + 1)",
        f"{matrix}.mean()", f"round({n} * 0.7)", f"torch.tensor([{n}, 2.0]).double().prod()",
    )  # fmt: skip
    return "y = " + one(
        p, f"{last} + {vector}", f"{vector} * {last}", f"{last}[..., None] * {matrix}", f"{last} @ {matrix}",
        f"{x} * {number}", f"{pooled} * {number}", f"{number} + {pooled}.tanh()", f"{pooled}[..., None] * {vector}",
        f"torch.add({x}, {x}, alpha=1 / {n})", f"torch.einsum('...t,ts->...s', {last}, {matrix})",
        f"F.linear({last}, {matrix})", f"torch.where({vector} > 0.313, {last}, 0.5)", f"{last} @ {vector}",
        f"torch.ones({b}, {n}).sum(1) * {rows}", f"{vector}.expand({b}, -1) * 1", f"{vector}[None].repeat({b}, 1)",
        f"torch.full(({b},), {n}) + {rows}", f"{rows}[:, None].expand(-1, {n}) * {vector}",
        f"{rows}.new_ones({b}, {n}, 2)",
        f"{last}[..., torch.arange({n}).flip(0)]", f"{last}.clone().add_({vector})", f"{rows}[:, None].repeat(1, {n})",
        f"torch.cat([{vector}.expand({b}, -1), {rows}[:, None]], 1)", f"torch.add({rows}, {rows}, alpha={n})",
        f"(torch.arange({n}) < {rows}[:, None] + 1.013).sum(1)", f"written({last}.clone(), ..., {vector})",
    )  # fmt: skip


@step(2)
def one_python_number(p, x):
    """These are refused unless the items agree."""
    n = length(p, x)
    return "y = " + one(
        p, f"{x} * (2 if {n} > {one(p, 0, 2, 8)} else 3)", f"{x} * len(range({n}))", f"{x} * min({n}, {one(p, 1, 9)})",
        f"{x} * math.log({n})", f"{x} * int({n})", f"{x} * ({n} == {n})", f"{x} * [1, 2, 3][{n} % 3]",
    )  # fmt: skip


@step(5)
def custom_function(p, x):
    dim = any_dim(p, x)
    return "y = " + one(
        p, f"Softmax.apply({x}, {dim})", f"Cube.apply({x})", f"Centre.apply({x}, {dim})", f"Mean.apply({x}, {dim})",
        f"Product.apply({x}, {p.packed(x.sizes)})", f"Reverse.apply({x}, {dim})", f"Cube.apply({x}[{at(dim, '1:')}])",
        f"checkpoint(lambda a: Softmax.apply(a, {dim}), {x}, use_reentrant=False)", f"scripted_mean({x}, {dim})",
        f"torch.tensor({x})", f"torch.as_tensor({x}, dtype=torch.float32).double() > 0.113",
    )  # fmt: skip
