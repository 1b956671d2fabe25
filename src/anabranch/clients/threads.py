"""Threads for requests that wait on a server."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def as_finished(work: Callable[[Task], Result], tasks: Iterable[Task], places: int) -> Iterator[tuple[Task, Result]]:
    """Do `work` for each task on a daemon thread, and yield its result or raise its error.

    A place is free again only once its result was taken.
    The standard library's executor joins its threads at exit, so Ctrl-C would wait for the slowest reply.
    """
    finished: queue.SimpleQueue[tuple[Task, Result] | Exception] = queue.SimpleQueue()

    def run(task: Task) -> None:
        try:
            finished.put((task, work(task)))
        except Exception as error:
            finished.put(error)

    waiting, running = iter(tasks), 0
    while True:
        while running < places and (task := next(waiting, None)):
            threading.Thread(target=run, args=(task,), daemon=True).start()
            running += 1
        if not running:
            return
        if isinstance(outcome := finished.get(), Exception):
            raise outcome
        yield outcome
        running -= 1
