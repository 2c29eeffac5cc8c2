"""What every stage has to work with inside its worker."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn

from pipeline.core.errors import PipelineError, StoppedEarly, describe, user_traceback
from pipeline.definition.job import Job
from pipeline.host.board import Board
from pipeline.host.channel import WorkerEnd
from pipeline.host.processes import seconds_kept_waiting
from pipeline.mongo.client import as_fatal
from pipeline.policy.sizing import MOST_THREADS
from pipeline.protocol.messages import Done, Fatal, Notice, Role, Task


class Context:
    def __init__(self, role: Role, channel: WorkerEnd, arena: int, board: Board) -> None:
        self.role, self.channel, self.arena, self.board = role, channel, arena, board
        self.info, self.settings = role.info, role.settings
        self.job = Job()
        self._said: set[str] = set()

    @cached_property
    def is_last_before_write(self) -> bool:
        return self.role.stage == self.info.stages[-1]

    def notice(self, text: str, topic: str = "") -> None:
        """Tell the user, once for each topic."""
        if topic not in self._said:
            self._said.update(filter(None, [topic]))
            self.channel.send(Notice(text))

    @contextmanager
    def fatal_errors(self) -> Iterator[None]:
        """An error that gets this far is no record's, so it ends the run."""
        try:
            yield
        except BaseException as error:
            self.give_up(
                as_fatal(error)
                or StoppedEarly(
                    f"The {self.role.stage} stage failed: {describe(error)}\n"
                    f"{user_traceback(error)}"
                )
            )

    def give_up(self, error: PipelineError) -> NoReturn:
        self.last_words(Fatal(error))

    def last_words(self, message: Any) -> NoReturn:
        try:
            self.channel.send(message)
        finally:
            os._exit(1)

    def start_thread(self, target: Callable[[], None]) -> None:
        def guarded() -> None:
            with self.fatal_errors():
                target()

        threading.Thread(target=guarded, daemon=True).start()


class Stage:
    """Answers each task with `handle`. The supervisor decides how many are under way at once."""

    threaded = True

    def __init__(self, context: Context) -> None:
        self.context, self.job, self.info = context, context.job, context.info
        self._threads = ThreadPoolExecutor(MOST_THREADS)

    def accept(self, message: Any) -> None:
        if self.threaded:
            self._threads.submit(self._answer, message)
        else:
            self._answer(message)

    def handle(self, task: Task) -> Done:
        raise NotImplementedError

    def _answer(self, task: Task) -> None:
        with self.context.fatal_errors():
            waited = seconds_kept_waiting()
            done = self.handle(task)
            done.seconds_without_core = min(done.seconds, seconds_kept_waiting() - waited)
            self.context.board.slot.clear()
            self.context.channel.send(done)
