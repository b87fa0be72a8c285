"""Conversions between pixels and longitude and latitude, as serialisable data. Points have the shape [n, 2]."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from pyproj import Geod, Transformer

WGS84 = Geod(ellps="WGS84")


@lru_cache(maxsize=32)
def get_lonlat_transformer(crs: str) -> Transformer:
    return Transformer.from_crs(crs, "EPSG:4326", always_xy=True)


@dataclass(frozen=True)
class MapPlacement:
    """The position of a raster in a map projection."""

    wkt: str
    transform: list[float]  # the six terms of the affine map from pixels to the projection's units

    def to_lonlat(self, points: np.ndarray) -> np.ndarray:
        lon, lat = get_lonlat_transformer(self.wkt).transform(*apply_homography(self._matrix, points).T.tolist())
        with np.errstate(invalid="ignore"):
            return np.column_stack([(np.array(lon) + 180) % 360 - 180, lat])

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        lon, lat = points.T.tolist()
        projected = get_lonlat_transformer(self.wkt).transform(lon, lat, direction="INVERSE")
        return apply_homography(np.linalg.inv(self._matrix), np.column_stack(projected))

    @property
    def _matrix(self) -> np.ndarray:
        return np.reshape([*self.transform, 0, 0, 1], (3, 3))


@dataclass(frozen=True)
class CameraPlacement:
    """The position of a photo of level ground."""

    lonlat: list[float]  # of the camera
    to_north_east: list[list[float]]  # the homography from pixels to metres from the camera

    def to_lonlat(self, points: np.ndarray) -> np.ndarray:
        north, east = apply_homography(np.array(self.to_north_east), points).T
        lon, lat = np.tile(self.lonlat, (len(points), 1)).T.tolist()
        bearings = np.degrees(np.arctan2(east, north))
        return np.column_stack(WGS84.fwd(lon, lat, bearings.tolist(), np.hypot(north, east).tolist())[:2])

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        bearings, _, distances = WGS84.inv(*np.tile(self.lonlat, (len(points), 1)).T.tolist(), *points.T.tolist())
        directions = np.column_stack([np.cos(np.radians(bearings)), np.sin(np.radians(bearings))])
        return apply_homography(np.linalg.inv(self.to_north_east), directions * np.array(distances)[:, None])


Placement = MapPlacement | CameraPlacement


def get_outline(size: tuple[int, ...]) -> np.ndarray:
    """Return the corners of an image of `size`, clockwise from the top left."""
    return np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float) * size


def apply_homography(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    x, y, depth = (row[0] * points[:, 0] + row[1] * points[:, 1] + row[2] for row in homography)
    return np.column_stack([x / depth, y / depth])
