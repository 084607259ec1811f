"""`python -m benchmarks.coverage`: writes docs/ops.md from PyTorch's OpInfo samples, beside the peers' counts."""

import argparse
import multiprocessing
import sys
from collections import Counter, defaultdict
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from rich.progress import track

from gapless.ragged.dispatch import RULES, name_of
from tests.opinfo import LOOPED, OPS, PACKED, RAISES, WRONG, Gapless, outcomes

CRASHES = "crashes"
VERDICTS = (PACKED, LOOPED, RAISES, WRONG, CRASHES)


class Nested:
    def pack(self, items, dim):
        moved = torch.nested.as_nested_tensor([item.transpose(0, dim - 1) for item in items], layout=torch.jagged)
        return moved.transpose(1, dim)

    def items(self, result):
        return result.unbind(0)

    def dense(self, result):
        return torch.stack(result.unbind()) if result.is_nested else result


class DanLing:
    def pack(self, items, dim):
        from danling.tensors import NestedTensor

        return NestedTensor(items)

    def items(self, result):
        return list(result)

    def dense(self, result):
        return getattr(result, "tensor", result)


LIBRARIES = {"gapless": Gapless(), "torch.nested": Nested(), "danling": DanLing()}


def _work(name: str, library: str, limit: int, pipe: Connection) -> None:
    pipe.send(outcomes(name, LIBRARIES[library], limit, count_calls=True))


def survey(limit: int) -> dict[str, dict[str, Counter]]:
    """Each op and library gets a process of its own, so that a crash or a hang costs only itself."""
    torch.set_num_threads(1)
    for library in LIBRARIES:  # loads what torch imports on first use, once for all
        outcomes("softmax", LIBRARIES[library], 2, count_calls=True)
    found: dict[str, dict[str, Counter]] = {library: {} for library in LIBRARIES}
    fork = multiprocessing.get_context("fork")
    for name in track(OPS, "ops"):
        pipes = {library: fork.Pipe(duplex=False) for library in LIBRARIES}
        workers = [fork.Process(target=_work, args=(name, library, limit, pipes[library][1])) for library in LIBRARIES]
        for worker in workers:
            worker.start()
        for worker, (library, (pipe, _)) in zip(workers, pipes.items(), strict=True):
            worker.join(60)
            worker.kill()
            found[library][name] = pipe.recv() if pipe.poll() else Counter([CRASHES])
    return found


def verdict(counts: Counter) -> str | None:
    """An op's best outcome. Its wrong trials are counted apart, so that they cost a peer none of its packed ops."""
    return next((outcome for outcome in (PACKED, LOOPED, RAISES) if counts[outcome]), None)


def page(results: dict[str, dict[str, Counter]], limit: int) -> str:
    families = defaultdict(set)
    for op, rule in RULES.items():
        if not name_of(op).startswith("_"):
            families[rule.__module__].add(name_of(op).rstrip("_"))
    lines = [
        "# Op support",
        "",
        "`python -m benchmarks.coverage` writes this page from the rule tables and a run of PyTorch's OpInfo samples.",
        "",
        "## Counts",
        "",
        f"torch {torch.__version__}; up to {limit} samples an op, in fp64 where the op has it, forward and backward. "
        "A sample's dim 0 is the batch, or a batch dim is put before it; then dim 1 or the last dim is ragged. "
        "With equal lengths the answer must be the dense one, and with different lengths each item's alone. "
        "An op is *packed* if, for some sample, it is right and its number of torch calls does not grow with the "
        "batch. Random ops, and ops with no sample that makes sense on a batch, are not counted. The last two columns "
        "overlap the first three. An op is *wrong* if any sample gave another answer with no error; for a peer, "
        "that is often a convention of its own, such as how a dense operand broadcasts.",
        "",
        f"| Library | {' | '.join(name.capitalize() for name in VERDICTS)} |",
        "|---" * (1 + len(VERDICTS)) + "|",
    ]
    for library, found in results.items():
        tally = Counter(map(verdict, found.values()))
        tally.update(fault for counts in found.values() for fault in (WRONG, CRASHES) if counts[fault])
        lines.append(f"| {library} | {' | '.join(str(tally[name]) for name in VERDICTS)} |")
    lines += ["", "## Ops with a rule", "", "A rule may still raise, or leave rare arguments to run item by item."]
    lines += ["In-place, operator and `out=` forms go with their op.", "", "| Family | Ops |", "|---|---|"]
    for module, names in sorted(families.items()):
        lines.append(f"| {module.rpartition('.')[2].replace('_', ' ')} | {', '.join(sorted(names))} |")
    for outcome, title in ((LOOPED, "Ops that ran item by item"), (RAISES, "Ops that raised on every sample")):
        names = (name for name, counts in results["gapless"].items() if verdict(counts) == outcome)
        lines += ["", f"## {title}", "", ", ".join(f"`{name}`" for name in sorted(names))]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8, help="at most this many for each op")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "ops.md")
    arguments = parser.parse_args()
    results = survey(arguments.samples)
    arguments.out.write_text(page(results, arguments.samples), encoding="utf-8")
    faults = [name for name, counts in results["gapless"].items() if counts[WRONG] or counts[CRASHES]]
    print("gapless is wrong or crashes in:", ", ".join(faults) or "nothing")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
