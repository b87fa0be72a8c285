"""Opens a canopy height model (CHM), checks that it holds heights above the ground, and reads it in metres."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import rasterio
import shapely
from pyproj import CRS
from pyproj.exceptions import CRSError, ProjError
from rasterio.enums import ColorInterp
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from crowncount.errors import BadInput, TooLarge
from crowncount.names import format_truncated_list
from crowncount.survey.geo.placement import MapPlacement, get_outline
from crowncount.survey.imagery.bands import iterate_sample_windows
from crowncount.survey.imagery.gdal_file import GdalFile, RasterFile
from crowncount.survey.imagery.raster import reject_external_links
from crowncount.survey.imagery.window import Window
from crowncount.survey.remote import resolve_file

MAX_TREE_M = 130
_MIN_HEIGHT_M, _MAX_GROUND_M = -3, 4  # the range of a CHM's lowest values, which are those of open ground
_MAX_USUAL_TREE_M = 70
_MAX_SPIKE_M = 25  # the most by which a treetop exceeds the cells beside it
_MAX_BLOCK_PX = 64 << 20
_SAMPLE_FILES, _SAMPLE_WINDOWS = 16, 64
_METRES_PER_UNIT = {
    r"m|met(er|re)s?": 1.0,
    r"dm|decimet(er|re)s?": 0.1,
    r"cm|centimet(er|re)s?": 0.01,
    r"mm|millimet(er|re)s?": 0.001,
    r"(us|int(l|ernational)?)?(survey)?(ft|foot|feet)(us|int(l|ernational)?)?(survey)?": 0.3048,
}
# After a number, as in chm_50_cm.tif, a unit gives the size of a cell.
_UNIT_WORD = re.compile(r"(?<![a-z\d])(?<!\d[ _-])(ft(us)?|feet|[cd]m|(centi|deci)met(er|re)s)(?![a-z\d])", re.I)
_REMEDY = "Supply a canopy height model: a GeoTIFF of heights above the ground, the surface less the terrain."


@dataclass(frozen=True)
class HeightTile:
    file: RasterFile
    name: str
    placement: MapPlacement
    size: tuple[int, int]
    metres_per_unit: float
    is_unit_assumed: bool

    @contextmanager
    def open_dataset(self) -> Iterator[DatasetReader]:
        with _open_dataset(self.file, self.name) as dataset:
            yield dataset

    def read_metres(self, dataset: DatasetReader, window: Window) -> np.ndarray:
        """Return the heights in `window`, with NaN for no data, whether or not the file declares its nodata value."""
        region = rasterio.windows.Window(window.left, window.top, *window.size)
        try:
            stored, *alpha = dataset.read(window=region)
            is_missing = dataset.read_masks(1, window=region) == 0
        except RasterioError as error:
            raise BadInput(f"{self.name} is damaged or cut short.", parameter="heights") from error
        if alpha and dataset.colorinterp[1] == ColorInterp.alpha:  # GDAL makes a mask of it only for integers
            is_missing |= alpha[0] == 0
        is_missing |= (stored <= -999) | (stored >= (np.iinfo(stored.dtype).max if stored.dtype.kind in "iu" else 1e30))
        values = np.where(is_missing, np.float32(np.nan), stored).astype(np.float32)
        return (values * dataset.scales[0] + dataset.offsets[0]) * self.metres_per_unit


class CanopyHeightModel:
    """A GeoTIFF or a directory of tiles. The constructor raises BadInput if it is not a usable CHM."""

    def __init__(self, source: str | RasterFile, unit: str | None = None, name: str | None = None) -> None:
        """`unit` overrides the unit that the files declare, and `name` the name that messages give to `source`."""
        file = resolve_file(source) if isinstance(source, str) else source
        self.name = name or ("The heights file" if isinstance(file, bytes) else file.name)
        if isinstance(file, Path) and file.is_dir():
            paths = sorted(path for path in file.rglob("[!.]*") if path.suffix.lower() in (".tif", ".tiff"))
            if not paths:
                raise BadInput(f"The directory {self.name} holds no GeoTIFF. {_REMEDY}", parameter="heights")
            self.tiles = [_read_header(path, str(path.relative_to(file)), unit) for path in paths]
            _check_disjoint(self.tiles)
        else:
            self.tiles = [_read_header(file, self.name, unit)]
        self.warnings = self._check_values()

    def _check_values(self) -> list[str]:
        """Check a sample of the cells, and return a warning if the assumed unit is doubtful."""
        tiles, samples = self.tiles[:: len(self.tiles) // _SAMPLE_FILES + 1], []
        for tile in tiles:
            with tile.open_dataset() as dataset:
                for region in islice(iterate_sample_windows(dataset), _SAMPLE_WINDOWS // len(tiles)):
                    (top, bottom), (left, right) = region.toranges()
                    values = tile.read_metres(dataset, Window(left, top, right, bottom))
                    samples.append(values[~np.isnan(values)][:: values.size // 20_000 + 1])
        if not len(values := np.concatenate(samples)):
            return []
        lowest, low, high = np.percentile(values, [0.1, 10, 99]).tolist()
        if len(canopy := values[values > 1]) > 20:  # sparse trees may cover under 1% of the cells
            high = max(high, float(np.percentile(canopy, 90)))
        if lowest > _MAX_GROUND_M or low < _MIN_HEIGHT_M:
            raise make_elevation_error(self.name, lowest, high)
        if not any(tile.is_unit_assumed for tile in self.tiles):
            if high > MAX_TREE_M:
                raise make_elevation_error(self.name, lowest, high)
            return []
        is_integral = bool(high > 0 and (values == np.rint(values)).all() and len(np.unique(values)) > 8)
        if high > (_MAX_USUAL_TREE_M if is_integral else MAX_TREE_M):
            raise BadInput(
                f"{self.name} declares no unit, and its values reach {high:,.0f}, which is too tall for metres. "
                "Set `heights_unit`, or check that it does not hold heights above sea level.",
                parameter="heights_unit",
            )
        if is_integral or high > _MAX_USUAL_TREE_M:
            return [f"The heights declare no unit, and reach {high:.0f}. If that is not in metres, set `heights_unit`."]
        return []


def make_elevation_error(name: str, lowest_m: float, highest_m: float) -> BadInput:
    return BadInput(
        f"{name} runs from {lowest_m:,.0f} to {highest_m:,.0f} m, so it seems to hold heights above sea level. "
        + _REMEDY,
        parameter="heights",
    )


def find_outliers(values: np.ndarray) -> np.ndarray:
    """Return a mask of the cells that no tree explains, such as lidar returns from birds or haze.

    These are the cells above `MAX_TREE_M`, and single or paired cells that stand `_MAX_SPIKE_M` above all the others
    around them, and clusters of up to four cells that stand twice as far above.
    """
    is_outlier = values > MAX_TREE_M
    filled = np.nan_to_num(values)
    rows, columns = np.nonzero(filled - cv2.medianBlur(filled, 3) > _MAX_SPIKE_M)
    neighbourhoods = np.lib.stride_tricks.sliding_window_view(np.pad(filled, 1, "symmetric"), (3, 3))[rows, columns]
    rises = filled[rows, columns, None] - np.sort(neighbourhoods.reshape(-1, 9))
    is_outlier[rows, columns] |= (rises[:, -3] > _MAX_SPIKE_M) | (rises[:, -5] > 2 * _MAX_SPIKE_M)
    return is_outlier


@contextmanager
def _open_dataset(file: RasterFile, name: str) -> Iterator[DatasetReader]:
    message = f"{name} is missing, or is not a GeoTIFF. {_REMEDY}"
    if isinstance(file, Path) and not file.is_file():
        raise BadInput(message, parameter="heights")
    with closing(GdalFile(file)) as gdal_file, gdal_file.enable_access():
        try:
            # Overviews may be other files, which GDAL would open with any driver.
            dataset = gdal_file.open_dataset("GTiff", OVERVIEW_LEVEL="NONE")
        except (RasterioError, ValueError) as error:
            raise BadInput(message, parameter="heights") from error
        reject_external_links(dataset, file)
        yield dataset


def _read_header(file: RasterFile, name: str, unit: str | None) -> HeightTile:
    with _open_dataset(file, name) as dataset:
        if dataset.count > 2 or "complex" in dataset.dtypes[0]:
            raise BadInput(f"{name} has {dataset.count} bands, so it is a picture. {_REMEDY}", parameter="heights")
        if np.prod(dataset.block_shapes[0]) > _MAX_BLOCK_PX:
            raise TooLarge(f"{name} is stored in very large blocks. Save it as a tiled GeoTIFF.")
        no_crs = f"{name} has no coordinate reference system that is tied to the Earth. {_REMEDY}"
        if not dataset.crs or dataset.transform.is_degenerate:
            raise BadInput(no_crs, parameter="heights")
        placement = MapPlacement(dataset.crs.to_wkt(), list(dataset.transform)[:6])
        try:
            placement.to_lonlat(np.zeros((1, 2)))
        except (CRSError, ProjError) as error:
            raise BadInput(no_crs, parameter="heights") from error
        tags = {key.lower(): value for key, value in (dataset.tags() | dataset.tags(1)).items()}
        # GDAL reports the unit of a vertical CRS as the band's.
        unit = unit or dataset.units[0] or tags.get("units") or tags.get("unit")
        factor = _parse_unit(unit, name) if unit else _assume_metres(placement, name)
        return HeightTile(file, name, placement, (dataset.width, dataset.height), factor, not unit)


def _parse_unit(unit: str, name: str) -> float:
    """Return the metres in one `unit`, which is spelled as in GDAL, PROJ or ArcGIS: m, ftUS, Foot_US and so on."""
    for pattern, metres in _METRES_PER_UNIT.items():
        if re.fullmatch(pattern, re.sub(r"[\W_]", "", unit.lower())):
            return metres
    raise BadInput(f"{name} has the unknown unit '{unit[:40]}'. Set `heights_unit`.", parameter="heights_unit")


def _assume_metres(placement: MapPlacement, name: str) -> float:
    """Return 1, unless the CRS is in feet, or the file's name contains another unit.

    Neither declares the unit: a file whose CRS is in feet holds heights in feet about as often as in metres.
    """
    if match := _UNIT_WORD.search(Path(name).stem):
        raise BadInput(
            f"{name} declares no unit, but its name contains '{match[0]}'. Set `heights_unit`.",
            parameter="heights_unit",
        )
    crs = CRS(placement.wkt)
    if crs.is_projected and (axis := crs.axis_info[0]).unit_conversion_factor != 1:
        raise BadInput(
            f"The coordinate reference system of {name} is in feet ({axis.unit_name}), and the unit of its heights is "
            "not declared. Set `heights_unit` to ft or m.",
            parameter="heights_unit",
        )
    return 1.0


def _check_disjoint(tiles: list[HeightTile]) -> None:
    """Reject files that cover the same ground, such as a CHM beside its surface model, or the CHMs of two years."""
    footprints = np.array([shapely.Polygon(tile.placement.to_lonlat(get_outline(tile.size))) for tile in tiles])
    first, second = shapely.STRtree(footprints).query(footprints)
    overlaps = shapely.area(shapely.intersection(footprints[first], footprints[second]))
    is_duplicate = (first != second) & (overlaps > 0.95 * shapely.area(footprints[first]))
    is_duplicate &= overlaps > 0.3 * shapely.area(footprints[second])  # a sliver may lie in its neighbour's buffer
    if is_duplicate.any():
        names = [tiles[index].name for index in np.union1d(first[is_duplicate], second[is_duplicate])]
        raise BadInput(
            f"These height files cover the same ground: {format_truncated_list(names, 10)}. Keep only the tiles of "
            "one canopy height model in the directory.",
            parameter="heights",
        )
