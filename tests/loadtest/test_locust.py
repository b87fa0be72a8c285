"""The load test must detect wrong responses. These tests do not measure speed."""

import itertools
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.images import ROOT


def make_document(count):
    return {"count": count, "counts": {"tree": count}, "image": {}, "trees": [{"box": [0, 0, 9, 9]}] * count}


@pytest.mark.parametrize(
    ("under_load", "expected_message"),
    [
        ((200, make_document(5)), "PASSED"),
        ((200, make_document(9)), "count differs"),
        ((503, {}), "Status 503"),
        ((200, {}), "FAILED"),
    ],
)
def test_exit_code_and_message_reflect_the_responses(tmp_path, under_load, expected_message):
    responses = itertools.chain([(200, make_document(5))], itertools.repeat(under_load))

    class MockService(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            status, document = next(responses)
            self.send_response(status)
            self.send_header("Content-Length", len(content := json.dumps(document).encode()))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    (tmp_path / "a.jpg").write_bytes(b"image")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockService) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        options = [
            f"--host=http://127.0.0.1:{service.server_port}",
            f"--images={tmp_path}",
            f"--html={tmp_path}/a.html",
        ]
        command = [sys.executable, "-m", "locust", "-f", ROOT / "loadtest/locustfile.py", "--headless", "-u2", "-t1"]
        completed = subprocess.run([*command, *options, "Pausing"], capture_output=True, text=True)
        service.shutdown()
    assert expected_message in completed.stderr
    assert completed.returncode == (expected_message != "PASSED")
    assert (tmp_path / "a.html").stat().st_size
