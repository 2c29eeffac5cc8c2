"""Other ways to send a prompt for each line of a file. None of them stores its answers.

The arguments are the way, the file, the server's URL, and the script's calls at once.
"""

import json
import sys

from pipeline.host.processes import allow_many_open_files


def request(text):
    return {"model": "simulated", "messages": [{"role": "user", "content": text}]}


def script(file, url, at_once):
    import asyncio

    import aiohttp

    async def caller(session, records):
        for record in records:
            while True:
                async with session.post(
                    f"{url}/chat/completions", json=request(record["text"])
                ) as reply:
                    await reply.json()
                if reply.status == 200:
                    break
                await asyncio.sleep(0.1)

    async def main(records):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(caller(session, records) for _ in range(int(at_once))))

    with open(file) as lines:
        asyncio.run(main(map(json.loads, lines)))


def daft(file, url, _):
    import daft
    from daft.ai.openai.provider import OpenAIProvider

    provider = OpenAIProvider(base_url=url, api_key="none")
    answer = daft.functions.prompt(
        daft.col("text"), provider=provider, model="simulated", use_chat_completions=True
    )
    daft.read_json(file).with_column("answer", answer).collect()


def ray_data(file, url, _):
    import ray
    from ray.data.llm import HttpRequestProcessorConfig, build_processor

    ray.init(address="local", include_dashboard=False)
    processor = build_processor(
        HttpRequestProcessorConfig(url=f"{url}/chat/completions"),
        preprocess=lambda row: {"payload": request(row["text"])},
    )
    processor(ray.data.read_json(file)).materialize()


if __name__ == "__main__":
    allow_many_open_files()
    {"script": script, "daft": daft, "ray_data": ray_data}[sys.argv[1]](*sys.argv[2:])
