"""The gateway's side of the searcher: it starts that process, and matches answers to searches."""

import asyncio
import itertools
from collections.abc import Callable

from pipeline.service.calls.helper import Helper, send_soon
from pipeline.service.calls.refusal import Refusal
from pipeline.service.searches.messages import Searched, SearchSetup, ToSearch

_MOST_UNDER_WAY = 64


class SearcherLink:
    def __init__(self, patience: Callable[[], float]) -> None:
        self._loop, self._patience = asyncio.get_running_loop(), patience
        self._setup: SearchSetup | None = None
        self._helper: Helper | None = None
        self._numbers = itertools.count()
        # They stay until the searcher answers, so that callers who leave cannot pile work up.
        self._under_way: dict[int, asyncio.Future[Searched | None]] = {}

    def use(self, setup: SearchSetup | None) -> None:
        if setup != self._setup:
            self._end()
            self._setup = setup
            if setup:
                self._start()

    async def reply_to(self, search: Callable[[int], ToSearch]) -> bytes:
        """`search` makes the message for a number."""
        if len(self._under_way) >= _MOST_UNDER_WAY:
            raise Refusal(429, "Too many searches are waiting. Try again shortly.")
        if self._setup is None:
            raise Refusal(503, "The service is loading its job.")
        message = search(next(self._numbers))
        send_soon((self._helper or self._start()).channel, message, self._loop)
        answer = self._under_way[message.number] = self._loop.create_future()
        await asyncio.wait([answer], timeout=self._patience())
        if not answer.done():
            raise Refusal(504, f"The search had no answer for {self._patience():g} s.")
        searched: Searched | None = answer.result()
        if searched is None:
            raise Refusal(503, "The process that searches is being replaced. Try again shortly.")
        if isinstance(searched.body, str):
            raise Refusal(searched.status, searched.body)
        return searched.body

    def _start(self) -> Helper:
        self._helper = helper = Helper("pipeline.service.searches.searcher")
        self._loop.add_reader(helper.channel, self._hear, helper)
        send_soon(helper.channel, self._setup, self._loop)
        return helper

    def _hear(self, helper: Helper) -> None:
        for searched in helper.channel.receive():
            self._under_way.pop(searched.number).set_result(searched)
        if helper.channel.ended:
            self._end()

    def _end(self) -> None:
        if self._helper:
            self._loop.remove_reader(self._helper.channel)
            self._loop.remove_writer(self._helper.channel)
            self._helper.close()
            self._helper = None
        while self._under_way:
            self._under_way.popitem()[1].set_result(None)
