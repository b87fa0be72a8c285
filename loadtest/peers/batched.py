"""Ultralytics behind LitServe's dynamic batching. The arguments are the port, the workers and the largest batch."""

import sys
from typing import Any

import litserve
import numpy as np
from fastapi import Request

from loadtest.peers import weights


class BatchedApi(litserve.LitAPI):
    def setup(self, device: str) -> None:
        for size in range(self.max_batch_size):
            weights.predict_batch([np.zeros((640, 640, 3), np.uint8)] * (size + 1))

    def decode_request(self, request: Request) -> np.ndarray:
        form: Any = request  # LitServe passes the parsed form
        return weights.decode_image(form["file"].file.read())

    def batch(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return inputs

    def predict(self, images: list[np.ndarray]) -> list[list[list[float]]]:
        return weights.predict_batch(images)


if __name__ == "__main__":
    port, workers, batch = (int(argument) for argument in sys.argv[1:])
    server = litserve.LitServer(BatchedApi(max_batch_size=batch, batch_timeout=0.003), workers_per_device=workers)
    api_server_count = min(max(workers // 2, 1), 4)
    server.run("127.0.0.1", port, num_api_servers=api_server_count, log_level="warning", generate_client_file=False)
