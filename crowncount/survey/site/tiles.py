"""Reassembles a mosaic from its tiles.

The grid is that of the finest tile, extended over the others. Tiles cut from one raster align with it exactly, so the
model sees the same pixels as in that raster, and a crown on a tile's edge is whole. Other tiles are resampled. Where
tiles overlap, the finest with valid pixels is used.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from affine import Affine

from crowncount.errors import TooLarge
from crowncount.survey.geo.placement import MapPlacement
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.imagery.raster import Raster
from crowncount.survey.imagery.resampling import Strip
from crowncount.survey.imagery.window import Window
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.remote import RemoteFile
from crowncount.survey.site.composite import create_empty_strip, prefix_errors
from crowncount.survey.site.layout import SiteLayout, TileLayout

_OPEN_FILES = 64
_ROUNDING_PX = 0.01  # a tile that is misaligned by less is treated as aligned


@dataclass(frozen=True)
class MosaicTile:
    index: int  # in the list of files
    placement: MapPlacement
    size: tuple[int, int]
    gsd_m: float
    bright: float | None


def build_tile_layout(tiles: list[MosaicTile], names: list[str], settings: SurveySettings) -> SiteLayout:
    finest_m = min(tile.gsd_m for tile in tiles)
    tiles = sorted(tiles, key=lambda tile: round(np.log(tile.gsd_m / finest_m), 2))  # stable within 1%
    reference = tiles[0].placement
    outline = np.array([(x, y) for x in (0, 0.5, 1) for y in (0, 0.5, 1)])
    points = np.array([transform_points(outline * tile.size, tile.placement, reference) for tile in tiles])
    boxes = np.hstack([np.floor(points.min(axis=1) + _ROUNDING_PX), np.ceil(points.max(axis=1) - _ROUNDING_PX)])
    origin = boxes[:, :2].min(axis=0)
    width, height = (boxes[:, 2:].max(axis=0) - origin).tolist()
    if not width * height <= settings.max_mosaic_pixels:  # NaN if a tile lies outside the first one's CRS
        raise TooLarge(
            f"Together the tiles span over {settings.max_mosaic_pixels / 1e6:,.6g} megapixels "
            "(CROWNCOUNT_MAX_MOSAIC_PIXELS). Check that they are all of one site."
        )
    transform = Affine(*reference.transform) @ Affine.translation(*origin.tolist())
    layout = TileLayout(np.array([tile.index for tile in tiles]), boxes - np.tile(origin, 2))
    # All tiles use one scaling, as one raster would. The percentile ignores a tile with a specular highlight.
    levels = [tile.bright for tile in tiles if tile.bright]
    bright = float(np.percentile(levels, 90)) if levels else None
    return SiteLayout(names, reference.wkt, list(transform)[:6], int(width), int(height), layout, bright)


class TileCompositor:
    def __init__(
        self, site: SiteLayout, files: Sequence[Path | RemoteFile], options: Options, settings: SurveySettings
    ) -> None:
        self._site, self._files, self._options, self._settings = site, files, options, settings
        self._layout = cast(TileLayout, site.layout)
        self._open: OrderedDict[int, Raster] = OrderedDict()
        self.warnings: list[str] = []

    def render_window(self, window: Window, size: tuple[int, int], check: Callable[[], None] | None) -> Strip:
        pixels, valid = create_empty_strip(window)
        step = np.divide((self._site.width, self._site.height), size)
        boxes = self._layout.boxes / np.tile(step, 2)
        starts, ends = np.maximum(np.floor(boxes[:, :2]), window[:2]), np.minimum(np.ceil(boxes[:, 2:]), window[2:])
        for row in np.flatnonzero((starts < ends).all(axis=1)):
            part = Window(*map(int, (*starts[row], *ends[row])))
            inside = np.s_[
                part.top - window.top : part.bottom - window.top, part.left - window.left : part.right - window.left
            ]
            if valid[inside].all():
                continue
            if check:
                check()
            index = int(self._layout.indexes[row])
            with prefix_errors(self._site.names[index]):
                raster = self._open_raster(index)
                colours, mask = self._warp_tile(raster, part, step)
            self.warnings += [warning for warning in raster.warnings if warning not in self.warnings]
            cv2.copyTo(colours, mask & ~valid[inside], pixels[inside])
            valid[inside] |= mask
        return pixels, None if valid.all() else valid

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _warp_tile(self, raster: Raster, part: Window, step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a tile's pixels and mask over `part` of the grid as downsampled by `step`."""
        grid = MapPlacement(self._site.wkt, self._site.transform)
        corners = np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * part.size
        in_tile = transform_points((corners + part[:2]) * step, grid, cast(MapPlacement, raster.ground.placement))
        tile_size = np.array([raster.width, raster.height])
        size = np.clip(np.rint(tile_size / step.min()), 1, tile_size).astype(int)
        in_tile *= size / tile_size
        start = np.clip(np.floor(in_tile.min(axis=0)) - 2, 0, size - 1)  # with a margin to interpolate from
        end = np.clip(np.ceil(in_tile.max(axis=0)) + 2, start + 1, size)
        region = raster.read_unrotated(Window(*map(int, (*start, *end))), tuple(size.tolist()))

        # Within one window a change of projection is affine. OpenCV's pixel centres are at integer coordinates.
        to_region = np.linalg.lstsq(np.column_stack([corners - 0.5, np.ones(4)]), in_tile - start - 0.5)[0].T
        if np.abs((to_region - np.rint(to_region)) @ (*part.size, 1)).max() < _ROUNDING_PX:
            to_region = np.rint(to_region)
        image = np.asarray(region.image)
        mask = np.full(image.shape[:2], 255, np.uint8) if region.valid is None else region.valid
        colours = cv2.warpAffine(
            image, to_region, part.size, flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, borderMode=cv2.BORDER_REPLICATE
        )
        return colours, cv2.warpAffine(mask, to_region, part.size, flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)

    def _open_raster(self, index: int) -> Raster:
        if index not in self._open:
            if len(self._open) == _OPEN_FILES:
                self._open.popitem(last=False)[1].close()
            raster = self._open[index] = cast(Raster, open_image(self._files[index], self._options, self._settings))
            raster.get_band_reader(self._site.bright)
        self._open.move_to_end(index)
        return self._open[index]


def transform_points(points: np.ndarray, source: MapPlacement, target: MapPlacement) -> np.ndarray:
    """Transform points from the pixels of `source` to those of `target`."""
    if source.wkt != target.wkt:
        return target.to_pixels(source.to_lonlat(points))
    matrix = np.reshape(~Affine(*target.transform) @ Affine(*source.transform), (3, 3))
    return points @ matrix[:2, :2].T + matrix[:2, 2]
