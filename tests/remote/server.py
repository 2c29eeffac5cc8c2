"""A server on loopback with OpenAI's chat API, whose answers a test decides."""

import asyncio
import inspect
import threading

from aiohttp import web


def completion(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return web.json_response(
        {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    )


def error(status, message, code=None, headers=None):
    body = {"error": {"message": message, "code": code}}
    return web.json_response(body, status=status, headers=headers)


class ChatServer:
    """`answer` takes the user's message, and gives a text or a whole response. It may be async."""

    def __init__(self):
        self.answer, self.models = str.upper, ["small"]
        self.requests, self.keys, self.answered = [], set(), []
        self.in_flight = self.most_in_flight = 0
        self._loop = asyncio.new_event_loop()
        app = web.Application(client_max_size=2**26)
        app.add_routes(
            [web.get("/v1/models", self._list), web.post("/v1/chat/completions", self._chat)]
        )
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(
            web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        )
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def flags(self, prompt="{text}", **options):
        options = {"url": self.url, "prompt": prompt, **options}
        return ["--job", "prompt", *(f"--option={name}={each}" for name, each in options.items())]

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _list(self, request):
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def _chat(self, request):
        self.requests.append(body := await request.json())
        self.keys.add(request.headers.get("Authorization"))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            given = self.answer(text := body["messages"][-1]["content"])
            given = await given if inspect.isawaitable(given) else given
        finally:
            self.in_flight -= 1
        if isinstance(given, str):
            self.answered.append(text)
            return completion(given)
        return given


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)
