"""The process that owns one device, and batches the requests of every HTTP process."""

import asyncio
import gc
import logging
import os
import signal
import time
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

import cv2
import uvloop

from crowncount.engines.batcher import Batcher
from crowncount.engines.devices import open_runtime
from crowncount.engines.hardware import Gpu
from crowncount.engines.model import Model
from crowncount.engines.request_queue import PendingRequest
from crowncount.engines.runtime import InferenceRequest, Precision, Runtime
from crowncount.errors import CrowncountError, EngineError, Unavailable
from crowncount.service.processes import ipc
from crowncount.service.processes.topology import Topology
from crowncount.service.telemetry import metrics

log = logging.getLogger("crowncount.engine")
_HEARTBEAT_S = 0.2
_CPU_NICENESS = 5
_MAX_EXTRA_MODELS, _IDLE_S = 3, 60  # beyond that many, a model that was loaded later and has been idle is freed


def main(topology: Topology, supervisor: Connection, gpu: Gpu | None) -> None:
    # Ctrl-C and systemd signal every process, and requests that were accepted still need this one.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    cv2.setNumThreads(1)
    if gpu is None:  # its threads would fill every core, and delay new connections before the fair queue
        os.nice(_CPU_NICENESS)
    try:
        runtime = open_runtime(gpu, topology.models, topology.settings)
        for model in topology.models:
            runtime.warm_model(model.sha256)
    except CrowncountError as error:
        supervisor.send(error)
        return
    metrics.ENGINE_STARTS.labels(runtime.device).inc()
    runtime.on_fallback = metrics.DECODE_FALLBACKS.labels(runtime.device).inc
    gc.freeze()  # or each full collection walks every imported library, while the device waits
    uvloop.run(_EngineServer(topology, runtime).serve(topology.get_engine_socket_path(gpu), supervisor))


class _EngineServer:
    def __init__(self, topology: Topology, runtime: Runtime) -> None:
        self._runtime = runtime
        self._timeout_s = topology.settings.engine_timeout_s
        self._batcher = Batcher(runtime, topology.settings.max_queue, metrics.BatcherMetrics(runtime.device))
        self._queue_depth = metrics.QUEUE_DEPTH.labels(runtime.device)
        self._permanent = {model.sha256 for model in topology.models}
        self._last_use_times = dict.fromkeys(self._permanent, 0.0)  # of each loaded model
        self._loader = ThreadPoolExecutor(1, "crowncount_load")
        self._pending: dict[ipc.IpcChannel, dict[int, PendingRequest]] = {}  # by channel and message id
        self._responses: deque[tuple[ipc.IpcChannel, int, object]] = deque()  # queued by other threads
        self._wakeup_scheduled = False

    async def serve(self, path: os.PathLike[str], supervisor: Connection) -> None:
        self._loop, runtime = asyncio.get_running_loop(), self._runtime
        await self._loop.create_unix_server(self._create_channel, os.fspath(path))
        log.info(
            "The engine is ready: %s on %s, with JPEGs decoded by %s.",
            runtime.backend,
            runtime.device,
            runtime.jpeg_decoder,
        )
        while self._batcher.failure is None and self._batcher.get_stall_time_s() < self._timeout_s:
            with suppress(BrokenPipeError):  # the supervisor is gone, and this process soon will be
                supervisor.send(None)
            self._queue_depth.set(self._batcher.pending_load)
            await asyncio.sleep(_HEARTBEAT_S)
        failure = self._batcher.failure
        log.error("The engine on %s %s.", runtime.device, "failed" if failure else "is stuck", exc_info=failure)
        os._exit(1)  # only a new process clears a CUDA error, and cleanup could hang on it

    def _create_channel(self) -> ipc.IpcChannel:
        def handle_message(message_id: int, content: InferenceRequest | Model | None) -> None:
            if isinstance(content, InferenceRequest):
                self._start_request(channel, message_id, content)
            elif isinstance(content, Model):
                self._start_loading(channel, message_id, content)
            elif abandoned := self._pending[channel].pop(message_id, None):
                self._batcher.cancel_request(abandoned)
                # A thread may still be reading the image, so the response waits until no thread holds the request.
                weakref.finalize(abandoned, self._queue_response, channel, message_id, None)

        def cancel_all_requests() -> None:
            for pending in self._pending.pop(channel).values():
                self._batcher.cancel_request(pending)

        channel = ipc.IpcChannel(handle_message, cancel_all_requests)
        self._pending[channel] = {}
        return channel

    def _start_request(self, channel: ipc.IpcChannel, message_id: int, request: InferenceRequest) -> None:
        if request.model not in self._last_use_times:
            channel.send_message(message_id, ipc.ModelNotLoaded())
            return
        self._last_use_times[request.model] = time.monotonic()
        try:
            self._pending[channel][message_id] = self._batcher.enqueue_request(
                request, partial(self._queue_response, channel, message_id)
            )
        except Unavailable as error:
            channel.send_message(message_id, error)

    def _queue_response(self, channel: ipc.IpcChannel, message_id: int, outcome: object) -> None:
        """Queue a response from any thread. The responses of a batch share one wake-up of the event loop."""
        self._responses.append((channel, message_id, outcome))
        if not self._wakeup_scheduled:
            self._wakeup_scheduled = True
            self._loop.call_soon_threadsafe(self._send_responses)

    def _send_responses(self) -> None:
        self._wakeup_scheduled = False
        self._queue_depth.set(self._batcher.pending_load)
        while self._responses:
            channel, message_id, outcome = self._responses.popleft()
            if channel in self._pending:
                self._pending[channel].pop(message_id, None)
                channel.send_message(message_id, outcome)

    def _start_loading(self, channel: ipc.IpcChannel, message_id: int, model: Model) -> None:
        if model.sha256 in self._last_use_times:  # respond here, without waiting for another model's build
            channel.send_message(message_id, self._runtime.get_precision(model.sha256))
            return
        self._unload_idle_models()
        loading = self._loader.submit(self._load_model, model)
        loading.add_done_callback(
            lambda _: self._queue_response(channel, message_id, loading.exception() or loading.result())
        )

    def _unload_idle_models(self) -> None:
        others = sorted(
            (use_time, model) for model, use_time in self._last_use_times.copy().items() if model not in self._permanent
        )
        for last_use_time, model in others[:-_MAX_EXTRA_MODELS]:
            if time.monotonic() - last_use_time > _IDLE_S and not self._batcher.is_using_model(model):
                del self._last_use_times[model]
                self._loader.submit(self._runtime.unload_model, model)

    def _load_model(self, model: Model) -> Precision:
        if model.sha256 not in self._last_use_times:
            try:
                self._runtime.load_model(model)
                self._runtime.warm_model(model.sha256)
            except CrowncountError:
                raise
            except Exception as error:  # a failed load must not stop the models that are being served
                log.exception("Loading %s failed.", model.name)
                raise EngineError(f"{model.name} cannot be loaded: {error}") from None
            self._last_use_times[model.sha256] = time.monotonic()
        return self._runtime.get_precision(model.sha256)
