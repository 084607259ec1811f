"""Targets, the disk cache and threads."""

import gc
import os
import platform
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import gapless as gl
from gapless.jit import cache, compiler, current_target, described_kernel, kernel, runnable_targets, target
from gapless.kernels.attention.cpu import attention_backward, attention_forward
from gapless.kernels.attention.plan import Variant
from tests.oracle import run_python


def fresh_kernel_result():
    @kernel
    def answer(k):
        out = k.pointer("out", torch.int64)
        with k.tasks() as task:
            out[task] = task * 3

    out = torch.zeros(3, dtype=torch.int64)
    answer().launch(3, 0, out=out)
    return out.tolist()


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """An empty cache, and a list that grows by one with each compilation."""
    monkeypatch.setenv("GAPLESS_CACHE", str(tmp_path / "cache"))
    calls, real = [], compiler._optimised
    monkeypatch.setattr(compiler, "_optimised", lambda *args: calls.append(1) or real(*args))
    return calls


def test_a_cached_kernel_is_not_compiled_again(compiles):
    assert fresh_kernel_result() == fresh_kernel_result() == [0, 3, 6]
    assert len(compiles) == 1 and len(list(cache.cache_folder().iterdir())) == 1


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:100], lambda b: b[:-9] + b"\1" + b[-8:], lambda b: b"junk"]
)
def test_a_damaged_entry_costs_one_recompile(compiles, damage):
    fresh_kernel_result()
    (entry,) = cache.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert fresh_kernel_result() == fresh_kernel_result() == [0, 3, 6] and len(compiles) == 2


def test_a_cache_that_cannot_be_written_costs_only_recompiles(compiles):
    cache.cache_folder().write_text("a file where the folder should be")
    assert fresh_kernel_result() == fresh_kernel_result() == [0, 3, 6] and len(compiles) == 2


def test_a_described_kernel_comes_from_the_cache_without_its_ir(compiles):
    written = []

    def fill(k, number):
        written.append(number)
        k.pointer("out", torch.int64)[0] = k.integer("extra") + number

    out = torch.zeros(1, dtype=torch.int64)
    for number in (5, 5, 6):
        described_kernel(fill)(number).launch(1, 0, out=out, extra=1)
        assert out.item() == number + 1
    assert written == [5, 6] and len(compiles) == 2


@pytest.mark.parametrize("collects", [True, False])
def test_a_build_pauses_the_collector_and_leaves_it_as_it_was(request, collects):
    @kernel
    def faulty(k):
        raise LookupError(f"collects: {gc.isenabled()}")

    request.addfinalizer(gc.enable)
    (gc.enable if collects else gc.disable)()
    with pytest.raises(LookupError, match="collects: False"):
        faulty()
    assert gc.isenabled() == collects


def test_an_entry_under_another_name_is_refused(compiles):
    cache.write("a", b"code")
    os.rename(cache.cache_folder() / "a.kernel", cache.cache_folder() / "b.kernel")
    assert cache.read("b") is None


def test_gapless_cpu_lowers_the_target_and_refuses_to_raise_it(monkeypatch):
    choose = current_target.__wrapped__
    for name in runnable_targets():
        monkeypatch.setenv("GAPLESS_CPU", name)
        assert choose().name == name
    for name in ("sse9", "neon" if platform.machine() == "x86_64" else "avx2"):
        monkeypatch.setenv("GAPLESS_CPU", name)
        with pytest.raises(ValueError, match=f"{name}.*generic"):
            choose()


@pytest.mark.parametrize(
    ("name", "triple", "fma"),
    [
        ("avx2", "x86_64-linux-gnu", r"vfmadd\w+ps.*ymm"),
        ("avx512", "x86_64-linux-gnu", r"vfmadd\w+ps.*zmm"),
        ("neon", "aarch64-linux-gnu", r"fmla\s+v\d+\.4s"),
    ],
)
@pytest.mark.long
def test_attention_compiles_for_every_target_with_no_spill_in_its_products(name, triple, fma):
    variant, machine = Variant(torch.float32, 64, 64, None, True), target.describe(name, triple)
    text = attention_forward.assembly(variant, target=machine) + attention_backward.assembly(
        variant, False, target=machine
    )
    products = re.findall(r"^_multiply_vectors\.\d+:.*?\.Lfunc_end", text, re.S | re.M)
    blocks = [block for product in products for block in re.split(r"\n(?=\.LBB)", product)]
    loops = [
        block[: match.end()]
        for block in blocks
        if (match := re.search(rf"\s{re.escape(block.split(':')[0])}\n", block))
    ]
    hot = [loop for loop in loops if len(re.findall(fma, loop)) >= 48]
    assert len(hot) >= 5 and not any(re.search(r"mm\d+.*\(%rsp\)|\(%rsp\).*mm\d+|q\d+, \[sp", loop) for loop in hot)


@kernel
def meet(k):
    """Each task announces itself, then waits a bounded time for the flag. Flags are re-read after each store."""
    flags, seen = k.pointer("flags", torch.int64), k.pointer("seen", torch.int64)
    count = k.integer("count")
    with k.tasks() as task:
        flags[task] = 1
        with k.loop(0, count) as other:
            with k.repeat(lambda: flags[other].equals(0) & (seen[task] < 10**10)):
                seen[task] = seen[task] + 1
                k.ir.fence("seq_cst")
                seen[task] = seen[task] + 50


@pytest.mark.parametrize("count", [2, 3])
def test_a_launch_uses_as_many_threads_as_torch(threads, count):
    threads(count)
    flags, waited = torch.zeros(count, dtype=torch.int64), torch.zeros(count, dtype=torch.int64)
    meet().launch(count, 1e9, flags=flags, seen=waited, count=count)
    assert waited.max() < 10**10  # every task saw all the others running


def test_python_runs_while_a_kernel_does():
    flags, waited = torch.zeros(2, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    waiting = threading.Thread(target=meet().launch, args=(1, 0), kwargs={"flags": flags, "seen": waited, "count": 2})
    waiting.start()
    while not flags[0]:
        pass
    flags[1] = 1
    waiting.join()
    assert waited.max() < 10**10


def attend(seed):
    generator = torch.Generator().manual_seed(int(seed))
    x = gl.pack([torch.randn(n, 4, 16, generator=generator) for n in (200, 31)]).transpose(1, 2)
    return torch.nn.functional.scaled_dot_product_attention(x, x, x).values()


def test_kernels_can_be_called_from_several_threads():
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, pool.map(attend, range(24)), map(attend, range(24))))


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
@pytest.mark.slow
def test_kernels_run_in_dataloader_workers(start, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    expected = [attend(seed) for seed in range(3)]
    loader = DataLoader(range(3), batch_size=None, collate_fn=attend, num_workers=2, multiprocessing_context=start)
    torch.testing.assert_close(list(loader), expected)


@pytest.mark.slow
def test_a_forked_child_runs_kernels_on_several_threads():
    code = """
import os, signal, torch, gapless as gl
torch.set_num_threads(2)
x = gl.pack([torch.ones(4000, 64), torch.ones(3000, 64)])
before = x.sum(1).tolist()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(x.sum(1).tolist() != before or x.mean(1).tolist() != [[1.0] * 64] * 2)
print(os.wait()[1])
"""
    assert run_python(code) == "0\n"
