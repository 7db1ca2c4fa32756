"""The working frame: the one coordinate frame into which both images are warped."""

import math

import cv2
import numpy as np

from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.geometry import Calibration, Points, Size, apply_homography, is_inside
from crossband.geometry.homography import Matrix, make_resize_matrix
from crossband.images import to_grayscale
from crossband.models.cost_volume import SIZE_MULTIPLE
from crossband.models.keypoints import SPACING
from crossband.models.matching.config import DEFAULT_CONFIG
from crossband.models.matching.preprocessing import preprocess_thermal


def compute_working_scale(thermal_size: Size) -> float:
    """Returns the working pixels a thermal pixel."""
    long_side = max(thermal_size)
    scale = np.clip(long_side, *DEFAULT_CONFIG.working_side_range) / long_side
    return float(min(scale, DEFAULT_CONFIG.max_enlargement))


class WorkingFrame:
    """The part of the thermal image that the visible camera sees too, at about its resolution.

    Attributes:
        size: Width and height in working pixels.
        scale: Working pixels a thermal pixel.
        to_thermal_matrix: From working pixels to raw thermal pixels.
        cell_in_view: (h * w,) for the keypoint cells of the padded frame: whether the visible
            camera sees the center of each.
        cell_normals: (h, w, 2) unit vectors across their epipolar lines, or None.
        cell_overlay_displacements: (h, w, 2) at which an overlay on both images matches itself,
            or None unless the calibration is metric.
    """

    def __init__(self, calibration: Calibration, margin: float) -> None:
        """`margin`: working pixels of thermal image to keep around the overlap."""
        self.calibration = calibration
        self.scale = compute_working_scale(calibration.thermal_size)
        visible_xy, thermal_xy = calibration.overlap
        self._thermal_box = _BoundingBox(thermal_xy, margin / self.scale, calibration.thermal_size)
        self.size = _scale_size(self._thermal_box.size, self.scale)
        self._from_thermal = make_resize_matrix(self._thermal_box.size, self.size)
        self._from_thermal = self._from_thermal @ self._thermal_box.translation
        self.to_thermal_matrix = np.linalg.inv(self._from_thermal)

        # Visible pixels a working pixel. A much finer image is downsampled before it is warped.
        ratio = _compute_spread(visible_xy) / _compute_spread(thermal_xy) / self.scale
        self._visible_box = _BoundingBox(visible_xy, margin * ratio, calibration.visible_size)
        self._row_step = max(int(ratio / 2), 1)
        self._reduced_size = _scale_size(self._visible_box.size, 1 / ratio) if ratio > 1.4 else None
        self._to_reduced = self._make_reduction_matrix() @ self._visible_box.translation
        self._warp = self._to_reduced @ np.linalg.inv(calibration.homography)
        self._warp = self._warp @ self.to_thermal_matrix
        self._is_identity = np.allclose(self._warp, np.eye(3))
        self._lens_map = self._compute_lens_map() if calibration.distortion else None

        x, y = (np.arange(SPACING / 2, n + -n % SIZE_MULTIPLE, SPACING) - 0.5 for n in self.size)
        centers = np.dstack(np.meshgrid(x, y)).reshape(-1, 2)
        visible_centers = self.to_visible(centers)
        self.cell_in_view = is_inside(visible_centers, calibration.visible_size)
        self.cell_overlay_displacements = None
        if calibration.is_metric:
            to_overlay = self._from_thermal @ make_resize_matrix(*calibration.sizes)
            overlay = apply_homography(to_overlay, visible_centers) - centers
            self.cell_overlay_displacements = overlay.astype(np.float32).reshape(len(y), len(x), 2)
        self.cell_normals = None
        if calibration.epipole is not None:
            directions = calibration.compute_epipolar_directions(self.to_thermal(centers))
            normals = np.nan_to_num(directions[:, ::-1] * (-1, 1))
            self.cell_normals = normals.astype(np.float32).reshape(len(y), len(x), 2)

    def warp_visible(self, image: Image) -> Image:
        """The visible image in grayscale, where the calibration predicts it in this frame."""
        gray = to_grayscale(self._visible_box.crop_image(image)[:: self._row_step])
        if self._reduced_size:
            doubled = cv2.resize(gray, _scale_size(self._reduced_size, 2))
            gray = cv2.resize(doubled, self._reduced_size, interpolation=cv2.INTER_AREA)
        border = cv2.BORDER_REPLICATE
        if self._lens_map is not None:
            return cv2.remap(gray, self._lens_map, None, cv2.INTER_LINEAR, None, border)
        if self._is_identity and gray.shape[::-1] == self.size:
            return gray
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpPerspective(gray, self._warp, self.size, None, flags, border)

    def warp_thermal(self, image: Image) -> Image:
        gray = preprocess_thermal(self._thermal_box.crop_image(image))
        if gray.shape[::-1] == self.size:
            return gray
        method = cv2.INTER_AREA if gray.shape[1] > self.size[0] else cv2.INTER_CUBIC
        return cv2.resize(gray, self.size, interpolation=method)

    def to_thermal(self, xy: np.ndarray) -> Points:
        return apply_homography(self.to_thermal_matrix, xy)

    def to_visible(self, xy: np.ndarray) -> Points:
        return self.calibration.to_visible(self.to_thermal(xy))

    def from_visible(self, visible_xy: np.ndarray) -> Points:
        return apply_homography(self._from_thermal, self.calibration.to_thermal(visible_xy))

    def _make_reduction_matrix(self) -> Matrix:
        if not self._reduced_size:
            return np.eye(3)
        width, height = self._visible_box.size
        resize = make_resize_matrix((width, math.ceil(height / self._row_step)), self._reduced_size)
        return resize @ np.diag([1, 1 / self._row_step, 1])

    def _compute_lens_map(self) -> Image:
        """(H, W, 2) source positions. Distortion is smooth, so a coarse grid is interpolated."""
        step, (width, height) = 4, self.size
        x, y = (step * np.arange(-1, length // step + 2) + (step - 1) / 2 for length in self.size)
        grid = np.dstack(np.meshgrid(x, y))
        coarse = apply_homography(self._to_reduced, self.to_visible(grid.reshape(-1, 2)))
        coarse = np.nan_to_num(coarse, nan=-1).clip(-1e4, 1e4).astype(np.float32)
        fine = cv2.resize(coarse.reshape(grid.shape), None, fx=step, fy=step)
        return np.ascontiguousarray(fine[step : step + height, step : step + width])


def pad_image(gray: Image) -> Image:
    """Extend to the sides that the network needs, as uint8 or float32."""
    bottom, right = (-length % SIZE_MULTIPLE for length in gray.shape)
    if bottom or right:
        # Reflected, since a replicated edge draws streaks in both images, and those match.
        gray = cv2.copyMakeBorder(gray, 0, bottom, 0, right, cv2.BORDER_REFLECT_101)
    return gray if gray.dtype == np.uint8 else gray.astype(np.float32, copy=False)


def resolve_calibration(calibration: Calibration | None, sizes: tuple[Size, Size]) -> Calibration:
    """The calibration if it is for these visible and thermal sizes; for None, the identity."""

    def format_sizes(visible_size: Size, thermal_size: Size) -> str:
        return "visible {}x{} and thermal {}x{}".format(*visible_size, *thermal_size)

    if calibration is None:
        if sizes[0] != sizes[1]:
            raise CrossbandError(
                f"the frames differ in size ({format_sizes(*sizes)}), so they need a calibration: "
                "make one with `crossband calibrate` and pass it as the calibration"
            )
        return Calibration.identity(sizes[0])
    if (expected := (calibration.visible_size, calibration.thermal_size)) != sizes:
        raise CrossbandError(
            f"the calibration is for {format_sizes(*expected)}, "
            f"but the frames are {format_sizes(*sizes)}"
        )
    return calibration


class _BoundingBox:
    """The whole pixels around some points of an image."""

    def __init__(self, xy: Points, margin: float, image_size: Size) -> None:
        padding = margin + np.ptp(xy, axis=0) / 16  # the points are only a coarse grid
        self.left, self.top = np.floor(xy.min(axis=0) - padding).clip(0).astype(int)
        right, bottom = np.minimum(np.ceil(xy.max(axis=0) + padding) + 1, image_size).astype(int)
        self.size = int(right - self.left), int(bottom - self.top)
        self.translation = np.array([[1.0, 0, -self.left], [0, 1, -self.top], [0, 0, 1]])

    def crop_image(self, image: Image) -> Image:
        return image[self.top : self.top + self.size[1], self.left : self.left + self.size[0]]


def _compute_spread(xy: Points) -> float:
    return max(float(np.sqrt(xy.var(axis=0).sum())), 1e-6)


def _scale_size(size: Size, scale: float) -> Size:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
