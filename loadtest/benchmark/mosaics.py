"""Orthomosaics through `crowncount detect`: hectares a minute, peak memory, and agreement with one untiled pass."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx

from crowncount.engines.hardware import count_usable_cores
from crowncount.survey.detector import BaseDetector
from loadtest.agreement import compute_f1
from loadtest.benchmark import peers
from loadtest.benchmark.context import BenchmarkContext, create_fp32_detector, run_timed
from loadtest.benchmark.workload import GSD_M

_SEAM_SIDE, _SEAM_MOSAICS = 3520, 12
_HECTARES_MEGAPIXELS = 400


def benchmark_mosaics(bench: BenchmarkContext) -> None:
    rows: list[tuple[object, ...]] = []
    for megapixels, tiled in ((100, True), (1000, True), (100, False), (1000, False)):
        timing = bench.run_detect(bench.workload.write_mosaic(megapixels, tiled), "--scale=1", "--format=json")
        name = f"crowncount, {'tiled' if tiled else 'striped'}"
        rows.append((name, megapixels, timing.seconds, timing.peak_mb, json.loads(timing.stdout)["count"]))
    megapixels = 1000 if bench.on_gpu else 100  # on a CPU the larger would take SAHI many minutes
    command = [str(bench.peer_python), "-m", "loadtest.peers.weights", str(bench.workload.write_mosaic(megapixels))]
    sahi = run_timed(command, peers.build_environment(bench, bench.weights, count_usable_cores()))
    rows.append(("SAHI, tiled", megapixels, sahi.seconds, sahi.peak_mb, sahi.stdout.split()[-1]))
    bench.write_table("Orthomosaics", ("GeoTIFF", "Megapixels", "Seconds", "Peak MB", "Trees"), rows)


def benchmark_hectares(bench: BenchmarkContext, baseline: Path | None) -> None:
    """`detect` with its defaults, from start to exit. `baseline` is another checkout, which runs its own model."""
    mosaic, area_ha = bench.workload.write_mosaic(_HECTARES_MEGAPIXELS), _HECTARES_MEGAPIXELS * 1e6 * GSD_M**2 / 1e4
    timings = {"This checkout": bench.run_detect(mosaic, "--format=json")}
    if baseline:
        command = [sys.executable, "-m", "crowncount", "detect", str(mosaic), "--format=json"]
        timings["The baseline"] = run_timed(command, cwd=baseline)
    rows = [
        (name, area_ha / timing.seconds * 60, timing.seconds, timing.peak_mb, json.loads(timing.stdout)["count"])
        for name, timing in timings.items()
    ]
    header = "Code", "Hectares a minute", "Seconds", "Peak MB", "Trees"
    bench.write_table(f"A mosaic of {area_ha:.0f} ha at {GSD_M * 100:.0f} cm", header, rows)


def benchmark_seams(bench: BenchmarkContext) -> None:
    proto, untiled = onnx.load(bench.model), bench.workload.temp_directory / "untiled.onnx"
    next(entry for entry in proto.metadata_props if entry.key == "imgsz").value = str([_SEAM_SIDE] * 2)
    onnx.save(proto, untiled)
    images = [bench.workload.stitch_images((_SEAM_SIDE, _SEAM_SIDE), seed)[..., ::-1] for seed in range(_SEAM_MOSAICS)]
    with BaseDetector(bench.model) as detector:
        tiled = [detector.detect(image, scale=1).boxes for image in images]
    with create_fp32_detector(untiled) as detector:
        whole = [detector.detect(image, scale=1).boxes for image in images]
    errors = np.array([len(ours) / len(theirs) - 1 for ours, theirs in zip(tiled, whole, strict=True)])
    scores = [compute_f1(ours, theirs) for ours, theirs in zip(tiled, whole, strict=True)]
    row = (
        f"{min(map(len, whole))} to {max(map(len, whole))}",
        f"{errors.mean():+.1%} ({errors.min():+.1%} to {errors.max():+.1%})",
        f"{(np.abs(errors) <= 0.02).sum()} of {len(errors)}",
        f"{np.mean(scores):.3f} ({min(scores):.3f})",
    )
    header = "Trees in a mosaic", "Count error: mean (range)", "Within 2%", "F1 at IoU 0.5: mean (least)"
    bench.write_table(f"Tiled against untiled, on {len(images)} mosaics of {_SEAM_SIDE} px", header, [row])
