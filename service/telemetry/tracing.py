"""OpenTelemetry traces. FastAPI exports them only if the OTEL_* variables name an endpoint."""

import os
import time

from fastapi.telemetry import TelemetryConfig
from opentelemetry import trace
from starlette.types import Scope

from crowncount.service.telemetry import metrics

PROBE_PATHS = {"/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"}
_tracer = trace.get_tracer("crowncount")


def build_telemetry_config() -> TelemetryConfig:
    os.environ.setdefault("OTEL_SERVICE_NAME", "crowncount")
    return {
        "auto_configure": True,
        "metrics": False,  # /metrics has them, summed over the processes
        "logs": False,
        "operation_spans": False,
        "exclude": lambda scope: scope["path"] in PROBE_PATHS,
    }


def link_trace(scope: Scope) -> None:
    """Add the trace id to the request's log entry, and the request id to its span."""
    span = trace.get_current_span()
    if span.is_recording():
        scope["trace_id"] = trace.format_trace_id(span.get_span_context().trace_id)
        span.set_attributes({f"crowncount.{name}": scope[name] for name in ("request_id", "trees") if name in scope})


class StageTimer:
    """Records the duration of one stage of detection in the metrics and in the request's trace."""

    def __init__(self, name: str) -> None:
        self._name, self._histogram = name, metrics.STAGE.labels(name)

    def record_duration(self, seconds: float) -> None:
        """Record a stage that has just ended. The span is backdated, so that untraced requests create none."""
        self._histogram.observe(seconds)
        if trace.get_current_span().is_recording():
            _tracer.start_span(self._name, start_time=time.time_ns() - int(seconds * 1e9)).end()
