"""Threads for requests that wait on a server."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


class ThreadPool(Generic[Task, Result]):
    """Runs `work` on a daemon thread for each task. A place is free again only once its result was taken.

    The standard library's executor joins its threads at exit, so Ctrl-C would wait for the slowest reply.
    """

    def __init__(self, work: Callable[[Task], Result], places: int) -> None:
        self._work = work
        self._finished: queue.SimpleQueue[tuple[Task, Result | Exception]] = queue.SimpleQueue()
        self._places = self.free = places

    @property
    def idle(self) -> bool:
        return self.free == self._places

    def start(self, task: Task) -> None:
        self.free -= 1
        threading.Thread(target=self._run, args=(task,), daemon=True).start()

    def take(self) -> tuple[Task, Result]:
        """Wait for the next task to finish, and raise what it raised."""
        task, result = self._finished.get()
        self.free += 1
        if isinstance(result, Exception):
            raise result
        return task, result

    def _run(self, task: Task) -> None:
        try:
            self._finished.put((task, self._work(task)))
        except Exception as error:
            self._finished.put((task, error))
