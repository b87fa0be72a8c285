"""Traces, as an OTLP collector on this machine receives them."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import Server

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def collector():
    received = []

    class SpanHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), SpanHandler) as collector_server:
        threading.Thread(target=collector_server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{collector_server.server_port}", received
        collector_server.shutdown()


def read_attributes(owner):
    return {pair.key: pair.value.string_value or pair.value.int_value for pair in owner.attributes}


def test_detection_joins_caller_trace_and_is_exported_by_shutdown(tmp_path, markers, collector):
    endpoint, received = collector
    with Server(tmp_path, "--model", markers, "--workers", 1, env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}) as server:
        response = server.detect(
            encode_image(draw_markers((640, 640), make_lattice(3))), {"traceparent": f"00-{TRACE}-{CALLER}-01"}
        )

    assert {path for path, _ in received} == {"/v1/traces"}
    batches = [batch for _, body in received for batch in ExportTraceServiceRequest.FromString(body).resource_spans]
    assert {read_attributes(batch.resource)["service.name"] for batch in batches} == {"crowncount"}
    spans = {span.name: span for batch in batches for scope in batch.scope_spans for span in scope.spans}
    request = spans.pop("POST /v1/detect")
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, CALLER)
    assert read_attributes(request)["crowncount.request_id"] == response.headers["x-request-id"]
    assert read_attributes(request)["crowncount.trees"] == 3
    assert {name: span.parent_span_id for name, span in spans.items()} == dict.fromkeys(
        ("receive", "survey", "render"), request.span_id
    )  # and none for the probes
    assert [entry["trace_id"] for entry in server.read_log_entries() if entry.get("path") == "/v1/detect"] == [TRACE]
