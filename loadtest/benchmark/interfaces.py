"""Benchmarks each input format, output format and interface, at a typical size and at ten times that size."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import cv2

from crowncount.engines.probe import draw_canopy
from crowncount.survey.detector import BaseDetector
from crowncount.survey.export.formats import FORMATS
from loadtest.benchmark.context import BenchmarkContext, create_client
from loadtest.benchmark.load import apply_load

_TEN_TILES = (2024, 2024)
_DENSE_SPACING = 37  # about 300 crowns in a tile


def benchmark_interfaces(context: BenchmarkContext) -> None:
    with context.run_server() as server:
        _benchmark_inputs(context, server.url)
        _benchmark_outputs(context, server.url)
    _benchmark_local_interfaces(context, server.startup_s)


def _benchmark_inputs(context: BenchmarkContext, url: str) -> None:
    workload = context.workload
    real = workload.pixels, [workload.stitch_images(_TEN_TILES, seed) for seed in range(4)]
    dense = [[draw_canopy(*size, 0, _DENSE_SPACING)[..., ::-1]] for size in ((640, 640), _TEN_TILES)]
    kinds = {
        "JPEG": (real, "a.jpg", ()),
        "JPEG, multipart": (real, "a.jpg", ()),
        "Progressive JPEG": (real, "b.jpg", (cv2.IMWRITE_JPEG_PROGRESSIVE, 1)),
        "PNG": (real, "a.png", ()),
        "TIFF (LZW)": (real, "a.tif", ()),
        "JPEG, 300 crowns a tile": (dense, "c.jpg", ()),
    }
    rows = []
    for kind, (sizes, name, options) in kinds.items():
        rates = [
            apply_load(
                f"{url}/v1/detect?scale=1",
                workload.write_images(name, images, *options),
                connections,
                max(context.seconds // 2, 1),
                "multipart" in kind,
            ).rate
            for images, connections in zip(sizes, (96, 18) if context.on_gpu else (16, 3), strict=True)
        ]
        rows.append((kind, *rates))
    context.write_table("Inputs over HTTP, in images a second", ("Input", "640 px", "2,024 px"), rows)


def _benchmark_outputs(context: BenchmarkContext, url: str) -> None:
    files = [context.workload.write_mosaic(megapixels).read_bytes() for megapixels in (1, 10)]
    with create_client(url) as http:
        rows = [
            (
                format,
                *(
                    _measure_median_ms(partial(http.post, f"/v1/detect?scale=1&format={format}", content=file))
                    for file in files
                ),
            )
            for format in FORMATS
            if format != "plots_csv"
        ]
    context.write_table("One GeoTIFF over HTTP, in ms", ("Format", "1 MP", "10 MP"), rows)


def _benchmark_local_interfaces(context: BenchmarkContext, serve_s: float) -> None:
    workload = context.workload
    rows: list[Sequence[object]] = [("`serve`, from start to ready", serve_s, None)]
    rows.append(("`detect`, one tile", context.run_detect(workload.tiles[0]).seconds, None))
    photos = workload.write_images(
        "photo.jpg", [cv2.resize(workload.stitch_images((1104, 621), seed), (4000, 2250)) for seed in range(8)]
    )
    for kind, files, options in (
        ("tiles", workload.tiles, ()),
        ("9 MP photos at scale 0.276", photos, ("--scale=0.276",)),
    ):
        for count in (100, 1000):
            seconds = context.run_detect(
                _link_files(files, count, workload.temp_directory / f"{count} {kind}"), *options
            ).seconds
            rows.append((f"`detect`, a directory of {count:,} {kind}", seconds, count / seconds))
    with BaseDetector(context.model) as detector:
        images = (workload.tiles * 300)[:300]
        for name, call in (
            ("`detect` in a loop", lambda: [detector.detect(image) for image in images]),
            ("`detect_many`", lambda: list(detector.detect_many(images))),
        ):
            seconds = _measure_median_ms(call, runs=1) / 1e3
            rows.append((f"Python API, {name}, {len(images)} tiles", seconds, len(images) / seconds))
    context.write_table("Command line and Python API", ("Work", "Seconds", "Images a second"), rows)


def _link_files(files: list[Path], count: int, directory: Path) -> Path:
    directory.mkdir()
    for index in range(count):
        (directory / f"{index}.jpg").hardlink_to(files[index % len(files)])
    return directory


def _measure_median_ms(call: Callable[[], object], runs: int = 3) -> float:
    times = []
    for _ in range(runs):
        start_time = time.perf_counter()
        call()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times) * 1e3
