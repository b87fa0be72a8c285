"""Opens many files as one image. `fit_site` computes their layout once, and `open_site` reads them through it."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from affine import Affine

from crowncount.errors import BadInput
from crowncount.survey.geo.ground import measure_raster_ground
from crowncount.survey.geo.placement import MapPlacement
from crowncount.survey.imagery.bands import GREYSCALE_WARNING, NoVisibleBands
from crowncount.survey.imagery.opening import NOT_VISIBLE_WARNING, open_image
from crowncount.survey.imagery.photo import Photo
from crowncount.survey.imagery.raster import Raster
from crowncount.survey.imagery.source import ImageSource
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.remote import RemoteFile
from crowncount.survey.site.composite import CompositeSource
from crowncount.survey.site.layout import FlightLayout, SiteLayout, format_exclusions
from crowncount.survey.site.photos import PhotoCompositor
from crowncount.survey.site.sensors import NOT_VISIBLE, find_false_colour_tiles, find_other_cameras
from crowncount.survey.site.tiles import MosaicTile, TileCompositor, build_tile_layout

_SINGLE_PHOTO_OPTIONS = ("gsd_m", "canopy_height_m", "heading_deg")


def fit_site(
    files: Sequence[Path | RemoteFile],
    options: Options,
    settings: SurveySettings,
    names: Sequence[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> SiteLayout:
    """Compute the layout of georeferenced tiles, or of overlapping photos.

    An unusable tile is an error, because it would leave a hole in the count. An unusable photo is excluded, because
    other photos cover its ground. Files of other sensors are excluded too. `progress` receives the completed and total
    steps, and may raise to cancel.
    """
    file_names = [file.name for file in files] if names is None else list(names)
    report = progress or (lambda done, total: None)
    tiles: list[MosaicTile] = []
    greyscale: list[MosaicTile] = []
    cameras, unusable, excluded = {}, {}, {}

    def open_file(index: int) -> ImageSource:
        report(0, 1)
        return open_image(files[index], Options(bands=options.bands), settings)

    for index in range(len(files)):
        try:
            with closing(open_file(index)) as source:
                ground, size = source.ground, (source.width, source.height)
                if isinstance(source, Raster) and isinstance(ground.placement, MapPlacement) and ground.gsd_m:
                    tile = MosaicTile(index, ground.placement, size, ground.gsd_m, source.get_band_reader().bright)
                    (greyscale if GREYSCALE_WARNING in source.warnings else tiles).append(tile)
                elif isinstance(source, Photo) and source.camera and source.camera.lonlat:
                    cameras[index] = source.camera
                else:
                    unusable[index] = "It has no position on the ground."
        except NoVisibleBands as error:
            excluded[index] = str(error)
        except BadInput as error:
            unusable[index] = str(error)
    if tiles or cameras:
        excluded = dict.fromkeys([*excluded, *(tile.index for tile in greyscale)], NOT_VISIBLE)
    elif greyscale:
        tiles = greyscale
    else:
        unusable |= excluded

    if tiles and cameras:
        raise BadInput(
            f"{file_names[tiles[0].index]} is a map and {file_names[min(cameras)]} is a photo. "
            "`as_one` takes the tiles of one mosaic, or the photos of one flight, and not both."
        )
    if cameras:
        from crowncount.survey.site.flight import fit_flight  # only flights need SciPy, which is slow to import

        excluded |= unusable | find_other_cameras(cameras)
        cameras = {index: camera for index, camera in cameras.items() if index not in excluded}
        site = fit_flight(files, file_names, cameras, excluded, settings, report)
        if not any(camera.is_visible_light for camera in cameras.values()):
            site.warnings.append(NOT_VISIBLE_WARNING)
        if unused := [f"`{name}`" for name in _SINGLE_PHOTO_OPTIONS if getattr(options, name) is not None]:
            site.warnings.append(f"A flight is measured from its overlaps, and takes no {' or '.join(unused)}.")
        return site
    if unusable:
        index, reason = next(iter(unusable.items()))
        suffix = f" In all, {len(unusable)} of the {len(files)} files cannot be used." if len(unusable) > 1 else ""
        raise BadInput(f"{file_names[index]} cannot be part of a site. {reason}{suffix}")
    if not tiles:
        raise BadInput("A site needs at least one file.")
    excluded |= find_false_colour_tiles(tiles, file_names, open_file)
    site = build_tile_layout([tile for tile in tiles if tile.index not in excluded], file_names, settings)
    return replace(site, left_out=sorted(excluded.items()), warnings=format_exclusions(excluded, file_names))


def open_site(
    site: SiteLayout, files: Sequence[Path | RemoteFile], options: Options, settings: SurveySettings
) -> ImageSource:
    """Return the site as one image. `files` are those given to `fit_site`, and each is opened on demand."""
    ground = measure_raster_ground(site.wkt, Affine(*site.transform), site.width, site.height)
    if isinstance(site.layout, FlightLayout):
        ground = replace(ground, source="drone", estimated=True, magnification=site.magnification)
        return CompositeSource(site, ground, PhotoCompositor(site, files, settings))
    return CompositeSource(site, ground.with_gsd(options.gsd_m), TileCompositor(site, files, options, settings))
