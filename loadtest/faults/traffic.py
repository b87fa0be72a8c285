"""An open-loop load generator: it sends requests at a fixed rate, and records every response."""

import asyncio
import itertools
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

TIMEOUT_S = 60
CONNECTION_ERROR, TIMED_OUT = 0, -1  # recorded instead of an HTTP status


class TrafficImage(NamedTuple):
    content: bytes
    tree_count: int  # from the idle service, before any fault


class RawHttpResponse(NamedTuple):
    status: int
    body: bytes
    sent_at: float
    ended_at: float

    def json(self) -> Any:
        return orjson.loads(self.body)


@dataclass(frozen=True)
class RawHttpClient:
    """A minimal HTTP client. A library would use too much CPU, and could not send an incomplete request."""

    port: int
    key: str

    async def send_request(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        missing_bytes: int = 0,
        disconnect: bool = False,
        duration_s: int = 0,
    ) -> RawHttpResponse:
        """Send `body` over `duration_s` seconds, with a Content-Length that is `missing_bytes` too large."""
        step = len(body) // duration_s + 1 if duration_s else 1 << 20
        head = f"{method} {path} HTTP/1.0\r\nHost: 127.0.0.1:{self.port}\r\nAuthorization: Bearer {self.key}\r\n"
        head += f"Content-Type: application/{'json' if body[:1] == b'{' else 'octet-stream'}\r\n"
        sent_at, status, received = time.monotonic(), CONNECTION_ERROR, bytearray()
        try:
            async with asyncio.timeout(TIMEOUT_S):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                try:
                    writer.write(f"{head}Content-Length: {len(body) + missing_bytes}\r\n\r\n".encode())
                    with suppress(ConnectionError):  # the server may reject the request before the body is sent
                        for start in range(0, len(body), step):
                            if duration_s:
                                await asyncio.sleep(1)
                                sent_at = time.monotonic()  # latency is measured from the last chunk
                            writer.write(body[start : start + step])
                            await writer.drain()
                    while not disconnect and (chunk := await reader.read(1 << 20)):
                        received += chunk
                finally:
                    writer.close()
        except TimeoutError:
            status = TIMED_OUT
        except ConnectionError:
            pass
        head_received, complete, content = bytes(received).partition(b"\r\n\r\n")
        return RawHttpResponse(
            int(head_received.split()[1]) if complete else status, content, sent_at, time.monotonic()
        )


@dataclass
class Traffic:
    client: RawHttpClient
    tiles: Sequence[TrafficImage]
    rate: float  # detection requests per second
    detections: list[RawHttpResponse] = field(default_factory=list)
    submissions: list[RawHttpResponse] = field(default_factory=list)
    wrong_count: int = 0
    jobs: dict[str, int] = field(default_factory=dict)  # the expected tree count, by job ID
    _pending: set[asyncio.Task[None]] = field(default_factory=set)

    async def send_detections(self) -> None:
        next_send_time = time.monotonic()
        for index in itertools.count():
            self.start_request(
                self.send_detection(self.tiles[index % len(self.tiles)])
            )  # a fault may replace the tiles
            next_send_time += 1 / self.rate
            await asyncio.sleep(next_send_time - time.monotonic())

    async def send_jobs(self) -> None:
        for sample in itertools.cycle(self.tiles):
            self.start_request(self.submit_job(sample))
            await asyncio.sleep(2)

    def start_request(self, request: Coroutine[Any, Any, None]) -> None:
        self._pending.add(task := asyncio.create_task(request))
        task.add_done_callback(self._pending.discard)

    async def wait_for_requests(self) -> None:
        await asyncio.gather(*self._pending)

    async def send_detection(self, sample: TrafficImage, duration_s: int = 0) -> None:
        response = await self.client.send_request("POST", "/v1/detect?scale=1", sample.content, duration_s=duration_s)
        self.detections.append(response)
        self.wrong_count += response.status == 200 and count_trees(response) != sample.tree_count

    async def submit_job(self, sample: TrafficImage) -> None:
        self.submissions.append(response := await self.client.send_request("POST", "/v1/jobs?scale=1", sample.content))
        if response.status == 202:
            self.jobs[response.json()["id"]] = sample.tree_count


def count_trees(response: RawHttpResponse) -> int | None:
    with suppress(orjson.JSONDecodeError, KeyError):
        return len(response.json()["trees"])
    return None
