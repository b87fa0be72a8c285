"""`crowncount detect`."""

import gc
import os
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from crowncount.cli.flags import add_option_flags
from crowncount.cli.terminal import (
    Author,
    Client,
    Device,
    Format,
    Logo,
    Output,
    SurveyDate,
    Title,
    create_progress_bar,
    print_error,
)
from crowncount.errors import BadInput
from crowncount.survey.options import Options


@add_option_flags
def detect(
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE...", help="Files, s3:// or https:// URLs, or directories to search.")
    ],
    output: Output = None,
    model: Annotated[Path | None, typer.Option(help="An .onnx or .pt file. Default: the bundled model.")] = None,
    plots: Annotated[
        str | None, typer.Option(help="A file or URL of stands: GeoJSON, GeoPackage, Shapefile or KML.")
    ] = None,
    as_one: Annotated[
        bool, typer.Option("--as-one", help="Count a mosaic's tiles, or a flight's photos, as one site.")
    ] = False,
    checks: Annotated[
        int | None, typer.Option(help="Draw this many patches to check, as the layer 'checks' of a .gpkg.")
    ] = None,
    heights: Annotated[str | None, typer.Option(help="A file or URL of a canopy height model, as a GeoTIFF.")] = None,
    classifier: Annotated[
        str | None, typer.Option(metavar="FILE|bundled", help="Name the species with this classifier.")
    ] = None,
    format: Format = None,
    device: Device = None,
    title: Title = None,
    client: Client = None,
    author: Author = None,
    survey_date: SurveyDate = None,
    logo: Logo = None,
    **options: Any,
) -> None:
    """Find, name and count the trees in photos and orthomosaics."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the engine uses every core, and idle BLAS threads spin
    gc.disable()  # collecting during imports, and the imported objects again at exit, took a sixth of a short run
    from crowncount.api import Classifier, Detector, Plots
    from crowncount.cli import tables
    from crowncount.cli.outputs import Outputs, find_images
    from crowncount.survey.checking.sampling import MAX_PATCHES
    from crowncount.survey.inventory.report_details import ReportDetails
    from crowncount.survey.inventory.result import Result
    from crowncount.survey.inventory.survey import Survey
    from crowncount.survey.remote import get_display_path, is_url

    gc.freeze()
    gc.enable()
    Options.parse(options)
    report = ReportDetails(counted_on=date.today())
    report = report.with_options(logo, title=title, client=client, author=author, survey_date=survey_date)
    urls = dict.fromkeys(filter(is_url, images))
    files: list[str | Path] = [*find_images([Path(image) for image in images if image not in urls]), *urls]
    is_set = not as_one and (len(images) > 1 or Path(images[0]).is_dir())
    paths = list(map(get_display_path, files))
    inputs = [Path(path) for path in (*files, plots, heights) if path and not is_url(path)]
    outputs = Outputs(output or [], format, inputs, plots is not None, paths if is_set else ())
    if checks is not None and (is_set or "gpkg" not in outputs.formats or not 0 < checks <= MAX_PATCHES):
        raise BadInput(
            f"`checks` takes 1 to {MAX_PATCHES:,} patches, of one image or `as_one`, and needs -o NAME.gpkg."
        )
    arguments: dict[str, Any] = {"plots": plots and Plots.read(plots), "heights": heights, "formats": outputs.formats}
    arguments["classifier"] = None if classifier is None else Classifier.load(classifier)

    outcomes: list[tuple[Path, Result | BadInput]] = []
    with create_progress_bar() as bar:
        task = bar.add_task("Loading the model", total=len(files))
        fractions: dict[str | Path, float] = {}

        def report_progress(file: str | Path, done_count: int, tile_count: int) -> None:
            bar.advance(task, done_count / tile_count - fractions.get(file, 0))
            fractions[file] = done_count / tile_count

        with Detector(model, device) as detector:
            bar.update(task, description="Counting", total=1 if as_one else len(files))
            if as_one:
                site = detector.detect_as_one(
                    files, progress=partial(report_progress, files[0]), **arguments, **options
                )
                site_path = os.path.commonpath(paths if all(map(is_url, files)) else map(Path.absolute, paths))
                outcomes.append((paths[0], replace(site, file=Path(site_path))))
            else:
                for file, outcome in detector.detect_many(files, progress=report_progress, **arguments, **options):
                    report_progress(file, 1, 1)
                    outcomes.append((get_display_path(file), outputs.write_pictures(outcome) if is_set else outcome))

    survey = Survey.of_set(outcomes)
    failures = survey.failures or []
    if survey.results and not is_set:
        result = replace(survey.results[0], image_index=None)
        survey = Survey([result.with_patches(checks) if checks else result])
    if survey.results and not format:
        tables.print_survey(survey)
    tables.print_warnings(survey)
    for name, reason in failures:
        print_error(f"Failed: {name}: {reason}")
    if survey.results:
        outputs.write(replace(survey, report=report))
    if failures:
        if is_set:
            print_error(f"{len(failures)} of {len(files)} images failed.")
        raise typer.Exit(1)
