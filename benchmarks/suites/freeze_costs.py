"""What freezing BERT-base costs: the time to its first answer, and memory. Each run is a new process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

from ..harness import OURS, Case, Contender, Context, Target

LOAD = """
import gc, json, time, torch, transformers, gapless as gl
def status(name): return 1024 * int(next(x for x in open("/proc/self/status") if x.startswith(name)).split()[1])
def batch(*shape): return {"input_ids": torch.randint(1000, 20000, shape), "attention_mask": torch.ones(shape).long()}
model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
"""
START = """
start = time.perf_counter()
gl.freeze(model)(**batch(1, 20))
print(json.dumps(time.perf_counter() - start))
"""
# The widest point is the second feed-forward product: its input, its residual and its result.
MEMORY = """
gl.freeze(transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, vocab_size=20000)))(**batch(2, 9))
gc.collect()
weights, before = sum(x.nbytes for x in model.parameters()), status("RssAnon")
fast = gl.freeze(model)
fast(**batch(2, 9))
held, resident = status("RssAnon") - before, status("VmRSS")
open("/proc/self/clear_refs", "w").write("5")  # the peak starts anew
for length in (256, 200, 230, 256):
    fast(**batch(32, length))
live = 32 * 256 * (3072 + 2 * 768) * 4
print(json.dumps({"weights": weights, "held": held, "live": live, "peak": status("VmHWM") - resident}))
"""


def _run(script: str, cache: str | None, results: list[Any]) -> None:
    """With no cache, each run has an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"GAPLESS_CACHE": cache or empty}
        done = subprocess.run([sys.executable, "-c", LOAD + script], env=environment, capture_output=True, check=True)
    results.append(json.loads(done.stdout))


def start(context: Context) -> Case:
    folder, cold, warm = tempfile.TemporaryDirectory(), list[float](), list[float]()
    contenders = {
        "with no cache": partial(Contender, partial(_run, START, None, cold)),
        OURS: partial(Contender, lambda: _run(START, folder.name, warm)),
    }
    targets = [
        Target("seconds with no cache", lambda _: statistics.median(cold), 15, at_most=True),
        Target("seconds from the cache", lambda _: statistics.median(warm[1:]), 3, at_most=True),
    ]
    return Case("The times in the table include starting and loading.", contenders, targets, 3, 0, counts_memory=False)


def memory(context: Context) -> Case:
    folder, found = tempfile.TemporaryDirectory(), list[dict[str, int]]()

    def total(_: Any) -> float:
        last = found[-1]
        return (last["held"] + last["peak"]) / (last["weights"] + 1.2 * last["live"])

    targets = [
        Target("memory over the weights and 1.2 times the live activations", total, 1, at_most=True),
        Target(
            "the calls' memory over the live activations", lambda _: found[-1]["peak"] / found[-1]["live"], 1.2, True
        ),
    ]
    contenders = {OURS: partial(Contender, lambda: _run(MEMORY, folder.name, found))}
    return Case("Resident memory, on batches of up to 32 x 256.", contenders, targets, 2, 0, counts_memory=False)


CASES = {"the first answer": start, "memory": memory}
