"""Prints the service's OpenAPI document without starting a server. The console's types are generated from it."""

import json
import os
import tempfile
from pathlib import Path

from crowncount.service.http.app import create_app
from crowncount.service.processes.topology import Topology
from crowncount.service.settings import Settings

with tempfile.TemporaryDirectory() as directory:
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory
    topology = Topology(Settings(data_dir=directory), models=(), gpus=(), run_directory=Path(directory))
    print(json.dumps(create_app(topology, lambda: False, lambda: None).openapi()))
