"""The faults to inject. Each function is called under load, and returns when its fault has ended."""

import asyncio
import io
import multiprocessing
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from loadtest.faults.programs import NginxProxy, PostgresServer, Replica
from loadtest.faults.traffic import RawHttpClient, Traffic, TrafficImage

UPLOAD_TIMEOUT_S = 5
_FAULT_DURATION_S, _OVERLOAD_S = 10, 15
_MAX_FAIR_LATENCY_S = 1  # for a low-rate caller, while another overloads the service
_PROPAGATION_DELAY_S = 1  # until a load balancer removes a stopping replica


@dataclass
class FaultTarget:
    """The servers and the traffic that a fault can act on."""

    traffic: Traffic
    capacity: float  # tiles a second
    frame: TrafficImage
    replicas: list[Replica]
    data_dir: Path
    postgres: PostgresServer | None
    nginx: NginxProxy | None
    notes: list[str] = field(default_factory=list)  # measurements that the table has no column for
    failures: list[str] = field(default_factory=list)


class Scenario(NamedTuple):
    fault: Callable[[FaultTarget], Awaitable[None]]
    errors: frozenset[int] = frozenset()  # the expected error statuses; 0 is a connection error
    replicas: int = 1
    postgres: bool = False
    disk_mb: int | None = None


async def inject_no_fault(target: FaultTarget) -> None:
    await asyncio.sleep(_FAULT_DURATION_S)


async def restart_replicas(target: FaultTarget) -> None:
    """Restart each replica as Kubernetes does: SIGTERM comes first, and the load balancer is updated later."""
    assert target.nginx
    for replica in target.replicas:
        stopped = asyncio.create_task(asyncio.to_thread(replica.stop))
        await asyncio.sleep(_PROPAGATION_DELAY_S)
        target.nginx.set_upstreams([other_replica for other_replica in target.replicas if other_replica is not replica])
        await stopped
        await asyncio.to_thread(replica.start)
        target.nginx.set_upstreams(target.replicas)
        await asyncio.sleep(_PROPAGATION_DELAY_S)


def make_kill_fault(role: str) -> Callable[[FaultTarget], Awaitable[None]]:
    async def kill_process(target: FaultTarget) -> None:
        target.replicas[0].kill_child(role)

    return kill_process


async def fill_disk(target: FaultTarget) -> None:
    """Fill the disk repeatedly, since the service frees space as it runs."""
    filler_path = target.data_dir / "filler"
    with filler_path.open("wb", buffering=0) as file:
        for _ in range(_FAULT_DURATION_S * 20):
            with suppress(OSError):
                while True:
                    file.write(bytes(1 << 20))
            await asyncio.sleep(0.05)
    filler_path.unlink()


async def stop_database(target: FaultTarget) -> None:
    assert target.postgres
    await asyncio.to_thread(target.postgres.stop)
    await asyncio.sleep(_FAULT_DURATION_S)
    await asyncio.to_thread(target.postgres.start)


async def send_partial_uploads(target: FaultTarget) -> None:
    """Send 200 uploads that stall, 200 that disconnect, and 4 GB of large ones: twice `max_buffered_bytes`."""
    client, tile, large = target.traffic.client, target.traffic.tiles[0].content, bytes(100_000_000)
    paths = ["/v1/detect"] * 190 + ["/v1/jobs"] * 10
    stalled = asyncio.gather(*(client.send_request("POST", path, tile[:5000], len(tile)) for path in paths))
    large_uploads = asyncio.gather(*(client.send_request("POST", "/v1/detect", large, 1) for _ in range(40)))
    await asyncio.gather(
        *(client.send_request("POST", path, tile[:5000], len(tile), disconnect=True) for path in paths)
    )
    statuses = {response.status for response in await stalled}, {response.status for response in await large_uploads}
    if not (statuses[0] <= {408, 503} and statuses[1] <= {408, 503, 0}):
        raise RuntimeError(f"Stalled uploads, small and large, ended with {statuses}.")


async def send_slow_uploads(target: FaultTarget) -> None:
    tiles = target.traffic.tiles
    await asyncio.gather(
        *(target.traffic.send_detection(tiles[index % len(tiles)], _FAULT_DURATION_S) for index in range(50))
    )


async def overload_service(target: FaultTarget) -> None:
    normal_rate, target.traffic.rate = target.traffic.rate, 10 * target.capacity
    await asyncio.sleep(_OVERLOAD_S)
    target.traffic.rate = normal_rate


def _run_traffic(traffic: Traffic, seconds: float) -> Traffic:
    async def send_requests() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(traffic.send_detections(), seconds)
        await traffic.wait_for_requests()

    asyncio.run(send_requests())
    return traffic


async def flood_beside_low_rate_key(target: FaultTarget) -> None:
    """Send ten times the capacity with the main key, and one tile per second with a second key.

    The second key's client runs in a separate process, so that this overloaded event loop does not inflate its
    latencies.
    """
    client = target.traffic.client
    key = (await client.send_request("POST", "/v1/keys", b'{"name": "low-rate"}')).json()["key"]
    low_rate = Traffic(RawHttpClient(client.port, key), target.traffic.tiles, rate=1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        await asyncio.wrap_future(executor.submit(_run_traffic, low_rate, 0))  # starts the process
        sending = asyncio.wrap_future(executor.submit(_run_traffic, low_rate, _OVERLOAD_S))
        await overload_service(target)
        low_rate = await sending
    success_count = sum(response.status == 200 for response in low_rate.detections) - low_rate.wrong_count
    slowest_s = max(response.ended_at - response.sent_at for response in low_rate.detections)
    target.notes.append(
        f"the low-rate key got {success_count} of {len(low_rate.detections)}, the slowest in {slowest_s:.2f} s"
    )
    if success_count < len(low_rate.detections) or slowest_s > _MAX_FAIR_LATENCY_S:
        target.failures.append(f"the low-rate key did not get every response within {_MAX_FAIR_LATENCY_S} s")


async def flood_with_rasters(target: FaultTarget) -> None:
    """Overload the HTTP processes, which decode a TIFF before it reaches the engine's queue."""
    traffic, rasters = target.traffic, []
    for tile in traffic.tiles:
        Image.open(io.BytesIO(tile.content)).save(raster := io.BytesIO(), "TIFF", compression="jpeg")
        baseline = await traffic.client.send_request("POST", "/v1/detect?scale=1", raster.getvalue())
        rasters.append(TrafficImage(raster.getvalue(), baseline.json()["count"]))
    traffic.tiles = rasters
    await flood_beside_low_rate_key(target)


async def send_frames(target: FaultTarget) -> None:
    await asyncio.gather(*(target.traffic.send_detection(target.frame) for _ in range(50)))


_UNAVAILABLE = frozenset({503})
SCENARIOS = {
    "none": Scenario(inject_no_fault),
    "rolling-restart": Scenario(restart_replicas, replicas=2, postgres=True),
    "http-killed": Scenario(make_kill_fault("http"), frozenset({0, 503})),
    "engine-killed": Scenario(make_kill_fault("engine"), _UNAVAILABLE),
    "worker-killed": Scenario(make_kill_fault("worker")),
    "disk-full": Scenario(fill_disk, _UNAVAILABLE, disk_mb=200),
    "database-stopped": Scenario(stop_database, _UNAVAILABLE, postgres=True),
    "slow-uploads": Scenario(send_slow_uploads),
    "half-sent-uploads": Scenario(send_partial_uploads, _UNAVAILABLE),
    "overload": Scenario(overload_service, _UNAVAILABLE),
    "one-key-floods": Scenario(flood_beside_low_rate_key, _UNAVAILABLE),
    "one-key-floods-tiffs": Scenario(flood_with_rasters, _UNAVAILABLE),
    "frames": Scenario(send_frames, _UNAVAILABLE),
}
