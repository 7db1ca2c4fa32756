"""Global search for an alignment: dense descriptors, correlated over warps and scales.

The narrower camera's whole image is a template, which is warped and slid over the wider one's.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from crossband.calib.estimation.fitting import fit_linear_part
from crossband.calib.estimation.image_pairs import GrayPair, get_image_size, resize_image
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES, Image, Modality
from crossband.geometry import Calibration, Size
from crossband.geometry.homography import (
    Matrix,
    make_resize_matrix,
    make_rotation_matrix,
    make_translation_matrix,
    to_homogeneous,
)

Features = NDArray[Any]  # float32 (rows, columns, ..., channels)
DescriptorExtractor = Callable[[Image, Modality], NDArray[np.float32]]

DESCRIPTOR_STRIDE = 4  # pixels, as `Matcher.describe` documents
POOLING = 2  # descriptors along each side of a cell
CELL_SIZE = POOLING * DESCRIPTOR_STRIDE
TEMPLATE_SIDE = 144  # pixels: the square root of a template's area
TEMPLATE_CANVAS = 160  # pixels: the side of the square that holds a warped template
ZOOM_STEP = 1.17
MIN_ZOOM, MAX_ZOOM = 0.92, 4.7  # the wider image's side over the template's
ROLL_STEP = 15  # degrees; the descriptors tolerate half of it
STRETCHES = (1 / 2, 2**0.5, 2**-0.5)  # other ratios of the two cameras' pixel aspects
MAX_OVERHANG = 0.3  # the fraction of a template that may lie outside the wider image
HIGH_PASS_SIZE = 17  # descriptors
_WARP_BATCH_SIZE = 16  # bounds the memory of the spectra


class Hypothesis(NamedTuple):
    score: float
    homography: Matrix
    narrow: Modality  # the camera with the narrower view


@dataclass(frozen=True)
class ScaleSearch:
    """The warps and zooms to try, assuming that the `narrow` camera has the narrower view."""

    narrow: Modality
    warps: list[Matrix]  # linear, of unit determinant: from the narrow image to the wide one
    zooms: NDArray[np.float64]
    peak_count: int = 1  # translations for each warp and zoom

    def find_hypotheses(
        self, pairs: Sequence[GrayPair], extract: DescriptorExtractor
    ) -> list[Hypothesis]:
        """Returns the best translations for each warp and zoom."""
        wide = get_other_modality(self.narrow)
        wide_size = get_image_size(getattr(pairs[0], wide))
        sizes = [scale_to_side(wide_size, TEMPLATE_SIDE * zoom) for zoom in self.zooms]
        images = [resize_image(getattr(pair, wide), max(sizes)) for pair in pairs]
        scenes = [
            _TiledScene(
                _extract_cells([resize_image(x, size) for x in images], wide, extract),
                TEMPLATE_CANVAS // CELL_SIZE,
            )
            for size in sizes
        ]
        hypotheses = []
        for templates, to_templates in self._make_templates(pairs, extract):
            spectra = _TemplateSpectra.from_templates(templates)
            for scene, size in zip(scenes, sizes, strict=True):
                for index, score, cell in scene.find_peaks(spectra, self.peak_count):
                    translation = make_translation_matrix(*CELL_SIZE * cell)
                    to_wide = (
                        make_resize_matrix(size, wide_size) @ translation @ to_templates[index]
                    )
                    homography = np.linalg.inv(to_wide) if wide == "visible" else to_wide
                    hypotheses.append(Hypothesis(score, homography.astype(float), self.narrow))
        return hypotheses

    def _make_templates(
        self, pairs: Sequence[GrayPair], extract: DescriptorExtractor
    ) -> Iterator[tuple[Features, list[Matrix]]]:
        """Yields (n, n, warps, pairs * C) features, and the map from the image into each."""
        narrow_size = get_image_size(getattr(pairs[0], self.narrow))
        size, canvas = scale_to_side(narrow_size, TEMPLATE_SIDE), (TEMPLATE_CANVAS,) * 2
        images = [resize_image(getattr(pair, self.narrow), size) for pair in pairs]
        to_center = make_translation_matrix(*(1 - np.array(size)) / 2)
        from_center = make_translation_matrix(*(np.array(canvas) - 1) / 2)
        for start in range(0, len(self.warps), _WARP_BATCH_SIZE):
            templates, to_templates = [], []
            for warp in self.warps[start : start + _WARP_BATCH_SIZE]:
                affine = (from_center @ warp @ to_center)[:2]
                warped = [
                    cv2.warpAffine(image, affine, canvas, None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)
                    for image in images
                ]
                features = _extract_cells(warped, self.narrow, extract)
                mask = cv2.warpAffine(np.ones(size[::-1], np.float32), affine, canvas)
                templates.append(features * resize_image(mask, features.shape[:2])[..., None])
                to_templates.append(
                    np.vstack([affine, (0, 0, 1)]) @ make_resize_matrix(narrow_size, size)
                )
            yield np.stack(templates, axis=2), to_templates


def plan_global_search() -> list[list[ScaleSearch]]:
    """Returns stages, each to be run only if those before it fail.

    They cover square pixels at any roll, a half-width stream at any roll, and other pixel aspects
    near each quarter turn. Either camera may be the narrower, and mirrored.
    """
    rolls = range(0, 360, ROLL_STEP)
    square = [roll for roll in rolls if min(roll % 90, -roll % 90) <= ROLL_STEP]
    rotations = _make_rotations(rolls)
    stages = [
        rotations,
        [warp for r in rotations for warp in (r @ _make_stretch(2), _make_stretch(1 / 2) @ r)],
        [r @ _make_stretch(ratio) for ratio in STRETCHES for r in _make_rotations(square)],
    ]
    zoom_count = int(np.log(MAX_ZOOM / MIN_ZOOM) / np.log(ZOOM_STEP)) + 1
    zooms = MIN_ZOOM * ZOOM_STEP ** np.arange(zoom_count)
    return [[ScaleSearch(narrow, warps, zooms) for narrow in MODALITIES] for warps in stages]


def plan_local_search(prior: Calibration) -> ScaleSearch:
    """Near the rotation, aspect and scale of `prior`, at any translation."""
    linear = fit_linear_part(prior)
    scale = np.sqrt(abs(np.linalg.det(linear)))
    warp: NDArray[Any] = np.eye(3)
    warp[:2, :2] = linear / scale
    zoom = np.sqrt(np.prod(prior.thermal_size) / np.prod(prior.visible_size)) / scale
    narrow: Modality = "visible" if zoom > 1 else "thermal"
    warp, zoom = (warp, zoom) if zoom > 1 else (np.linalg.inv(warp), 1 / zoom)
    steps = np.arange(-1, 2)
    warps = [make_rotation_matrix(roll) @ warp for roll in ROLL_STEP * 2 / 3 * steps]
    return ScaleSearch(narrow, warps, min(zoom, MAX_ZOOM) * ZOOM_STEP**steps)


def plan_translation_search(prior: Calibration, peak_count: int) -> ScaleSearch:
    """At exactly the rotation, aspect and scale of `prior`."""
    local = plan_local_search(prior)
    return ScaleSearch(local.narrow, local.warps[1:2], local.zooms[1:2], peak_count)


def rank_hypotheses(
    hypotheses: list[Hypothesis],
    sizes: tuple[Size, Size],
    count: int,
    min_ratio: float,
    spacing: float = 1,
) -> list[Hypothesis]:
    """Returns the best `count` distinct hypotheses, down to `min_ratio` of the best score."""
    ranked = sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)
    homographies = np.reshape([hypothesis.homography for hypothesis in ranked], (-1, 3, 3))
    is_distinct = np.ones(len(ranked), bool)
    selected: list[Hypothesis] = []
    for index, hypothesis in enumerate(ranked):
        if len(selected) == count or (
            selected and hypothesis.score < min_ratio * selected[0].score
        ):
            break
        if is_distinct[index]:
            with suppress(CrossbandError):  # two thin strips that barely cross
                calibration = Calibration(hypothesis.homography, *sizes)
                is_distinct &= ~(_measure_distances(calibration, homographies) < spacing)
                selected.append(hypothesis)
    return selected


def is_same_alignment(first: Calibration, second: Calibration) -> bool:
    """Returns whether refinement from either calibration would converge to the other."""
    return first.distance_to(second) < _get_convergence_radius(first)


def _get_convergence_radius(calibration: Calibration) -> float:
    return 0.08 * float(np.hypot(*np.ptp(calibration.overlap[1], axis=0)))


def _measure_distances(calibration: Calibration, homographies: NDArray) -> NDArray:
    """As `distance_to` for (N, 3, 3) homographies, in convergence radii."""
    visible_xy, thermal_xy = (xy[:: len(xy) // 30 + 1] for xy in calibration.overlap)
    mapped = homographies @ to_homogeneous(visible_xy).T
    distances = np.linalg.norm(mapped[:, :2] / mapped[:, 2:] - thermal_xy.T, axis=1)
    return np.asarray(distances.mean(axis=1) / _get_convergence_radius(calibration))


class _TemplateSpectra(NamedTuple):
    """Conjugate spectra over a tile of twice the templates' side."""

    features: NDArray[np.complex64]  # (rows, columns, warps, C)
    energy: NDArray[np.complex64]  # (rows, columns, 1, 1), averaged over the warps

    @classmethod
    def from_templates(cls, templates: Features) -> "_TemplateSpectra":
        from scipy import fft

        energy = (templates**2).sum(axis=3, keepdims=True).mean(axis=2, keepdims=True)
        shape = (2 * len(templates),) * 2
        return cls(*(fft.rfft2(x, shape, axes=(0, 1)).conj() for x in (templates, energy)))


class _TiledScene:
    """Correlates by overlap-save: with one tile size, a template's spectrum serves every zoom."""

    def __init__(self, features: Features, template_side: int) -> None:
        from scipy import fft

        side = self._side = template_side
        margin = self._margin = round(MAX_OVERHANG * side)
        self._shape = [max(n, side) + 2 * margin - side + 1 for n in features.shape[:2]]
        self._tile_counts = [-(-n // side) for n in self._shape]
        padding = [
            (margin, (count + 1) * side - margin - n)
            for count, n in zip(self._tile_counts, features.shape[:2], strict=True)
        ]

        def transform_tiles(planes: Features) -> NDArray[np.complex64]:
            """Returns (rows, columns, C, tiles)."""
            padded = np.pad(planes, [*padding, (0, 0)])
            tiles = sliding_window_view(padded, (2 * side,) * 2, axis=(0, 1))[::side, ::side]
            tiles = tiles.transpose(3, 4, 2, 0, 1).reshape(2 * side, 2 * side, planes.shape[2], -1)
            return np.asarray(fft.rfft2(tiles, axes=(0, 1)))

        self._features = transform_tiles(features)
        self._energy = transform_tiles((features**2).sum(axis=2, keepdims=True))

    def find_peaks(
        self, templates: _TemplateSpectra, count: int
    ) -> Iterator[tuple[int, float, NDArray[np.intp]]]:
        """Yields each template's best peaks: its index, the score, and the cell at its corner."""
        # Dividing by the standard deviation under chance makes overlaps of any size comparable.
        variance = self._invert_spectra(templates.energy @ self._energy).clip(min=0)
        scores = self._invert_spectra(templates.features @ self._features)
        scores /= np.sqrt(variance + 0.1 * variance.max() + 1e-12)
        for (index, plane), _ in product(enumerate(scores), range(count)):
            row, column = divmod(int(plane.argmax()), plane.shape[1])
            yield index, float(plane[row, column]), np.array([column, row]) - self._margin
            plane[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = -np.inf

    def _invert_spectra(self, spectra: NDArray[np.complex64]) -> NDArray[np.float32]:
        """Returns (warps, rows, columns): the valid part of each tile, joined."""
        from scipy import fft

        side, (rows, columns) = self._side, self._tile_counts
        tiles = fft.irfft(fft.ifft(spectra, axis=0, overwrite_x=True)[:side], axis=1)[:, :side]
        maps = tiles.reshape(side, side, -1, rows, columns).transpose(2, 3, 0, 4, 1)
        maps = maps.reshape(-1, rows * side, columns * side)
        return np.asarray(maps[:, : self._shape[0], : self._shape[1]])


def extract_features(image: Image, modality: Modality, extract: DescriptorExtractor) -> Features:
    """Returns (h, w, C) descriptors, high-passed: sky above ground correlates in any two images."""
    descriptors = np.ascontiguousarray(extract(image, modality).transpose(1, 2, 0))
    return np.asarray(descriptors - cv2.blur(descriptors, (HIGH_PASS_SIZE,) * 2))


def _extract_cells(
    images: list[Image], modality: Modality, extract: DescriptorExtractor
) -> Features:
    """Returns (h, w, images * C) features, pooled to CELL_SIZE."""
    features = np.concatenate([extract_features(x, modality, extract) for x in images], axis=2)
    rows, columns = (n // POOLING * POOLING for n in features.shape[:2])
    offsets = product(range(POOLING), repeat=2)
    return np.asarray(sum(features[y:rows:POOLING, x:columns:POOLING] for y, x in offsets))


def get_other_modality(modality: Modality) -> Modality:
    return "visible" if modality == "thermal" else "thermal"


def scale_to_side(size: Size, side: float) -> Size:
    scale = side / np.sqrt(size[0] * size[1])
    return max(round(size[0] * scale), 16), max(round(size[1] * scale), 16)


def _make_rotations(rolls: Sequence[int]) -> list[Matrix]:
    """Returns each roll, with and without a mirror."""
    return [
        make_rotation_matrix(roll) @ np.diag([sign, 1, 1]) for sign, roll in product((1, -1), rolls)
    ]


def _make_stretch(aspect: float) -> Matrix:
    return np.diag([aspect**0.5, aspect**-0.5, 1])
