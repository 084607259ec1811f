"""Writes a random function of one example. Each statement is tried on the items, and kept if they can all run it.

In a template, `$s` is a scalar, `$v` a vector of features, `$m` a sequence of them, `$t` any float tensor and `$i` a
sequence of ids. `$T` repeats the last `$t`, and likewise `$M` and `$V`. `<a|b>` is a choice.
"""

import re
import textwrap

import torch

WIDTH = 4
INVALID = (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError)

VECTORS = """
$v <+|-|*> <$v|$s|net.b|0.5|k>
$v.<tanh()|sin()|softmax(0)|flip(0)|cumsum(-1)|clone()|roll(1)>
<net.linear|net.norm|net.mlp|Square.apply>($v)
<net.W @ $v|$v @ net.W|$v @ net.W.T|F.linear($v, net.W * 2, $v)>
$m.<sum(0)|mean(0)|amax(0)|logsumexp(0)|max(0).values|sum(dim=-2)>
$m[<0|-1|k|len($M) // 2|ids[0] % len($M)>]
net.words(<ids[0]|torch.tensor(k)|$i>).reshape(-1, 4).sum(0)
net.words.weight[<k|ids[-1]>]
<net.gru($v, $v)|net.cell($v, ($v, $v))[1]>
($m @ $v).softmax(0) @ $M
torch.cat([$v[:2], $v[2:]])
<torch.zeros(4).double()|$v.new_ones(4)|net.b|net.b * 2|torch.full_like($v, k)|state + 0|net.W[k]>
""".strip().splitlines()

EXPRESSIONS = """
$t.<tanh()|sigmoid()|sin()|neg()|clone()|detach()|contiguous()|double()|data|square()|clamp(-0.4, 0.7)>
$t <+|-|*> <$t|$s|$T|$v|2|k|0.5|len($T)|$T.numel()|net.b|($T > 0.1)|torch.tensor(0.5)>
<1 - $t|$t / (k + 1)|2 / ($t * $T + 1)|(k + 1) ** $t.tanh()|torch.add($t, $T, alpha=k)|torch.lerp($t, $T * 2, $s)>
<torch.where($t > 0.1, $T, <0.5|$s|$t>)|$t.masked_fill($T > 0.1, <k|$s>)|torch.max($t, $t + 0.013)|F.gelu($t)>
$t.<sum|mean|amax|logsumexp|var>(<0|-1|(0, -1)|[-1]>, keepdim=<True|False>)
$t.<sum()|mean()|max()|min()|norm()|prod()|sum(dtype=torch.float64)|median()|var(unbiased=False)>
$t.<softmax|log_softmax|cumsum|cumprod|flip|squeeze|unsqueeze>(<0|-1|1>)
($t + torch.rand_like($T) * 0).<max(0)|min(-1)|sort(dim=0, stable=True)|topk(1)|cummax(0)>[0]
($t > 0.1).<sum()|any()|all(0)|long().argmax()|long().argmax(-1)|cumsum(0)|double()|nonzero()|count_nonzero()>
$t.<t()|T|mT|transpose(0, -1)|permute(1, 0)|movedim(0, -1)|diagonal()|tril()|triu(k)|squeeze()|unfold(0, 2, 1)>
$t.<reshape|view>(<-1|-1, 2|2, -1|1, -1|len($T), -1|-1, len($T)|-1, 2, 2|$T.shape|-1, 4>)
$t.<flatten()|unflatten(-1, (2, 2))|view_as($T)|expand(2, *$T.shape)|repeat(2, 1)|repeat_interleave(2, 0)>
$t[<0|-1|k|1:|:-1|:k|k:|::2|None|...|:, 0|:, 1:|..., :2|..., None|0, -1|-2:|:, k|[0, 0]|1:, None|$T > 0.1>]
$t.<chunk(2, <0|-1>)|split(<1|2>, <0|-1>)|unbind(<0|-1>)|tensor_split(2)>[<0|-1>]
$t.<narrow(0, <0|-1|k>, 1)|select(<0|-1>, <0|-1>)|index_select(0, $i % len($T))|roll(k, 0)|diff(dim=0)>
<$m[$i % len($M)]|$m.gather(1, $i[:, None] % 4)|$m[torch.arange(len($M)), ids % 4]|$m[ids > 2]|net.W[$i % 4]>
torch.<cat|stack>([$t, <$t|$T|$T * 2>], <0|-1>)
<torch.cat([$m, $v[None], $m])|torch.stack([$v, $v, net.b])|torch.stack(list($m))|F.pad($t, (1, k))>
<$t @ $t|$m @ $m.T|$m.T @ $M|$t @ net.W|net.W @ $t|$m @ $v|$v @ $v|torch.outer($v, $v)|torch.addmm($v, $m, net.W)>
torch.einsum(<'ld,md->lm', $m, $m|'ld,d->l', $m, $v|'ld,de->el', $m, net.W|'ld,ld->', $m, $M|'...d,d', $t, $v>)
<net.linear|net.norm|net.mlp|Square.apply|F.normalize|F.glu>($t)
<net.words($i)|F.one_hot($i, 8).double()|$i.flip(0)|$i[1:]|($i + k) % 8|$i * 0.5|$m + net.words.weight[:len($M)]>
<net.conv($m.T)|net.conv($m.T[None])[0]|F.avg_pool1d($m.T, 2, 1, 1)|F.max_pool1d($m.T, len($M))>.T
<net.lstm($m)[0]|net.lstm($m[:, None])[1][1][0]|net.lstm($m, ($v[None], $v[None]))[1][0]|net.gru($m, $M)>
<net.layer($m)|net.attention($m, $m, $M)[<0|1>]|net.attention($v[None], $m, $M, need_weights=False)[0]>
F.scaled_dot_product_attention($m[None], $m[None], $M[None], is_causal=<True|False>)[0]
F.cross_entropy(<$m, ids % 4|$v, ids[0] % 4|$m, $M.softmax(1)>, reduction=<'mean'|'sum'|'none'>)
F.<mse_loss|smooth_l1_loss|binary_cross_entropy_with_logits>($t, $T.sin(), reduction=<'mean'|'sum'|'none'>)
<$t * $s.item()|torch.tensor($t.tolist(), dtype=torch.float64)|$t[:int(ids[0])]|$t * float($s > 0.1)>
<torch.zeros_like($t)|$t.new_full($T.shape, k)|torch.arange(len($t)).double()|torch.ones(k, 4).double()>
<torch.einsum('ld,ld->d', $m, <$m|net.W>)|torch.einsum('ld,l->d', $m, $t)|F.cosine_similarity($m, $m + 0.013, -1)>
F.scaled_dot_product_attention($m, $m, $M, <$t|$t > 0.1|$M.sum(1)|ids[:, None] > 2|$m.sum(1, keepdim=True)>)
net.attention($m, $m, $M, key_padding_mask=$M.sum(1), <need_weights=False|average_attn_weights=False>)[0]
<$t.T[:k].T|$t[:, None] * $t|$t[None, :, None]|$t.T @ $t|$m.sum(1)|$m[:1]|$m[:k + 1]|net.W[:, :len($m)]|$m[-1:]>
<$t.gather(0, torch.zeros_like($t).long())|$t.scatter_add(0, torch.zeros_like($T).long(), $T)|$t.take(ids[:1] % 2)>
<F.layer_norm($t, $T.shape[-1:], eps=0.1)|F.linear($t, $t)|F.embedding(ids % len($m), $M)|$t.sum(0).expand_as($T)>
<torch.broadcast_tensors($t, $t)|torch.meshgrid($v, $m[:, 0], indexing='ij')|torch.atleast_2d($t, $s)>[<0|1>] * 1
<(ids * $s).sum()|ids / 2 * $s.detach()|(ids - k).abs().max()|ids.sort(stable=True)[1]|ids.unique()|ids[:, None] == ids>
torch.autograd.grad(($t * net.b).sin().sum(), net.b, create_graph=<True|False>)[0]
<square($t)|scripted($t)|torch.func.vmap(torch.sin)($t)|torch.func.grad(lambda y: y.sin().sum())($t)>
torch.func.functional_call(net.mlp, {'2.bias': $v}, $t)
<sum(row * n for n, row in enumerate($m))|torch.stack(each(lambda row: row.sin() * $s, $m))>
""".strip().splitlines()

WRITES = """
$t.<add_|sub_|copy_|mul_>(<$t.clone()|$s.clone()|net.b|$T.sin()>)
$t <+=|-=|*=> <1|k|0.5|$s.clone()|$v.clone()>
$t.<neg_()|zero_()|fill_(k)|clamp_(-0.4, 0.7)|masked_fill_($T > 0.1, 0.5)|tanh_()|cumsum_(0)|tril_()>
$t[<0|-1|k|1:|:k|...|:, 0|::2|$T > 0.1|[0]>] <=|+=|*=> <0.5|k|$s.clone()|$v.clone()>
<$t[0]|$t[1:]|$t.T|$t.view(-1)|$t.detach()|$t.data|$t[..., :2]>.<add_(1)|mul_(0.5)|zero_()>
<F.leaky_relu($t.add_(0.013), 0.1, inplace=True)|torch.add($t.detach(), 1, out=$T.detach())>
$t.<unsqueeze_(0)|t_()|squeeze_()|detach_()|index_add_(0, ids % len($T), x.sin())>
<state.add_($v.detach())|state.mul_(0.5)|state[k] = k>
""".strip().splitlines()

# State that the items share. Only functions that run in order have these.
SHARED = """
stats["count"] += ($t > 0.1).sum().item()
stats["count"] = stats["count"] * 2 % 7 + int($s > 0.013)
stats["total"] = stats["total"] * 0.5 + $v
stats["total"] += $v.detach()
log.append(<$t|$s.item()|number>)
h = $v * <stats["count"]|len(log)|stats["total"]|next(counter)>
h = hooked($v) * float($s > 0.1) + seen["output"]
h = seen["output"] + hooked($v)
""".strip().splitlines()

HOOKS = """
h = $v * 1; h.requires_grad and h.register_hook(lambda grad: <grad * 2|fired.append(number)|grad.flip(0)>)
h = <watched|doubled>($v)
x = <watched|doubled>($m)
""".strip().splitlines()

SEEDS = ["torch.manual_seed(<0|k|number>); random.seed(<0|number>)"]
DRAWS = """
<F.dropout($t, <0.3|0.5>)|torch.dropout($t, 0.2, True)|F.dropout($t * 1, inplace=True)|F.alpha_dropout($t, 0.3, True)>
<$t + torch.rand_like($T)|$v * torch.randn(4).double()|$t * random.random()|($t * 1).detach().uniform_()>
<torch.bernoulli($t.detach().sigmoid().nan_to_num())|torch.normal($t, 1.0)|F.rrelu($t, training=True)>
<torch.multinomial($v.nan_to_num().softmax(0), 2)|F.gumbel_softmax($t)|F.dropout1d($m)|$m[torch.randperm(len($M))]>
<noisy.layer($m)|noisy.attention($m, $m, $M)[<0|1>]|noisy.lstm($m)[0]|noisy.mlp($t)>
noisy.attention($m, $M, $M, attn_mask=$M @ $M.T, need_weights=<True|False>)[0]
F.scaled_dot_product_attention($m[None], $m[None], $M[None], dropout_p=0.3, is_causal=<True|False>)[0]
F.scaled_dot_product_attention($m, $m, $M, <None|ids[:, None] > 2|$M.sum(1)>, 0.4)
""".strip().splitlines()

# These fail for some items only, some at once and some when they run.
FAILURES = """
if <number|k|int(ids.sum())> % 3 == 2: raise KeyError(number)
h = net.words(<ids + k|ids * k>).sum(0)
h = net.W[ids[:1] + k].sum(0)
if $s > 0.5: h = h @ x
""".strip().splitlines()

CONDITIONS = ["$t.sum() > 0.013", "$s.item() < 0.013", "k % 2", "len($t) > 2", "ids.sum() % 2", "($t > 0.5).any()"]
LOOPS = ["for _ in range(<2|k|len(ids)|int(ids.sum()) % 3>):", "for h in $m:", "for h in $m.unbind():"]
CONTEXTS = ["with torch.no_grad():", "with torch.set_grad_enabled(k > 1):"]
CHOICE = re.compile(r"<(?! )((?: > |->|[^<>])*)(?<![ -])>")
KINDS = {
    "s": lambda x: x.dtype == torch.float64 and not x.dim(),
    "v": lambda x: x.dtype == torch.float64 and x.shape == (WIDTH,),
    "m": lambda x: x.dtype == torch.float64 and x.shape[1:] == (WIDTH,),
    "t": lambda x: x.dtype == torch.float64 and x.numel() < 200,
    "i": lambda x: x.dtype == torch.int64 and x.dim() == 1,
}
STAND_INS = {"s": "x.sum()", "v": "x.sum(0)", "m": "x", "t": "x", "i": "ids"}


class Writer:
    """`scopes` holds each item's names, and `definitions` the classes and functions that the lines call."""

    def __init__(self, random, scopes, names, definitions, is_in_order=True):
        self.random, self.scopes, self.names, self.definitions = random, scopes, names, definitions
        self.lines, self._last, self._is_in_order, self._is_seeded = [], {}, is_in_order, False

    def _variable(self, match):
        kind = match[1].lower()
        if match[1] == kind or kind not in self._last:
            fitting = [name for name in self.names if all(KINDS[kind](scope[name]) for scope in self.scopes)]
            self._last[kind] = self.random.choice(fitting + fitting[-2:] * 2) if fitting else STAND_INS[kind]
        return self._last[kind]

    def fill(self, templates):
        text, count = self.random.choice(templates), 1
        while count:
            text, count = CHOICE.subn(lambda m: self.random.choice(m[1].split("|")), text)
        return re.sub(r"\$(\w)", self._variable, text)

    def keep(self, statement, name=None):
        code = compile(statement, "<trial>", "exec")
        try:
            for scope in self.scopes:
                exec(code, scope)
        except INVALID:
            return
        if name is None or all(isinstance(scope.get(name), torch.Tensor) for scope in self.scopes):
            self.lines.append(statement)
            self.names += [name] * bool(name)

    def assign(self, expression):
        name = f"y{len(self.names)}"
        self.keep(f"{name} = {expression}", name)

    def expression(self):
        self.assign(self.fill(VECTORS if self.random.random() < 0.25 else EXPRESSIONS))

    def write(self):
        self.keep(self.fill(WRITES))

    def escape(self):
        self.keep(self.fill(["kept[number] = $t"]))

    def shared(self):
        self.keep(self.fill(SHARED))

    def hook(self):
        self.keep(self.fill(HOOKS))

    def seed(self):
        self.keep(self.fill(SEEDS))
        self._is_seeded = True

    def draw(self):
        """Items that interleave get the loop's numbers only from a seed of their own."""
        if not self._is_in_order and not self._is_seeded:
            self.seed()
        self.assign(self.fill(DRAWS))

    def _block(self, depth):
        """It changes only names that exist, so that they are there whichever way an item goes."""
        head, is_branch = self.random.choice([(CONDITIONS, True), (LOOPS, False), (CONTEXTS, False)])
        text = f"if {self.fill(head)}:\n" if is_branch else f"{self.fill(head)}\n"
        return text + self._body(depth) + (f"\nelse:\n{self._body(depth)}" if is_branch else "")

    def _body(self, depth):
        def line():
            draw = self.random.random()
            if draw < 0.15 and depth:
                return self._block(depth - 1)
            if draw < 0.45:
                return self.fill(WRITES)
            return f"h = {self.fill(VECTORS)}" if draw < 0.8 else f"x = {self.fill(['x + $v', 'net.mlp(x)', '$m'])}"

        return textwrap.indent("\n".join(line() for _ in range(self.random.randint(1, 2))), "    ")

    def block(self):
        self.keep(self._block(1))

    def module(self):
        """A module with a random `forward`, called once or twice."""
        arguments, name = self.fill(["$m, $v, ids, k"]), f"Net{len(self.definitions)}"
        scopes = [scope | dict(zip("xh", eval(arguments, scope), strict=False)) for scope in self.scopes]
        inner = Writer(self.random, scopes, ["ids", "h", "x"], self.definitions)
        for _ in range(self.random.randint(1, 4)):
            inner.write() if self.random.random() < 0.2 else inner.expression()
        body = textwrap.indent("\n".join([*inner.lines, f"return {inner.fill(['$t, $t', '$t, None'])}"]), " " * 8)
        self._define(f"class {name}(Net):\n    def forward(net, x, h, ids, k):\n{body}\n{name.lower()} = {name}(net)")
        for _ in range(self.random.randint(1, 2)):
            self.assign(f"{name.lower()}({arguments})[{self.random.choice([0, 0, 1])}]")
            arguments = self.fill(["$m, $v, ids, <k|1>"])

    def recursion(self):
        name, leaf = f"walk{len(self.definitions)}", self.fill(["<net.words(torch.tensor(tree))|h * tree|h|net.W[0]>"])
        inner = self.fill(["<net.gru(a, b)|net.mlp(a) + b|a if a.sum() > b.sum() + 0.013 else b|a.clone().add_(b)>"])
        self._define(
            f"def {name}(tree, h):\n    if isinstance(tree, int):\n        return {leaf}\n"
            f"    a, b = {name}(tree[0], h), {name}(tree[1], h)\n    return {inner}"
        )
        self.assign(self.fill([f"{name}(tree, $v)"]))

    def _define(self, source):
        self.definitions.append(source)
        for scope in self.scopes:
            exec(source, scope)

    def _failure(self):
        return self.fill([self.random.choice(FAILURES).replace("$s", "h.sum()")])

    def function(self):
        """The source of the definitions and of `fn`."""
        wanted = self.random.randint(2, 8)
        kinds = (
            [self.expression] * 12 + [self.write] * 4 + [self.block, self.module] * 3 + [self.recursion, self.escape]
        )
        kinds += [self.hook, self.hook, self.seed, self.draw, self.draw, self.draw]
        if self._is_in_order:
            kinds += [self.shared] * 6
        for _ in range(4 * wanted):
            if len(self.lines) < wanted:
                self.random.choice(kinds)()
        if self.random.random() < 0.1:
            for _ in range(2):
                self.lines.insert(self.random.randint(0, len(self.lines)), self._failure())
        others = self.random.sample(self.names, self.random.randint(1, len(self.names)))
        result = self.random.choice(["{0}, {1}", "[{0}, ({1},)]", "dict(a={0}, b=[{1}], k=k)"])
        body = "\n".join([*self.lines, "return " + result.format(self.names[-1], ", ".join(others))])
        head = "def fn(number, x, h, ids, k, tree):\n"
        return "\n".join([*self.definitions, head + textwrap.indent(body, "    ")])
