"""Real database and S3 servers on loopback. .ci/install-stores installs them."""

import getpass
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pymysql
import pytest

from loadtest.faults.programs import PostgresServer, run_seaweedfs
from loadtest.servers import find_free_port
from tests.support.server import wait_until


def require_dependency(present, description):
    """Skip the test if a dependency is absent, or fail it in CI, which must run every test."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"it needs {description}: see .ci/install-*")
    return present


def find_program(name):
    return require_dependency(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"), name)


@contextmanager
def run_postgres():
    require_dependency(
        os.geteuid() == 0 and list(Path("/usr/lib/postgresql").glob("*/bin/initdb")), "PostgreSQL, and root"
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)  # the server runs as a user of its own
        server = PostgresServer(Path(directory, "postgres"))
        server.start()
        try:
            yield server
        finally:
            server.stop()


class MariaDb:
    def __init__(self, directory):
        self._directory, self._port = directory, find_free_port()
        self._options = ["--no-defaults", f"--datadir={directory}/db", f"--user={getpass.getuser()}"]
        self._options += ["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M"]
        install = [find_program("mariadb-install-db"), *self._options, "--auth-root-authentication-method=normal"]
        subprocess.run(install, check=True, capture_output=True)
        self.url = f"mysql://root@127.0.0.1:{self._port}/test"  # its character set is latin1, as on many servers

    def start(self):
        listen = ["--bind-address=127.0.0.1", f"--port={self._port}", f"--socket={self._directory}/socket"]
        self._process = subprocess.Popen([find_program("mariadbd"), *self._options, *listen], stderr=subprocess.DEVNULL)
        wait_until(self._accepts_connections)

    def _accepts_connections(self):
        with suppress(pymysql.OperationalError), pymysql.connect(host="127.0.0.1", port=self._port, user="root"):
            return True

    def stop(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def run_mariadb():
    with tempfile.TemporaryDirectory() as directory:
        server = MariaDb(directory)
        server.start()
        try:
            yield server
        finally:
            server.stop()


def run_s3_server():
    find_program("weed")
    return run_seaweedfs()
