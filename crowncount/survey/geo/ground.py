"""The ground resolution and geographic position of an image."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from affine import Affine
from pyproj import CRS
from pyproj.exceptions import CRSError, ProjError

from crowncount.engines.pixels import ExifOrientation
from crowncount.survey.geo.placement import WGS84, MapPlacement, Placement, get_lonlat_transformer

Projection = Callable[[np.ndarray], np.ndarray]  # maps points of shape [n, 2]


@dataclass(frozen=True)
class Ground:
    """An image's resolution and position. A field is None if it is unknown."""

    gsd_xy_m: tuple[float, float] | None = None  # true ground metres per pixel, along a row and down a column
    pixel_area_m2: float | None = None  # None also where the scale varies too much to measure anything
    source: str | None = None
    estimated: bool = False
    crs: str | None = None
    placement: Placement | None = None
    why_unmapped: str = "it has no coordinate reference system and no drone position"
    north_up: ExifOrientation = ExifOrientation()  # noqa: RUF009 (a tuple)
    warnings: tuple[str, ...] = ()
    min_scale: float | None = None  # for an unknown canopy height: true lengths are this to 1 times those given
    magnification: float = 1.0  # multiplies the scale that the resolution gives

    @property
    def gsd_m(self) -> float | None:
        return math.sqrt(math.prod(self.gsd_xy_m)) if self.gsd_xy_m else None

    @property
    def to_lonlat(self) -> Projection | None:
        return self.placement.to_lonlat if self.placement else None

    @property
    def to_pixels(self) -> Projection | None:
        return self.placement.to_pixels if self.placement else None

    def with_gsd(self, gsd_m: float | None) -> Ground:
        """Return a copy with the resolution `gsd_m`, and a warning if it differs from the file's by over 5%."""
        if gsd_m is None:
            return self
        warnings = self.warnings
        if self.gsd_m and abs(gsd_m / self.gsd_m - 1) > 0.05:
            warnings += (
                f"`gsd_m` is {gsd_m:g}, and differs from the file's own {self.gsd_m:.4g} m. Area and sizes follow it.",
            )
        gsd_xy_m = (gsd_m, gsd_m)
        return replace(self, gsd_xy_m=gsd_xy_m, pixel_area_m2=gsd_m**2, source="option", warnings=warnings)


@lru_cache(maxsize=32)
def _get_crs_name(wkt: str) -> str:
    crs = CRS(wkt)
    return ":".join(authority) if (authority := crs.to_authority()) else crs.name


def measure_raster_ground(crs_wkt: str | None, transform: Affine, width: int, height: int) -> Ground:
    """Return a raster's `Ground`, measured on the ellipsoid because map units can differ from true metres."""
    if not crs_wkt or transform.is_identity or transform.is_degenerate:
        return Ground(why_unmapped="it has no coordinate reference system (CRS), or no position in one")
    try:
        get_lonlat_transformer(crs_wkt)
    except CRSError, ProjError:
        return _make_unmapped_ground("its coordinate reference system (CRS) is a local one, not tied to the Earth")

    placement = MapPlacement(crs_wkt, list(transform)[:6])
    radius_px = 50  # pixels on each side of the centre
    offsets = np.array([[-radius_px, 0], [0, -radius_px], [radius_px, 0], [0, radius_px]])
    ends = placement.to_lonlat(offsets + np.array([width / 2, height / 2]))
    azimuths, _, lengths = WGS84.inv(*ends[:2].T, *ends[2:].T)
    if not np.all(np.isfinite(lengths) & (lengths > 0)):
        return _make_unmapped_ground("its position lies outside its coordinate reference system (CRS)")
    gsd_x, gsd_y = (lengths / (2 * radius_px)).tolist()
    east, north = np.sin(np.radians(azimuths)).tolist(), np.cos(np.radians(azimuths)).tolist()
    swap = abs(north[0]) > abs(east[0]) + 1e-3
    return Ground(
        gsd_xy_m=(gsd_x, gsd_y),
        pixel_area_m2=gsd_x * gsd_y * abs(east[0] * north[1] - east[1] * north[0]),
        source="geotiff",
        crs=_get_crs_name(crs_wkt),
        placement=placement,
        north_up=ExifOrientation(swap, mirror_x=east[swap] < 0, mirror_y=north[not swap] > 0),
    )


def _make_unmapped_ground(reason: str) -> Ground:
    return Ground(why_unmapped=reason, warnings=(f"The raster cannot be placed or measured: {reason}.",))
