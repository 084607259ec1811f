"""Runs a test's body in a process of its own, which may crash, hang or run out of memory.

The processes are forked from one that has imported torch and run nothing, so each starts at once and has no kernels.
"""

import contextlib
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import traceback
from pathlib import Path

import torch

processes = multiprocessing.get_context("forkserver")
# Each child would import these again. The last is for `torch.testing.assert_close`.
processes.set_forkserver_preload(["gapless", "gapless.jit", "pytest", "scipy.sparse", "torch.distributed.tensor"])


class Child:
    """Starts `body(*args)`. The body is a function of a module, since it is passed by name."""

    def __init__(self, body, *args):
        self._answers, theirs = processes.Pipe(duplex=False)
        self.process = processes.Process(target=_serve, args=(theirs, dict(os.environ), body, args))
        self.process.start()
        theirs.close()

    def result(self, seconds=300):
        """What the body returned. Raises `ChildProcessError` if the process died or hung."""
        try:
            if not self._answers.poll(seconds):
                raise ChildProcessError(f"no answer in {seconds} s")
            failure, answer = self._answers.recv()
        except EOFError:
            self.process.join()
            raise ChildProcessError(f"died of {signal.Signals(abs(self.process.exitcode)).name}") from None
        finally:
            self.process.kill()
            self.process.join()
        assert not failure, failure
        return answer


def isolated(body, *args, seconds=300):
    return Child(body, *args).result(seconds)


def _serve(answers, environment, body, args):
    os.environ.update(environment)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        answers.send((None, body(*args)))
    except BaseException:
        answers.send((traceback.format_exc(), None))


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def memory():
    """The bytes of this process's address space, and those that are resident."""
    return [int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()[:2]]


def spare_memory(size):
    return limited(resource.RLIMIT_AS, memory()[0] + size)


def assert_survives(case, seeds, seconds=10):
    """Runs `case(rng, folder)` for each seed, with 1 GiB of memory and `seconds` of processor time."""
    failures, reached = {}, processes.RawValue("q")
    with tempfile.TemporaryDirectory() as folder:
        left = [seeds[at : at + 1000] for at in range(0, len(seeds), 1000)]
        while left and len(failures) < 100:
            run = left.pop(0)
            try:
                failures |= isolated(_fuzz, case, run, reached, Path(folder), seconds, seconds=3600)
            except ChildProcessError as error:  # SIGPROF means that the time was up
                failures[reached.value] = str(error)
                left[:0] = filter(None, [range(run.start, reached.value), range(reached.value + 1, run.stop)])
    assert not failures, "\n".join(f"seed {seed}: {failure}" for seed, failure in sorted(failures.items()))


def _fuzz(case, seeds, reached, folder, seconds):
    failures = {}
    for seed in seeds:
        reached.value = seed
        torch.manual_seed(seed)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            with spare_memory(2**30):
                case(random.Random(seed), folder)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            failures[seed] = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"[:300]
    return failures
