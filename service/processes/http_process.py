"""A process that serves HTTP on one listening socket."""

import socket
from contextlib import suppress
from multiprocessing.connection import Connection

import cv2
import uvicorn

from crowncount.service.http import connections
from crowncount.service.http.app import create_app
from crowncount.service.processes.topology import Topology


def main(topology: Topology, supervisor: Connection, listener: socket.socket) -> None:
    cv2.setNumThreads(1)
    settings = topology.settings
    connections.HttpConnection.configure_limits(settings.upload_timeout_s)
    config = uvicorn.Config(
        create_app(topology, is_draining=lambda: server.should_exit, on_started=lambda: supervisor.send(None)),
        log_config=None,
        access_log=False,
        server_header=False,
        http=connections.HttpConnection,
        ws="none",
        timeout_keep_alive=75,  # longer than a proxy's, so that the proxy is the one to close
        timeout_lame_duck=settings.drain_s,
        timeout_graceful_shutdown=settings.shutdown_s,
    )
    server: uvicorn.Server = uvicorn.Server(config)
    with suppress(KeyboardInterrupt):  # uvicorn raises it again once it has drained
        server.run([listener])
