"""What every stage has to work with inside its worker."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import NoReturn

from msgspec.structs import replace

from pipeline.core.errors import PipelineError, StoppedEarly, describe, user_traceback
from pipeline.definition.job import Job
from pipeline.host.board import Board
from pipeline.host.channel import WorkerEnd
from pipeline.host.processes import seconds_kept_waiting
from pipeline.mongo.client import as_fatal
from pipeline.policy.sizing import MOST_THREADS
from pipeline.protocol.messages import (
    Answered,
    Fatal,
    InputTask,
    Instruction,
    Notice,
    Poisoned,
    Processed,
    Resumed,
    Role,
    Task,
    Unusable,
    Waiting,
)
from pipeline.protocol.stages import Stage, stages_of
from pipeline.workers.patience import Patience

_QUIET_SECONDS = 5.0
_ALL_THREADS = -1


class Context:
    def __init__(self, role: Role, channel: WorkerEnd, arena: int, board: Board) -> None:
        self.role, self.channel, self.arena, self.board = role, channel, arena, board
        self.info, self.settings = role.info, role.settings
        self.job = Job()
        self._said: set[str] = set()
        self.patience = Patience(self.tell_of_refusals)
        self._is_refused = False

    @cached_property
    def is_last_before_write(self) -> bool:
        return self.role.stage is stages_of(self.info.hooks)[-1]

    @cached_property
    def is_last_before_infer(self) -> bool:
        return stages_of(self.info.hooks)[-2:] == [self.role.stage, Stage.INFER]

    def notice(self, text: str, topic: str = "") -> None:
        """Tell the user, once for each topic."""
        if topic not in self._said:
            self._said.update(filter(None, [topic]))
            self.channel.send(Notice(text))

    def notice_once(self, text: str) -> None:
        self.notice(text, topic=text)

    def tell_of_refusals(self, seconds: float, cause: str) -> None:
        """Every call has been refused for this long. A short spell is usual, and is not told."""
        self.board.slot.clear()  # The time that this thread waits is no record's hang.
        was_refused = self._is_refused
        self._is_refused = seconds >= min(_QUIET_SECONDS, self.settings.limits.retry_seconds)
        if self._is_refused:
            self.channel.send(Waiting(_ALL_THREADS, f"a server ({cause})", False, seconds))
        elif was_refused:
            self.channel.send(Resumed(_ALL_THREADS))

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

    def last_words(self, message: Fatal | Poisoned | Unusable) -> NoReturn:
        try:
            self.channel.send(message)
        finally:
            os._exit(1)

    def start_thread(self, target: Callable[[], None]) -> None:
        def guarded() -> None:
            with self.fatal_errors():
                target()

        threading.Thread(target=guarded, daemon=True).start()


class Handler:
    """Answers each task with `handle`. The scheduler decides how many are under way at once."""

    threaded = True

    def __init__(self, context: Context) -> None:
        self.context, self.job, self.info = context, context.job, context.info
        self._threads = ThreadPoolExecutor(MOST_THREADS)

    def accept(self, message: Instruction) -> None:
        assert isinstance(message, Task | InputTask)
        if self.threaded:
            self._threads.submit(self._answer, message)
        else:
            self._answer(message)

    def handle(self, task: Task) -> Processed:
        raise NotImplementedError

    def carry_out(self, input_task: InputTask) -> Processed | Answered:
        raise NotImplementedError

    def _answer(self, task: Task | InputTask) -> None:
        with self.context.fatal_errors():
            started, waited = time.monotonic(), seconds_kept_waiting()
            report = self.handle(task) if isinstance(task, Task) else self.carry_out(task)
            if isinstance(report, Processed):
                seconds = time.monotonic() - started
                without_core = min(seconds, seconds_kept_waiting() - waited)
                report = replace(report, seconds=seconds, seconds_without_core=without_core)
            self.context.board.slot.clear()
            self.context.channel.send(report)
