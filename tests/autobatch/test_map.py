import collections
import dataclasses
import functools
import gc
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gapless as gl
from tests.mapped import BOTH_WAYS, MAY_WAIT, Reversed, assert_like_the_loop, sequences

pytestmark = MAY_WAIT
LENGTHS = [3, 6, 2, 5, 4]
SCALE = 1.0


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    def seen():
        return (
            threading.active_count(),
            nn.Module.__call__,
            nn.Module.__setattr__,
            torch.autograd.graph.saved_tensors_hooks.__exit__,
            torch.autograd.graph.saved_tensors_hooks.__enter__,
            gc.get_threshold(),
        )

    before = seen()
    yield
    assert seen() == before and not torch.overrides._get_current_function_mode_stack() and torch.is_grad_enabled()


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Linear(8, 8, dtype=torch.float64)

    def forward(self, left, right):
        gate, value = self.gates(torch.cat([left, right])).chunk(2)
        return gate.sigmoid() * value.tanh() * SCALE


def random_tree(leaves):
    if leaves == 1:
        return int(torch.randint(9, ()))
    left = int(torch.randint(1, leaves, ()))
    return random_tree(left), random_tree(leaves - left)


def height(tree):
    return 0 if isinstance(tree, int) else 1 + max(map(height, tree))


def test_trees_run_level_by_level_with_one_node_for_each_cell():
    cell, table, trees = Cell(), nn.Embedding(9, 4, dtype=torch.float64), [random_tree(n) for n in (1, 40, 7, 90, 12)]

    def encode(tree):
        return table(torch.tensor(tree)) if isinstance(tree, int) else cell(*map(encode, tree))

    report = assert_like_the_loop(encode, trees, parameters=[*cell.parameters(), table.weight])
    assert (report.calls, report.groups) == (2 * 150 - 5, max(map(height, trees)) + 1)
    assert "295 calls ran in" in str(report) and min(report.recording, report.scheduling, report.running) > 0


def test_containers_iterables_and_no_items():
    Pair, Box = collections.namedtuple("Pair", "a b"), dataclasses.make_dataclass("Box", ["x"])
    items = sequences(LENGTHS, 4)
    assert_like_the_loop(lambda x, n: {"k": Pair(x * n, [x, 3])}, items, range(9))
    assert_close(gl.map(lambda x: Box(x + 1), iter(items))[1].x, items[1] + 1)
    assert gl.map(torch.sin, []) == [] and gl.map(len, ["ab"]) == [2]
    with pytest.raises(TypeError, match="iterable"):
        gl.map(torch.sin)


def test_results_are_tensors_of_their_own():
    found = gl.map(lambda x: (y := x * 2, y[0]), items := sequences([3, 3], 4))
    found[0][0].add_(1)
    assert_close((found[0][1], found[1][0]), (items[0][0] * 2 + 1, items[1] * 2))
    assert found[1][0].untyped_storage().nbytes() == items[1].nbytes


def test_nested_maps_and_escaped_tensors():
    seen, items = [], sequences(LENGTHS, 4)

    def run(x):
        seen.append(x.exp())
        return torch.stack(gl.map(torch.sin, x * 2)).sum(0)

    assert_like_the_loop(run, items)
    assert_close(seen[:5], seen[5:])
    assert type(seen[0]) is torch.Tensor and seen[0].requires_grad


def test_reading_values_keeps_the_batching():
    layer = nn.Linear(4, 4, dtype=torch.float64)

    def run(x):
        state, read = x.mean(0), []
        for _ in range(len(x)):
            state = layer(state).tanh()
            read += [
                state.argmax().item(),
                state.tolist(),
                bool(state[0] > 0),
                float(state.detach()[1]),
                f"{state[2]:.2f}" == "",
            ]
        return state, read

    report = assert_like_the_loop(run, sequences([4] * 20, 4), parameters=layer.parameters(), interleave=True)
    assert report.groups == report.calls / 20 and not report.alone


def test_more_waiting_items_than_threads():
    assert gl.map(lambda x: int(x + 1), torch.arange(700), interleave=True) == list(range(1, 701))


@BOTH_WAYS
def test_grad_mode_and_autocast_are_each_items_own(interleave):
    layer = nn.Linear(4, 4)

    def run(x, n):
        with torch.set_grad_enabled(n % 2 == 0), torch.autocast("cpu", enabled=n % 3 == 0):
            first = layer(x)
            first.sum().item()
            second = layer(first)
        with torch.inference_mode():
            third = layer(x)
        return first, second, layer(x), third.sum().item()

    items = sequences(LENGTHS * 3, 4, dtype=torch.float32)
    assert_like_the_loop(
        run, items, range(15), parameters=layer.parameters(), interleave=interleave, rtol=0.05, atol=0.1
    )
    for context in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with context():
            found, expected = gl.map(layer, items, interleave=interleave), list(map(layer, items))
        assert_close(found, expected)
        assert found[0].requires_grad == expected[0].requires_grad


def through_a_view(x):
    y = x * 1
    row, before = y[0], y + 0
    y += 1
    row.mul_(3)
    return y, row, before


def pointwise(x):
    y = alias = x * 2
    y += 1
    return F.relu(y.mul_(x), inplace=True), alias


def into_a_buffer(x):
    out, total = torch.zeros(len(x), 4, dtype=x.dtype), torch.zeros((), dtype=x.dtype)
    early = out + x
    for n, row in enumerate(x):
        out[n] = row.sin()
        total += row.sum()
    return out, total, early


def through_numpy(x):
    array = np.zeros(4)
    before = x + torch.from_numpy(array)
    array += 1
    y = (x * 2).detach()
    y.numpy()[0] = 7
    return before, y + 1


def out_argument(x):
    y = x.detach() * 1
    torch.add(y, 1, out=y)
    return y, y.T.contiguous().zero_(), y.flatten()[:2].fill_(5)


@pytest.mark.parametrize("fn", [through_a_view, pointwise, into_a_buffer, through_numpy, out_argument])
@BOTH_WAYS
def test_in_place_ops(fn, interleave):
    report = assert_like_the_loop(fn, sequences(LENGTHS, 4), interleave=interleave)
    assert fn is not pointwise or not report.alone


@BOTH_WAYS
def test_shared_state_changes_in_order(interleave):
    def trial(mapper):
        torch.manual_seed(0)
        norm, layer, total, holder, count = nn.BatchNorm1d(4), nn.Linear(4, 4), torch.zeros(4), nn.Module(), 0
        holder.state, optimiser = torch.ones(4), torch.optim.SGD(layer.parameters(), 0.1)

        def run(x):
            seen = x + total
            total.mul_(0.5).add_(x.sum(0))
            holder.state = holder.state * x[0]
            loss = norm(layer(x) + layer.weight.T.sum(0)).exp().sum()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            return seen, loss.detach()

        def counted(x):
            nonlocal count
            count += 1 + int(x.sum() > 0)
            return count

        items = [torch.randn(n, 4) for n in LENGTHS]
        return (
            list(mapper(run, items)),
            list(mapper(counted, items)),
            total,
            holder.state,
            norm.state_dict(),
            layer.weight,
        )

    assert_close(trial(functools.partial(gl.map, interleave=interleave)), trial(map))


def test_a_change_that_comes_too_late_raises():
    total, holder, slots = torch.zeros(()), nn.Module(), torch.zeros(3)
    holder.last = None

    def tensor(x):
        (x + total).item()
        total.add_(x)

    def attribute(x):
        (x + 1).item()
        holder.last = x

    for fn in (tensor, attribute):
        with pytest.raises(RuntimeError, match=r"item 0 changes a .* that the items share"):
            gl.map(fn, torch.ones(3), interleave=True)
    gl.map(lambda n: slots.__setitem__(n, (torch.tensor(n) * 2).item()), range(3), interleave=True)
    assert slots.tolist() == [0, 2, 4]


class Counting(Cell):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, left, right):
        self.seen.append(len(self.seen))
        return super().forward(left, right) * len(self.seen)


class Branching(Cell):
    def forward(self, left, right):
        return super().forward(left, right) if left.sum() > 0 else right


class Writing(Cell):
    def forward(self, left, right):
        left += 1
        return right.view(2, 2)


def test_modules_keep_their_python():
    items = sequences([2] * 9, 4)
    for cell in (Branching(), Writing()):

        def run(x, cell=cell):
            left, right = x[0] * 1, x[1] * 1
            out = cell(left, right)
            right.zero_()
            return out, left

        assert_like_the_loop(run, items, parameters=cell.parameters())
    counting = Counting()
    found = gl.map(lambda x: counting(*x), items)
    counting.seen.clear()
    assert_close(found, [counting(*x) for x in items])


def test_modules_see_changes_between_calls(monkeypatch):
    cell, dropout = Cell(), nn.Dropout(1.0)

    def run(x, n):
        monkeypatch.setitem(globals(), "SCALE", float(n // 2))
        return cell(y := x[0] * 1, y), cell(x[1] * 1, y), dropout.train(n % 4 == 0)(x * 1)

    assert_like_the_loop(run, sequences([2] * 7, 4), range(7), parameters=cell.parameters())


@BOTH_WAYS
def test_hooks_run_for_each_item(interleave):
    cell, shapes, grads = Cell(), [], []
    cell.gates.register_forward_hook(lambda module, inputs, out: shapes.append(out.shape) or out * 2)
    cell.gates.register_full_backward_hook(lambda module, inputs, outputs: grads.append(outputs[0]))

    def run(x):
        y = x * 2
        y.register_hook(lambda grad: grad * len(grad))
        return cell(y[0], y[1])

    assert_like_the_loop(run, sequences(LENGTHS, 4), parameters=cell.parameters(), interleave=interleave)
    assert shapes == [(8,)] * 10 and [grad.shape for grad in grads] == [(8,)] * 10
    with pytest.raises(RuntimeError, match="before anything uses it"):
        gl.map(lambda x: ((y := x * 2) + 1, y.retain_grad()), sequences(LENGTHS, 4))


@BOTH_WAYS
def test_custom_functions_checkpoints_and_inner_gradients(interleave):
    cell = Cell()

    def run(x):
        y = checkpoint(cell, Reversed.apply(x[0] + 1), x[1].sin(), use_reentrant=False)
        return y, torch.autograd.grad(y.square().sum(), x, create_graph=True)

    report = assert_like_the_loop(run, sequences(LENGTHS, 4), parameters=cell.parameters(), interleave=interleave)
    assert report.alone["Reversed", "it is a custom autograd function"] == 5


def test_a_long_chain_has_a_linear_backward_pass():
    def largest_total(steps):
        x = torch.ones(steps, 4, requires_grad=True)

        def run(x):
            state = torch.zeros(4)
            for row in x * 2:
                state = state + row
            return state.sum()

        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            sum(gl.map(run, [x, x[1:]])).backward()
        assert x.grad[1:].eq(4).all()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert largest_total(1200) < 12 * largest_total(120)


@BOTH_WAYS
def test_errors_name_the_item_and_the_line(interleave):
    table, escaped = nn.Embedding(5, 4), []

    def fails_at_once(x):
        escaped.append(x + 1)
        (x * 2).sum().item()
        return x * 2 @ torch.ones(3)

    def fails_later(ids):
        return table(ids + 1)

    with pytest.raises(RuntimeError) as caught:
        gl.map(fails_at_once, [torch.ones(n) for n in (3, 3, 4, 3)], interleave=interleave)
    assert "item 2" in caught.value.__notes__[0] and any(e.name == "fails_at_once" for e in caught.traceback)
    assert escaped[1].tolist() == [2, 2, 2]
    with pytest.raises(IndexError) as caught:
        gl.map(fails_later, [torch.tensor(ids) for ids in ([1], [2, 0], [3, 4, 0], [1, 1])], interleave=interleave)
    assert "item 2" in caught.value.__notes__[0]
    assert f"line {fails_later.__code__.co_firstlineno + 1}, in fails_later" in caught.value.__notes__[0]


@BOTH_WAYS
def test_ctrl_c_stops_every_item(interleave):
    unwound = []

    def spin():
        """In a function of its own, since Python 3.13 can skip a `finally` if a loop inside it is interrupted."""
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            pass

    def run(n):
        try:
            (torch.tensor(n) + 1).item()
            signal.raise_signal(signal.SIGINT)  # on this thread, which is the harder case
            spin()
            raise AssertionError("the item was not interrupted")
        finally:
            unwound.append(n)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt):
        gl.map(run, range(4), interleave=interleave)
    signal.signal(signal.SIGINT, before)
    assert unwound == ([0, 1, 2, 3] if interleave else [0])


def test_under_a_function_transform():
    x = torch.randn(3, 4)
    assert_close(torch.func.grad(lambda x: sum(gl.map(lambda row: row.square().sum(), x)))(x), 2 * x)


class Sized(nn.Module):
    def forward(self, x):
        return x * 2 if x.size(0) % 2 else x.sin() / len(x)


class Wrapping(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x + 1).T.flatten(), torch.zeros_like(x).sum() if self.training else None


class Flattening(nn.Module):
    def forward(self, x):
        return x.T.flatten(), x.squeeze().sum(0)


@pytest.mark.parametrize("module", [Sized(), Wrapping(Sized()).eval(), Wrapping(nn.Tanh()), Flattening()], ids=repr)
def test_what_a_module_did_for_one_size_is_not_assumed_for_another(module):
    def run(x):
        out = module(y := x * 1)
        y.add_(1)
        return out[0] * 1

    with torch.no_grad():
        assert_like_the_loop(run, sequences([3, 3, 2, 1, 4, 1, 5], 4))


class Starting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("start", torch.ones(4))

    def forward(self, x):
        return x * 2 + self.start


def test_a_modules_inputs_are_not_taken_for_its_constants():
    module = Starting()
    assert_like_the_loop(module, [torch.from_numpy(np.full(4, n, dtype=np.float32)) for n in range(3)])
    assert_like_the_loop(module, [module.start, torch.zeros(4), torch.full((4,), 3.0)])


@BOTH_WAYS
def test_a_buffer_that_is_read_and_written_in_turn(interleave):
    def run(x):
        states = torch.zeros(len(x) + 1, 4, dtype=x.dtype)
        for n, row in enumerate(x):
            last = states[n]
            states[n + 1] = last + row.sin()
        first = states[0]
        states[0] = 5
        return states, first + 1

    assert_like_the_loop(run, sequences(LENGTHS * 4, 4), interleave=interleave)


def test_a_view_taken_without_gradients_has_none():
    def run(x):
        with torch.no_grad():
            views = x[0], x.T, x[1].t()
        return x * views[0] + views[1].T * views[2]

    assert_like_the_loop(run, sequences(LENGTHS, 4))


def test_a_first_state_without_gradients_leaves_the_cell_whole():
    cell = nn.GRUCell(4, 4).double()

    def run(x):
        return functools.reduce(lambda state, row: cell(row, state), x, torch.zeros(4, dtype=x.dtype))

    assert assert_like_the_loop(run, sequences(LENGTHS, 4), parameters=cell.parameters()).calls == 2 * sum(LENGTHS)


def test_results_keep_the_values_from_before_a_write():
    def run(x):
        state = torch.ones(2, 4, dtype=x.dtype).mul_(x[0])
        copies, row = (state.clone(), state.clone()), state[0]
        row.sum().item()
        later = row + 1
        state.detach().zero_()
        return copies, later

    with torch.no_grad():
        assert_like_the_loop(run, sequences(LENGTHS, 4))
    found, expected = gl.map(run, items := sequences(LENGTHS, 4)), list(map(run, items))
    assert_close(found, expected)


def test_inputs_may_be_marked_for_gradients_inside():
    def run(x):
        return torch.autograd.grad(x.requires_grad_().sin().sum(), x)[0]

    items, report = [torch.randn(4) for _ in range(6)], gl.MapReport()
    assert_close(gl.map(run, items, interleave=True, report=report), [x.detach().cos() for x in items])
    assert report.groups == 2


def _pick_rows(x):
    """Each step takes one row of a long table, and rows of the results of two earlier steps."""
    table, states = x.tanh(), [x[0], x[-1]]
    for row in table:
        states.append((row * states[-1] + states[len(states) // 2]).sin())
    return states[-1].square().sum()


def test_gathered_rows_have_gradients_of_any_order_in_repeated_and_partial_passes():
    items = [torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (4, 9, 2, 6)]
    found = []
    for mapper in (gl.map, map):
        losses = list(mapper(_pick_rows, items))
        partial = torch.autograd.grad(losses[1], items[1], retain_graph=True)
        batched = torch.autograd.grad(torch.stack(losses), items, torch.eye(4).double(), True, is_grads_batched=True)
        first = torch.autograd.grad(sum(losses), items, create_graph=True)
        found.append([partial, batched, first, torch.autograd.grad(sum(x.square().sum() for x in first), items)])
    assert_close(*found)


def test_like_calls_on_two_ragged_batches_run_on_each_where_it_is():
    layers = [nn.Linear(4, 4).double() for _ in range(2)]
    items = [torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in range(1, 10)]

    def fn(x):
        a, b = (layer(x).unflatten(1, (2, 2)).sin() for layer in layers)
        return (a * b).sum()

    results = gl.map(fn, items), list(map(fn, items))
    assert_close(*results)
    assert_close(*(torch.autograd.grad(sum(each), items) for each in results))


@pytest.mark.parametrize("count", [2, 5, 64, 65])
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_a_wide_layer_on_few_tokens(count, bias):
    layer, items = nn.Linear(301, 170, bias), list(torch.randn(301, count).T)
    assert_close(gl.map(layer, items), list(map(layer, items)))


def test_views_taken_without_gradients_whose_base_then_changes():
    def run(x):
        y = x * 2
        with torch.no_grad():
            last = y[-1]
        y.t()[0].add_(1)
        with torch.no_grad():
            return last.sin(), y

    assert_like_the_loop(run, sequences(LENGTHS, 4))


def test_a_lone_call_takes_its_row_of_a_large_batch_without_the_others():
    def run(number, x):
        y = x.tanh()
        return y.cos().sum() if number == 7 else x.sum()

    xs = [torch.randn(4, dtype=torch.float64, requires_grad=True) for _ in range(200)]
    with torch.profiler.profile() as profile:
        grads = torch.autograd.grad(gl.map(run, range(200), xs)[7], xs[7])
    assert_close(grads, torch.autograd.grad(run(7, xs[7]), xs[7]))
    assert sum(event.name == "aten::zeros" for event in profile.events()) < 250  # the sums' rows, not tanh's too
