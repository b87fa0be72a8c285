"""`crowncount dataset`: prepares video, orthophotos and labels for training."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from crowncount.cli import terminal
from crowncount.errors import BadInput

if TYPE_CHECKING:
    from crowncount.training.dataset import Dataset
    from crowncount.training.dataset.page import ReportTable

app = typer.Typer(help="Prepare labelled imagery for training.", no_args_is_help=True)

_DATA_HELP = "A data.yaml, a COCO file, or a directory with YOLO, Pascal VOC, COCO or labelme labels."
DataArgument = Annotated[Path, typer.Argument(help=_DATA_HELP)]
DataListArgument = Annotated[list[Path], typer.Argument(metavar="DATA...", help=f"{_DATA_HELP} Several are merged.")]
OutOption = Annotated[Path, typer.Option("--out", "-o", help="A new or empty directory.")]
SeedOption = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
RenameOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN=CLASS", help="Rename or join classes, as in 'Quercus*=oak'. The first match wins."),
]
GsdOption = Annotated[
    float | None, typer.Option("--gsd-m", help="Metres per pixel, for images whose resolution is unknown.")
]
ComparePixelsOption = Annotated[
    bool, typer.Option("--compare-pixels/--no-compare-pixels", help="Also find related images by what they show.")
]


@app.command()
def frames(
    videos: Annotated[list[Path], typer.Argument(help="Video files.")],
    out: OutOption,
    fps: Annotated[float, typer.Option(help="Frames to take from each second.")] = 3,
    max_ssim: Annotated[
        float, typer.Option(min=0, max=1, help="Drop a frame more like the last one kept than this; 1 drops none.")
    ] = 0.8,
    min_sharpness: Annotated[
        float, typer.Option(min=0, max=1, help="Drop a frame below this fraction of its neighbours' sharpness.")
    ] = 0.5,
) -> None:
    """Take frames from video for labelling, skipping blurred and repeated ones."""
    from crowncount.training.dataset.cutting.video import extract_frames
    from crowncount.training.dataset.page import ReportTable

    with terminal.stderr_console.status("Reading video"):
        frame_counts = extract_frames(videos, out, fps=fps, max_ssim=max_ssim, min_sharpness=min_sharpness)
    rows = [[row.video.name, *map(str, (row.written, row.blurred, row.repeated))] for row in frame_counts]
    table = ReportTable("Frames", f"Written to {out}.", ["Video", "Kept", "Blurred", "Repeated"], rows)
    print_tables([table], [counts.warning for counts in frame_counts if counts.warning])


@app.command()
def tiles(
    rasters: Annotated[list[Path], typer.Argument(help="GeoTIFFs, or directories of them.")],
    out: OutOption,
    labels: Annotated[
        list[Path] | None,
        typer.Option(help="Crown outlines in any CRS (GeoJSON, GeoPackage, Shapefile), or a corrected survey."),
    ] = None,
    labelled: Annotated[
        Path | None, typer.Option(help="Polygons around the ground where every crown is outlined. Only that is cut.")
    ] = None,
    field: Annotated[
        str | None, typer.Option(help="The outlines' field for the species, or for the id in --species-table.")
    ] = None,
    species_table: Annotated[Path | None, typer.Option(help="A CSV file that gives the species of each id.")] = None,
    key_column: Annotated[str | None, typer.Option(help="The table's id column.", show_default="--field")] = None,
    species_column: Annotated[str, typer.Option(help="The table's species column.")] = "species",
    unidentified: Annotated[str | None, typer.Option(help="The name for crowns that have no species.")] = None,
    rename: RenameOption = None,
    size: Annotated[
        int | None,
        typer.Option(
            min=32, max=8192, help="The side of a tile, in pixels.", show_default="1024; less on a small site"
        ),
    ] = None,
    overlap: Annotated[int, typer.Option(min=0, help="Pixels that neighbouring tiles share.")] = 0,
    gsd_m: Annotated[float | None, typer.Option(help="Resample to this many metres per pixel.")] = None,
    keep_background: Annotated[
        bool, typer.Option("--keep-background", help="Keep tiles with no crown or, without labels, no vegetation.")
    ] = False,
) -> None:
    """Cut orthophotos into tiles, with labels from crown outlines."""
    from crowncount.training.dataset.cutting.outlines import read_outlines
    from crowncount.training.dataset.cutting.species_table import read_species_table
    from crowncount.training.dataset.cutting.tiles import cut_tiles

    if not labels and (field or species_table or unidentified or rename or labelled):
        raise BadInput("`labelled` and the species options need crown outlines: pass `labels`.")
    table = None
    if species_table:
        if not field:
            raise BadInput("`species_table` needs `field`, to say which field of the outlines holds the id.")
        table = read_species_table(species_table, key_column or field, species_column)
    outlines = read_outlines(labels, field, table, unidentified, rename or (), labelled) if labels else None
    with terminal.stderr_console.status("Cutting tiles"):
        dataset = cut_tiles(rasters, out, outlines, size=size, overlap=overlap, gsd_m=gsd_m, background=keep_background)
    _print_summary(dataset, out)


@app.command()
def split(
    data: DataListArgument,
    out: OutOption,
    ratios: Annotated[str, typer.Option(help="Train, val and test.")] = "8:1:1",
    rename: RenameOption = None,
    gsd_m: GsdOption = None,
    by_pixels: ComparePixelsOption = True,
    seed: SeedOption = 0,
) -> None:
    """Make train, val and test splits that share no ground and keep each class's proportion."""
    from crowncount.training.dataset import splitting, writing
    from crowncount.training.dataset.formats.annotations import parse_number

    writing.check_empty_directory(out)
    fractions = [parse_number(part, "`ratios`, as in 8:1:1") for part in ratios.split(":")]
    with terminal.stderr_console.status("Finding related images"):
        merged = _load_and_merge(data, rename, gsd_m)
        dataset = splitting.split_dataset(merged, fractions, seed=seed, by_pixels=by_pixels)
    _print_summary(writing.write_dataset(dataset, out), out)


@app.command()
def augment(
    data: DataArgument,
    out: OutOption,
    copies: Annotated[int, typer.Option(min=1, max=100, help="Variants to add for each image.")] = 4,
    species: Annotated[list[str] | None, typer.Option(help="Only images that hold this species.")] = None,
    seed: SeedOption = 0,
) -> None:
    """Add rotated, flipped, scaled and brightened copies to the train split of data that is already split."""
    from crowncount.training.dataset import augmenting, load

    with terminal.stderr_console.status("Augmenting"):
        dataset = augmenting.augment_dataset(load(data), out, copies=copies, species=species or (), seed=seed)
    _print_summary(dataset, out)


@app.command()
def convert(
    data: DataListArgument,
    out: OutOption,
    to: Annotated[Literal["yolo", "voc", "coco"], typer.Option(help="The label format to write.")] = "yolo",
    rename: RenameOption = None,
    gsd_m: GsdOption = None,
) -> None:
    """Write the data in another label format, keeping its splits."""
    from crowncount.training.dataset.writing import LabelFormat, write_dataset

    _print_summary(write_dataset(_load_and_merge(data, rename, gsd_m), out, LabelFormat(to)), out)


@app.command()
def summary(
    data: DataArgument,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="An HTML page with a contact sheet.")] = None,
    by_pixels: ComparePixelsOption = True,
) -> None:
    """Check the labels, count images and crowns, and look for images that leak between splits."""
    from crowncount.files import write_atomically
    from crowncount.training.dataset import load
    from crowncount.training.dataset.summary import (
        build_tables,
        collect_warnings,
        get_leak_warnings,
        render_contact_sheet,
    )

    if out:
        check_report_path(out, ".html")
    dataset = load(data)
    with terminal.stderr_console.status("Looking for leaks"):
        warnings = collect_warnings(dataset) + get_leak_warnings(dataset, by_pixels=by_pixels)
    print_tables(build_tables(dataset), warnings)
    if out:
        write_atomically(out, render_contact_sheet(dataset, f"Dataset {data}", warnings))


def check_report_path(path: Path, *suffixes: str) -> None:
    from crowncount.training.dataset.writing import check_writable

    if path.suffix.lower() not in suffixes or path.is_dir():
        raise BadInput(f"Cannot write {path}: give a file name that ends in {' or '.join(suffixes)}.")
    check_writable(path)


def print_tables(tables: Iterable[ReportTable], warnings: Iterable[str]) -> None:
    """Print tables, and warnings to standard error."""
    from rich import box
    from rich.table import Table as Grid

    for table in tables:
        grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, heading in enumerate(table.header):
            grid.add_column(
                terminal.escape_control_characters(heading), justify="right" if index else "left", overflow="fold"
            )
        for row in table.rows:
            grid.add_row(*map(terminal.escape_control_characters, row))
        terminal.stdout_console.print(terminal.escape_control_characters(table.title), style="bold", soft_wrap=True)
        terminal.stdout_console.print(terminal.escape_control_characters(table.note), style="dim", soft_wrap=True)
        if not terminal.stdout_console.is_terminal:  # do not wrap when redirected to a file
            grid.width = terminal.stdout_console.measure(
                grid, options=terminal.stdout_console.options.update_width(1000)
            ).maximum
        terminal.stdout_console.print(grid, crop=False)
    for warning in warnings:
        terminal.print_error(f"Warning: {warning}", style="yellow")


def _load_and_merge(paths: list[Path], rules: list[str] | None, gsd_m: float | None) -> Dataset:
    from crowncount.training.dataset import load
    from crowncount.training.dataset.species import merge_datasets

    return merge_datasets([load(path) for path in paths], rules or ()).with_default_gsd(gsd_m)


def _print_summary(dataset: Dataset, out: Path) -> None:
    from crowncount.training.dataset.summary import build_tables, collect_warnings

    print_tables(build_tables(dataset), collect_warnings(dataset))
    typer.echo(f"Written to {out}.")
