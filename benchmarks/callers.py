"""HTTP callers that cost little, since they share the cores with what they call."""

import asyncio
import json
import re
import time
from collections import defaultdict

TOKEN = "benchmark"
WARMING_SECONDS = 3


def call(port, texts, callers, seconds, pause=0.0, warm_up=WARMING_SECONDS):
    """Each waits for its answer, and calls again after `pause`. Returns the waits by status."""
    requests = list(map(_request, texts))
    return asyncio.run(_call(port, requests, callers, seconds, pause, warm_up))


def _request(text):
    body = json.dumps({"records": [{"text": text}]})
    head = f"POST /v1/call HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


async def _call(port, requests, callers, seconds, pause, warm_up):
    async def caller(number):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.sleep(pause * number / callers)
        while (started := time.monotonic()) < begin + seconds:
            writer.write(requests[(number := number + callers) % len(requests)])
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            status, now = int(head[9:12]), time.monotonic()
            assert status == 429 or body.startswith(b'{"results":[{"result":'), head + body
            if begin <= now < begin + seconds:
                waits[status].append(now - started)
            if pause:
                await asyncio.sleep(max(0, started + pause - now))
        writer.close()

    waits, begin = defaultdict(list), time.monotonic() + warm_up
    await asyncio.gather(*map(caller, range(callers)))
    return waits
