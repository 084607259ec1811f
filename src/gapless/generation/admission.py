"""Runs any number of searches, starting new ones as others end."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .schedule import common_start

_MOST_ROWS = 256  # each has logits for the whole vocabulary, and more would not make the products faster


class Job(NamedTuple):
    number: int
    search: Any  # None if it is done already
    prompt: list[int]  # what it may share with its neighbours
    more_tokens: int  # the most that it adds to the caches


def finished(step: Callable[[list[Any]], None], jobs: Iterator[Job], budget: int) -> Iterator[Job]:
    """The running jobs can't come to hold more than `budget` tokens, unless one does alone."""
    live: list[Job] = []
    waiting, has_room = next(jobs, None), True
    while waiting or live:
        if waiting and has_room:
            held = sum(_tokens(job, before) for job, before in zip(live, [None, *live], strict=False))
            rows = sum(len(job.search.running) for job in live)
            while waiting:
                if waiting.search is None:
                    yield waiting
                    waiting = next(jobs, None)
                    continue
                held, rows = held + _tokens(waiting, live[-1] if live else None), rows + len(waiting.search.running)
                if live and (held > budget or rows > _MOST_ROWS):
                    break
                live.append(waiting)
                waiting = next(jobs, None)
        if live:
            step([job.search for job in live])
        ended = [job for job in live if not job.search.running]
        live, has_room = [job for job in live if job.search.running], bool(ended)
        yield from ended


def _tokens(job: Job, before: Job | None) -> int:
    shared = common_start(job.prompt[:-1], before.prompt) if before else 0
    return len(job.prompt) - shared + job.more_tokens
