"""A loopback proxy that adds latency but limits no bandwidth.

Arguments: TARGET_PORT ROUND_TRIP_SECONDS LISTENING_PORT
"""

import asyncio
import contextlib
import sys
import time


async def forward(reader, writer, delay_seconds):
    in_flight = asyncio.Queue()

    async def deliver():
        while parcel := await in_flight.get():
            due, data = parcel
            await asyncio.sleep(due - time.monotonic())
            writer.write(data)
        writer.close()

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            in_flight.put_nowait((time.monotonic() + delay_seconds, data))
    in_flight.put_nowait(None)
    await delivering


async def serve(target_port, round_trip_seconds, listening_port):
    async def connect(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(
            forward(from_client, to_server, round_trip_seconds / 2),
            forward(from_server, to_client, round_trip_seconds / 2),
        )

    server = await asyncio.start_server(connect, "127.0.0.1", listening_port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])))
