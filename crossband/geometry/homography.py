"""Points and 3x3 matrices, in pixels: x then y, the first pixel's center at (0, 0)."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crossband.errors import CrossbandError

Size = tuple[int, int]  # width, height
Points = NDArray[np.float64]  # (N, 2)
Matrix = NDArray[np.float64]  # (3, 3)


def apply_homography(homography: ArrayLike, xy: ArrayLike) -> Points:
    """Maps (N, 2) points. Points on the homography's horizon become infinite or NaN."""
    matrix = np.asarray(homography, np.float64)
    mapped = np.asarray(xy, np.float64).reshape(-1, 2) @ matrix[:, :2].T + matrix[:, 2]
    with np.errstate(divide="ignore", invalid="ignore"):
        return mapped[:, :2] / mapped[:, 2:]


def to_finite_array(name: str, values: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Returns a float64 copy of `values`, or raises CrossbandError that names the parameter."""
    try:
        array = np.array(values, np.float64)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.shape != shape:
        expected = " rows of ".join(map(str, shape))
        raise CrossbandError(f"{name} must be {expected} numbers, not {_abbreviate_value(values)}")
    if not np.isfinite(array).all():
        raise CrossbandError(
            f"{name} holds a number that is not finite: {_abbreviate_value(values)}"
        )
    return array


def validate_homography(values: ArrayLike) -> Matrix:
    """Returns a read-only copy whose last entry is 1, or raises CrossbandError."""
    matrix = to_finite_array("homography", values, (3, 3))
    if np.linalg.matrix_rank(matrix, tol=1e-13 * np.linalg.norm(matrix, 2)) < 3:
        raise CrossbandError(f"homography is singular: {_abbreviate_value(values)}")
    matrix = matrix / (matrix[2, 2] or 1.0) + 0.0  # adding zero turns -0.0 into 0.0
    matrix.flags.writeable = False
    return matrix


def make_point_grid(size: Size, steps: int = 32) -> Points:
    """Returns (steps * steps, 2) evenly spaced points that span an image, row by row."""
    x, y = np.meshgrid(np.linspace(0, size[0] - 1, steps), np.linspace(0, size[1] - 1, steps))
    return np.column_stack([x.ravel(), y.ravel()])


def is_inside(xy: Points, size: Size) -> NDArray[np.bool_]:
    """Returns which points lie on an image of `size`, the outer half pixel included."""
    return np.asarray(((xy >= -0.5) & (xy <= np.subtract(size, 0.5))).all(axis=1))


def make_resize_matrix(old: Size, new: Size) -> Matrix:
    """Returns the map of pixel coordinates when an image is resized from `old` to `new`."""
    x, y = np.divide(new, old)
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def make_rotation_matrix(degrees: float, center: ArrayLike = (0, 0)) -> Matrix:
    """Returns the rotation about `center`, counterclockwise as the image is displayed."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    matrix[:2, 2] = (np.eye(2) - matrix[:2, :2]) @ np.asarray(center, np.float64)
    return matrix


def make_translation_matrix(x: float, y: float) -> Matrix:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def to_homogeneous(xy: Points) -> NDArray[np.float64]:
    return np.column_stack([xy, np.ones(len(xy))])


def fit_homography(source: Points, target: Points) -> Matrix:
    """Fits all the points by the normalized direct linear transform."""
    from_source, from_target = make_normalization(source), make_normalization(target)
    x = to_homogeneous(apply_homography(from_source, source))
    y = apply_homography(from_target, target)
    equations = np.block([[x, 0 * x, -y[:, :1] * x], [0 * x, x, -y[:, 1:] * x]])
    solution = np.linalg.eigh(equations.T @ equations)[1][:, 0].reshape(3, 3)
    return validate_homography(np.linalg.inv(from_target) @ solution @ from_source)


def make_normalization(xy: Points) -> Matrix:
    """Returns the similarity that gives the points zero mean and unit deviation."""
    x, y = xy.mean(axis=0)
    return np.array([[1, 0, -x], [0, 1, -y], [0, 0, (xy - (x, y)).std() or 1.0]])


def _abbreviate_value(values: object) -> str:
    text = " ".join(str(values).split())
    return text if len(text) <= 80 else text[:77] + "..."
