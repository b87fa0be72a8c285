"""Connection limits that apply before authentication, on a service with an open file limit of 1,024."""

import resource
import socket
import sys
from contextlib import ExitStack

import pytest

from tests.support.server import Server

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory, markers):
    command = "prlimit", "--nofile=1024", sys.executable, "-m", "crowncount"
    directory, env = tmp_path_factory.mktemp("server"), {"CROWNCOUNT_UPLOAD_TIMEOUT_S": 3}
    with Server(directory, "--model", markers, "--workers", 1, command=command, env=env) as running:
        yield running


def open_connection(server):
    return socket.create_connection(("127.0.0.1", server.port), 60)


@pytest.mark.parametrize("extra", [b"a: " + b"a" * 70_000 + b"\r\n", b"a: a\r\n" * 300], ids=["long", "many"])
def test_oversized_headers_return_431(server, extra):
    with open_connection(server) as connection:
        connection.sendall(HEALTH + extra + b"\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize(
    "request_prefix",
    [
        b"GET /",
        HEALTH + b"a: ",
        HEALTH + b"\r\n" + HEALTH + b"a: ",
        HEALTH + b"Transfer-Encoding: chunked\r\n\r\n0\r\na: ",
    ],
    ids=["path", "header", "second request", "trailer"],
)
def test_unterminated_headers_close_the_connection(server, request_prefix):
    with open_connection(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(request_prefix)
        for _ in range(30):
            connection.sendall(b"a" * 1_000_000)
    assert '"level":"error"' not in server.log.read_text()


def test_idle_connections_are_evicted_and_time_out(server):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with ExitStack() as stack:
        idle = [stack.enter_context(open_connection(server)) for _ in range(1100)]
        assert server.get_status("/healthz") == 200
        assert {connection.recv(1) for connection in idle} == {b""}
