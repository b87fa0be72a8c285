"""Bundle adjustment: refines the camera poses and triangulates the matched points.

The poses and the points are optimised together until each point lies on the rays that observe it. The GPS position,
recorded height and recorded tilt are weak priors, which fix the flight's location, scale and level. Recorded headings
are not used: they follow from the image motion between photos, which also corrects a photo that was rotated in a
viewer.

Positions are metres north, east and down. A slope is a ray's north and east displacement per metre down.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial.transform import Rotation

from crowncount.survey.site.matching import Keypoints, Observations, PairMatches

# The expected slope residual in each iteration. As it decreases, false matches lose their weight.
_TOLERANCES = (*np.geomspace(0.1, 0.002, 9), 0.002, 0.002, 0.002)
_MAX_RESIDUAL = 0.008
_RANSAC_TOLERANCE = 0.03  # of a slope
_DEPTH_RANGE = 0.2, 5  # of a point, as multiples of the canopy's typical distance
_STEP_RAD = 1.0  # damps a camera's rotation in one iteration


class CameraPoses(NamedTuple):
    positions: np.ndarray
    attitudes: np.ndarray  # rotations from each photo's axes (top, right, optical axis) to north, east and down


class BundleSolution(NamedTuple):
    poses: CameraPoses
    points: np.ndarray
    inlier_mask: np.ndarray  # one value for each observation


def estimate_initial_poses(
    recorded: CameraPoses, keypoints: Sequence[Keypoints], matches: Sequence[PairMatches]
) -> tuple[CameraPoses, float]:
    """Return poses with approximate headings, and the typical distance to the canopy, from matches and GPS.

    As complex numbers, the slopes of matched points in two photos differ by a rotation and a translation. The
    translation is the second camera's position as seen from the first. Compared with the GPS baseline, its direction
    gives the first camera's heading and its length gives the distance to the canopy.
    """
    votes, baselines, shifts = np.zeros(len(recorded.positions), complex), [], []
    for pair in matches:
        first, second = (
            _to_slopes(keypoints[photo].rays[matched] @ recorded.attitudes[photo].T) @ (1, 1j)
            for photo, matched in ((pair.first, pair.first_indexes), (pair.second, pair.second_indexes))
        )
        rotation, shift = _fit_rigid_motion(first, second)
        baseline = (recorded.positions[pair.second] - recorded.positions[pair.first])[:2] @ (1, 1j)
        vote = np.exp(1j * np.angle(baseline * np.conj(shift))) * abs(shift) ** 2
        votes[pair.first] += vote
        votes[pair.second] += vote * rotation
        baselines.append(abs(baseline))
        shifts.append(abs(shift))
    distance_m = np.quantile(
        np.divide(baselines, np.maximum(shifts, 1e-6)), 0.5, weights=np.add(shifts, 1e-6), method="inverted_cdf"
    )
    rotations = Rotation.from_rotvec(np.outer(np.angle(votes), (0, 0, 1))).as_matrix()
    return CameraPoses(recorded.positions, rotations @ recorded.attitudes), float(distance_m)


def adjust_bundle(
    start: CameraPoses, errors: np.ndarray, observed: Observations, distance_m: float, check: Callable[[], None]
) -> BundleSolution:
    """Run Gauss-Newton with Cauchy weights. `errors` has each camera's prior errors: 3 of position and 2 of tilt."""
    positions, attitudes = start.positions.copy(), start.attitudes
    tilt_change = np.zeros((len(positions), 2))
    view_counts = np.bincount(observed.points)
    slopes = _to_slopes(_rotate_rays(attitudes, observed))
    on_plane = positions[observed.photos] + distance_m * np.column_stack([slopes, np.ones(len(slopes))])
    points = np.column_stack([np.bincount(observed.points, axis) / view_counts for axis in on_plane.T])

    for tolerance in _TOLERANCES:
        check()
        residuals, by_camera, by_point = _compute_jacobians(CameraPoses(positions, attitudes), points, observed)
        weights = _get_cauchy_weights(np.linalg.norm(residuals, axis=1), tolerance)
        drift = np.column_stack([positions - start.positions, tilt_change, np.zeros(len(positions))])
        priors = np.column_stack(
            [_get_cauchy_weights(drift[:, :5], 2 * errors) * 4, np.full(len(positions), _STEP_RAD**-2)]
        )
        camera_steps, point_steps = _solve_steps(
            observed, residuals, by_camera, by_point, weights, drift, priors, distance_m**-2
        )
        positions += camera_steps[:, :3]
        tilt_change += camera_steps[:, 3:5]
        attitudes = Rotation.from_rotvec(camera_steps[:, 3:]).as_matrix() @ attitudes
        points += point_steps
        flight_level = np.bincount(observed.points, positions[observed.photos, 2]) / view_counts
        points[:, 2] = np.clip(points[:, 2], *(flight_level + limit * distance_m for limit in _DEPTH_RANGE))

    poses = CameraPoses(positions, attitudes)
    return BundleSolution(
        poses, points, np.linalg.norm(_compute_jacobians(poses, points, observed)[0], axis=1) < _MAX_RESIDUAL
    )


def _fit_rigid_motion(first: np.ndarray, second: np.ndarray) -> tuple[complex, complex]:
    """Return the rotation and shift from `second` to `first`, which are complex slopes.

    The fit is robust, because false matches along an epipolar line can rotate a least-squares fit by any angle.
    """
    points = [np.column_stack([slopes.real, slopes.imag]) for slopes in (second, first)]
    similarity = cv2.estimateAffinePartial2D(points[0], points[1], ransacReprojThreshold=_RANSAC_TOLERANCE)[0]
    rotation = 1 if similarity is None else np.exp(1j * np.arctan2(similarity[1, 0], similarity[0, 0]))
    shifts = first - rotation * second
    return rotation, complex(np.median(shifts.real), np.median(shifts.imag))


def _compute_jacobians(
    poses: CameraPoses, points: np.ndarray, observed: Observations
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each observation's slope residual, and its Jacobians for the camera pose and for the point."""
    offsets = points[observed.points] - poses.positions[observed.photos]
    offsets[:, 2] = np.maximum(offsets[:, 2], 1)
    expected, slopes = _to_slopes(offsets), _to_slopes(_rotate_rays(poses.attitudes, observed))
    by_point = np.concatenate([np.tile(np.eye(2), (len(slopes), 1, 1)), -expected[..., None]], axis=2)
    by_point /= offsets[:, 2, None, None]
    north, east = slopes.T
    by_angle = np.array([[north * east, -1 - north**2, east], [1 + east**2, -north * east, -north]]).transpose(2, 0, 1)
    return expected - slopes, np.concatenate([-by_point, by_angle], axis=2), by_point


def _solve_steps(
    observed: Observations,
    residuals: np.ndarray,
    by_camera: np.ndarray,
    by_point: np.ndarray,
    weights: np.ndarray,
    drift: np.ndarray,
    priors: np.ndarray,
    damping: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the camera and point steps. The Schur complement eliminates the points, leaving a small sparse system."""
    roots, rows = np.sqrt(weights)[:, None, None], np.arange(len(residuals) + 1)
    cameras = sparse.bsr_array((by_camera * roots, observed.photos, rows), (residuals.size, drift.size))
    points = sparse.bsr_array((by_point * roots, observed.points, rows))
    residual = (residuals * roots[:, 0]).ravel()
    point_blocks = points.T @ points  # a block for each point
    inverse = sparse.bsr_array(
        (np.linalg.inv(point_blocks.data + damping * np.eye(3)), point_blocks.indices, point_blocks.indptr)
    )
    coupling = cameras.T @ points
    eliminating = coupling @ inverse
    system = (cameras.T @ cameras - eliminating @ coupling.T).tocsc() + sparse.diags_array(priors.ravel())
    right_side = eliminating @ (points.T @ residual) - cameras.T @ residual - (priors * drift).ravel()
    camera_steps = spsolve(system, right_side, "MMD_AT_PLUS_A")
    point_steps = -(inverse @ (points.T @ residual + coupling.T @ camera_steps))
    return camera_steps.reshape(-1, 6), point_steps.reshape(-1, 3)


def _get_cauchy_weights(residuals: np.ndarray, tolerance: float | np.ndarray) -> np.ndarray:
    """Return least-squares weights that decrease for residuals beyond `tolerance`."""
    return 1 / (tolerance**2 + residuals**2)


def _rotate_rays(attitudes: np.ndarray, observed: Observations) -> np.ndarray:
    return np.einsum("nij,nj->ni", attitudes[observed.photos], observed.rays)


def _to_slopes(rays: np.ndarray) -> np.ndarray:
    return rays[:, :2] / rays[:, 2:]
