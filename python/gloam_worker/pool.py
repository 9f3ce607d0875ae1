"""Spreads a long stream of work over processes, in order and in bounded memory."""

import collections
import itertools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from gloam_worker.errors import WorkerError

_ITEMS_ALONE = 1000  # A small file is done before processes would pay.
_ITEMS_A_TASK = 100
_TASKS_A_PROCESS = 2

Item = TypeVar("Item")
Result = TypeVar("Result")

_work: Callable[[list[Any]], Any]  # In a child. It is inherited with all that it has loaded, and never pickled.


def in_order(work: Callable[[list[Item]], Result], items: Iterator[Item], processes: int) -> Iterator[Result]:
    """Yields `work` of consecutive batches. The error raised is that of the earliest item, as without processes."""
    for item in itertools.islice(items, _ITEMS_ALONE if processes > 1 else None):
        yield work([item])

    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, context, _start_child, (work,)) as executor:
        pending: collections.deque[Future[Result]] = collections.deque()
        for batch in _batches(items):
            pending.append(_failed(batch) if isinstance(batch, WorkerError) else executor.submit(_run, batch))
            if len(pending) > _TASKS_A_PROCESS * processes:
                yield pending.popleft().result()
        yield from (task.result() for task in pending)


def _batches(items: Iterator[Item]) -> Iterator[list[Item] | WorkerError]:
    batch: list[Item] = []
    try:
        for item in items:
            batch.append(item)
            if len(batch) == _ITEMS_A_TASK:
                yield batch
                batch = []
    except WorkerError as error:
        yield from (batch, error)
        return
    if batch:
        yield batch


def _failed(error: WorkerError) -> Future[Any]:
    task: Future[Any] = Future()
    task.set_exception(error)
    return task


def _start_child(work: Callable[[list[Any]], Any]) -> None:
    global _work
    _work = work
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The worker is ended by SIGKILL, which leaves it no time to end its children."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(batch: list[Any]) -> Any:
    return _work(batch)
