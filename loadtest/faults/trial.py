"""One trial: starts a fresh service, applies steady traffic, injects a fault and checks the responses."""

import asyncio
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import func, select

from crowncount.service.settings import Settings
from crowncount.service.store.database import Database
from crowncount.service.store.tables import Inference
from loadtest.faults.programs import NginxProxy, PostgresServer, Replica, mount_tmpfs
from loadtest.faults.scenarios import UPLOAD_TIMEOUT_S, FaultTarget, Scenario
from loadtest.faults.traffic import TIMEOUT_S, RawHttpClient, RawHttpResponse, Traffic, TrafficImage, count_trees

_LOAD_FRACTION = 0.3  # of capacity, so that a second replica can start on the same cores
_MAX_ERROR_LATENCY_S, _STABLE_S, _JOBS_TIMEOUT_S = 15, 3, 120
_MAX_MEMORY_MB = 4096  # per replica: the chart's memory request


class Baseline(NamedTuple):
    tiles: list[TrafficImage]
    frame: TrafficImage
    capacity: float  # tiles a second
    idle_mb: float


class TrialResult(NamedTuple):
    cells: dict[str, object]
    notes: list[str]
    failures: list[str]


class _Deployment(NamedTuple):
    client: RawHttpClient
    settings: Settings
    replicas: list[Replica]
    postgres: PostgresServer | None
    nginx: NginxProxy | None


@contextmanager
def _deploy_service(
    logs: Path, replicas: int = 1, postgres: bool = False, disk_mb: int | None = None
) -> Iterator[_Deployment]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="faults-")))
        directory.chmod(0o755)
        (disk := directory / "disk").mkdir()
        if disk_mb:
            stack.enter_context(mount_tmpfs(disk, disk_mb))
        if database := PostgresServer(directory / "postgres") if postgres else None:
            stack.callback(database.stop)
            database.start()
        # Every storage setting is overridden, so that the caller's environment cannot redirect any state.
        key, url = secrets.token_hex(), database.url if database else f"sqlite:///{disk}/crowncount.db"
        settings = {"data_dir": disk, "database_url": url, "queue_url": "", "s3_bucket": "", "admin_key": key}
        settings |= {"device": "cpu", "drain_s": 3, "upload_timeout_s": UPLOAD_TIMEOUT_S}
        env = {f"CROWNCOUNT_{name.upper()}": str(value) for name, value in settings.items()} | {"TMPDIR": str(disk)}
        started = [Replica(env, logs) for _ in range(replicas)]
        for replica in started:
            stack.callback(replica.stop)
            replica.start()
        if nginx := NginxProxy(directory) if replicas > 1 else None:
            stack.enter_context(nginx.run_server(started))
        client = RawHttpClient((nginx or started[0]).port, key)
        yield _Deployment(client, Settings.resolve(data_dir=disk, database_url=url), started, database, nginx)


async def measure_baseline(tiles: Sequence[bytes], frame: bytes, logs: Path) -> Baseline:
    with _deploy_service(logs) as deployment:
        await asyncio.sleep(_STABLE_S)
        idle_mb, client = deployment.replicas[0].measure_memory_mb(), deployment.client

        async def detect_baseline(content: bytes) -> TrafficImage:
            if not (
                tree_count := count_trees(response := await client.send_request("POST", "/v1/detect?scale=1", content))
            ):
                raise RuntimeError(
                    f"A synthetic image has no detections to check responses against: {response.body[:300]!r}"
                )
            return TrafficImage(content, tree_count)

        traffic, frame_image = (
            Traffic(client, [await detect_baseline(tile) for tile in tiles], 0),
            await detect_baseline(frame),
        )
        start_time = time.monotonic()

        async def send_continuously(sample: TrafficImage) -> None:
            while time.monotonic() < start_time + 5:
                await traffic.send_detection(sample)

        await asyncio.gather(*map(send_continuously, traffic.tiles))
        success_count = sum(response.status == 200 for response in traffic.detections)
        return Baseline(list(traffic.tiles), frame_image, success_count / (time.monotonic() - start_time), idle_mb)


async def run_trial(scenario: Scenario, baseline: Baseline, logs: Path) -> TrialResult:
    with _deploy_service(logs, scenario.replicas, scenario.postgres, scenario.disk_mb) as deployment:
        replicas, settings, peak_mb = deployment.replicas, deployment.settings, 0.0
        key_response = await deployment.client.send_request("POST", "/v1/keys", b'{"name": "faults"}')
        client = RawHttpClient(
            deployment.client.port, key_response.json()["key"]
        )  # a stored key, which needs the database
        traffic = Traffic(client, baseline.tiles, _LOAD_FRACTION * baseline.capacity)

        async def poll_memory() -> None:
            nonlocal peak_mb
            while True:
                peak_mb = max(peak_mb, *[await asyncio.to_thread(replica.measure_memory_mb) for replica in replicas])
                await asyncio.sleep(0.5)

        await traffic.submit_job(baseline.tiles[0])
        await _count_correct_jobs(traffic)  # so that one job is finished when the fault comes
        polling = asyncio.create_task(poll_memory())
        sending = asyncio.gather(traffic.send_detections(), traffic.send_jobs())
        await asyncio.sleep(2)
        await traffic.submit_job(baseline.frame)  # and one is running
        await asyncio.sleep(1)
        servers = replicas, settings.data_dir, deployment.postgres, deployment.nginx
        target = FaultTarget(traffic, baseline.capacity, baseline.frame, *servers)
        await scenario.fault(target)
        ended_at = time.monotonic()
        recovered = await _wait_for_recovery(traffic, ended_at)
        sending.cancel()
        await asyncio.gather(sending, traffic.wait_for_requests(), return_exceptions=True)
        correct_job_count = await _count_correct_jobs(traffic)
        polling.cancel()
        for replica in replicas:
            replica.stop()  # flushes the history
        history_count = _count_history(settings)

    responses = traffic.detections + traffic.submissions
    failed = [response for response in responses if response.status not in (200, 202)]
    statuses, slowest_error_s = Counter(response.status for response in failed), _get_max_latency_s(failed)
    successes = [response for response in traffic.detections if response.status == 200]
    last_error_s = max([0, *(response.ended_at - ended_at for response in failed)])
    cells = {
        "Requests": len(responses),
        "Errors": ", ".join(f"{count} x {status or 'reset'}" for status, count in sorted(statuses.items())) or "none",
        "Slowest response, s": round(_get_max_latency_s(successes), 1),
        "Slowest error, s": round(slowest_error_s, 1) if failed else "",
        "Last error after the fault, s": round(last_error_s, 1) if failed else "",
        "Correct jobs": f"{correct_job_count} of {len(traffic.jobs)}",
        "History rows missing": max(len(successes) - history_count, 0),
        "Peak MB": round(peak_mb),
    }
    checks = {
        f"{traffic.wrong_count} responses had a wrong count": traffic.wrong_count,
        f"the errors include {set(statuses) - scenario.errors}": set(statuses) - scenario.errors,
        f"an error took over {_MAX_ERROR_LATENCY_S} s": slowest_error_s > _MAX_ERROR_LATENCY_S,
        f"it did not recover within {TIMEOUT_S} s": not recovered,
        "an accepted job was lost, or has a wrong count": correct_job_count != len(traffic.jobs),
        f"a replica took over {_MAX_MEMORY_MB} MB": peak_mb > _MAX_MEMORY_MB,
    }
    return TrialResult(
        cells, target.notes, target.failures + [failure for failure, happened in checks.items() if happened]
    )


def _get_max_latency_s(responses: Sequence[RawHttpResponse]) -> float:
    return max((response.ended_at - response.sent_at for response in responses), default=0)


async def _wait_for_recovery(traffic: Traffic, ended_at: float) -> bool:
    """Return whether, before the timeout, all detections and job submissions succeed for `_STABLE_S` seconds."""
    while (now := time.monotonic()) < ended_at + TIMEOUT_S:
        since = max(now - _STABLE_S, ended_at)
        recent = [
            [response for response in kind if response.ended_at > since]
            for kind in (traffic.detections, traffic.submissions)
        ]
        if now > ended_at + _STABLE_S and [{response.status for response in kind} for kind in recent] == [{200}, {202}]:
            return True
        await asyncio.sleep(0.5)
    return False


async def _count_correct_jobs(traffic: Traffic) -> int:
    deadline, correct_count = time.monotonic() + _JOBS_TIMEOUT_S, 0
    for job, tree_count in traffic.jobs.items():
        while time.monotonic() < deadline:
            response = await traffic.client.send_request("GET", f"/v1/jobs/{job}")
            if response.status != 200 or response.json()["state"] not in ("queued", "running"):
                break
            await asyncio.sleep(0.25)
        correct_count += count_trees(await traffic.client.send_request("GET", f"/v1/jobs/{job}/result")) == tree_count
    return correct_count


def _count_history(settings: Settings) -> int:
    """Count the history rows of successful detections. The rows of jobs have no `ms`, and are excluded."""
    database = Database(settings)
    with database.open_session() as session:
        count = session.scalar(select(func.count(Inference.ms)).where(Inference.status == 200))
    database.engine.dispose()
    return count or 0
