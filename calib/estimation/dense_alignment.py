"""Refines and scores a hypothesis on the descriptors of the whole overlap, without matches.

Each block of the narrower view has a likelihood for every small displacement, and the transform
that maximizes their product is found by Newton's method. So blocks that are too weak or too
ambiguous for a match still count, and a straight edge constrains only its normal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from crossband.calib.estimation.image_pairs import GrayPair, get_image_size, resize_image
from crossband.calib.estimation.measurement import MatchCollector
from crossband.calib.estimation.search import (
    DESCRIPTOR_STRIDE,
    DescriptorExtractor,
    Features,
    Hypothesis,
    extract_features,
    get_other_modality,
    rank_hypotheses,
    scale_to_side,
)
from crossband.frames import Image, Modality
from crossband.geometry import Points, Size
from crossband.geometry.homography import (
    Matrix,
    apply_homography,
    make_resize_matrix,
    make_translation_matrix,
    to_homogeneous,
)

SIMILARITY_PARAMETERS, HOMOGRAPHY_PARAMETERS = 4, 8
_SIDES = _COARSE, _MEDIUM, _FINE = 144, 208, 300  # pixels: the square root of the frame's area
# The side and the hypothesis count of each step after the first.
_SIMILARITY_LEVELS = (_MEDIUM, 8), (_FINE, 4)
_HOMOGRAPHY_LEVELS = (_COARSE, 8), (_COARSE, 4), (_MEDIUM, 4), (_MEDIUM, 2), (_FINE, 2)
_MIN_RELATIVE_SCORE = 0.35  # of the best hypothesis
_DECISIVE_SCORE = 280  # for each pair; a similarity under strong keystone scores up to about 200

_RADIUS = 7  # descriptors to each side of a block's position
_WINDOW = 2 * _RADIUS + 1
_WINDOW_OFFSETS = DESCRIPTOR_STRIDE * np.arange(-_RADIUS, _RADIUS + 1)
_BLOCK_STRIDE, _BLOCK_CENTER = 16, 9.5  # pixels; a block is 3x3 descriptors, 8 pixels apart
_SHARPNESS = 2.0  # the log likelihood for each standard deviation of the costs
_INLIER_PRIOR = 0.2  # the probability that a block shows the same thing in both cameras
_SIGMAS = (10, 7, 5, 4, 3, 2.5)  # pixels of smoothing at each step
_START_STEPS = 8, 8, 30, 30  # of stretch, shear and keystone: pixels at a corner of the frame
_MIN_CURVATURE = 0.04  # relative to blocks that are all certain
_MAX_STEP = 0.7  # sigmas: the RMS displacement of the blocks

# The generators of the increment: translation, scale and rotation, stretch and shear, keystone.
_GENERATORS = np.zeros((HOMOGRAPHY_PARAMETERS, 3, 3))
_GENERATORS[[0, 1, 6, 7], [0, 1, 2, 2], [2, 2, 0, 1]] = 1
_GENERATORS[2:6, :2, :2] = np.eye(2), [[0, -1], [1, 0]], np.diag([1, -1]), 1 - np.eye(2)


class _Blocks(NamedTuple):
    xy: Points  # (N, 2) centers
    likelihood: NDArray[np.float32]  # (N, _WINDOW, _WINDOW), relative to chance and less 1


def align_hypotheses(
    collector: MatchCollector, hypotheses: list[Hypothesis], pairs: Sequence[GrayPair]
) -> tuple[list[Hypothesis], list[Hypothesis]]:
    """Refines ever fewer hypotheses at ever finer scales.

    Returns the best ones when refined by a similarity, and by a homography; the best first.
    """
    aligners = {side: _Aligner(pairs, collector.extract_descriptors, side) for side in _SIDES}

    def run_cascade(
        ranked: list[Hypothesis], parameter_count: int, levels: Sequence[tuple[int, int]]
    ) -> list[Hypothesis]:
        for side, count in levels:
            refine = partial(aligners[side].refine_hypothesis, parameter_count=parameter_count)
            refined = collector.map_parallel(refine, ranked[:count])
            ranked = rank_hypotheses(refined, pairs[0].sizes, count, _MIN_RELATIVE_SCORE)
        return ranked

    coarse = run_cascade(hypotheses, SIMILARITY_PARAMETERS, [(_COARSE, len(hypotheses))])
    rigid = run_cascade(coarse, SIMILARITY_PARAMETERS, _SIMILARITY_LEVELS)
    if rigid and rigid[0].score > _DECISIVE_SCORE * len(pairs):
        return rigid, []
    return rigid, run_cascade(coarse, HOMOGRAPHY_PARAMETERS, _HOMOGRAPHY_LEVELS)


@dataclass(frozen=True)
class _Aligner:
    """Aligns in the narrower camera's image, resized to an area of `side` squared."""

    pairs: Sequence[GrayPair]
    extract: DescriptorExtractor
    side: int
    _templates: dict[tuple[int, Modality], Features] = field(default_factory=dict)
    _pyramid: dict[tuple[int, Modality, Size], Image] = field(default_factory=dict)

    def refine_hypothesis(self, hypothesis: Hypothesis, parameter_count: int) -> Hypothesis:
        """The new score is the log likelihood ratio against chance."""
        _, homography, narrow = hypothesis
        narrow_size = get_image_size(getattr(self.pairs[0], narrow))
        size = scale_to_side(narrow_size, self.side)
        to_frame = make_resize_matrix(narrow_size, size)
        to_wide: NDArray = homography if narrow == "visible" else np.linalg.inv(homography)
        to_wide = to_wide @ np.linalg.inv(to_frame)
        blocks = [self._measure_blocks(i, narrow, size, to_wide) for i in range(len(self.pairs))]
        merged = _Blocks(*map(np.concatenate, zip(*blocks, strict=True)))
        score, increment = _maximize_likelihood(merged, size, parameter_count)
        to_wide = to_wide @ increment @ to_frame
        refined: NDArray = to_wide if narrow == "visible" else np.linalg.inv(to_wide)
        return Hypothesis(score, refined, narrow)

    def _measure_blocks(self, index: int, narrow: Modality, size: Size, to_wide: Matrix) -> _Blocks:
        if (index, narrow) not in self._templates:
            image = resize_image(getattr(self.pairs[index], narrow), size)
            self._templates[index, narrow] = extract_features(image, narrow, self.extract)[::2, ::2]
        scene = self._extract_scene(index, get_other_modality(narrow), size, to_wide)
        return _correlate_blocks(self._templates[index, narrow], scene)

    def _extract_scene(self, index: int, wide: Modality, size: Size, to_wide: Matrix) -> Features:
        """Returns the wider camera's features in the frame, and _RADIUS descriptors around it."""
        image = getattr(self.pairs[index], wide)
        corner, *neighbors = apply_homography(to_wide, np.divide(size, 2) + np.eye(3, 2, -1))
        half_octaves = np.log2(max(abs(np.linalg.det(neighbors - corner)), 1)).round()
        width, height = np.ceil(np.divide(get_image_size(image), 2 ** (half_octaves / 2)))
        key = index, wide, (int(width), int(height))
        if key not in self._pyramid:
            self._pyramid[key] = resize_image(image, key[2])
        reduced, margin = self._pyramid[key], DESCRIPTOR_STRIDE * _RADIUS
        to_canvas = make_translation_matrix(margin, margin) @ np.linalg.inv(to_wide)
        to_canvas = to_canvas @ make_resize_matrix(key[2], get_image_size(image))
        canvas = size[0] + -size[0] % 8 + 2 * margin, size[1] + -size[1] % 8 + 2 * margin
        warped = cv2.warpPerspective(reduced, to_canvas, canvas, borderMode=cv2.BORDER_REFLECT)
        features = extract_features(warped, wide, self.extract)
        grid = get_image_size(features)
        to_grid = make_resize_matrix(canvas, grid) @ to_canvas
        is_in_view = cv2.warpPerspective(np.ones(reduced.shape, np.uint8), to_grid, grid)
        return np.asarray(features * is_in_view[..., None])


def _correlate_blocks(template: Features, scene: Features) -> _Blocks:
    """`template` has every other descriptor, and `scene` all of them, with its margin."""
    bands = sliding_window_view(scene, _WINDOW, axis=0)[::2][: len(template)]
    products = template[:, None] @ bands.transpose(0, 3, 2, 1)
    windows = sliding_window_view(products, _WINDOW, axis=3)[:, :, :, ::2]
    costs = np.diagonal(windows, axis1=2, axis2=3).transpose(0, 3, 1, 2)
    costs = costs[:-2:2] + costs[1:-1:2] + costs[2::2]
    costs = costs[:, :-2:2] + costs[:, 1:-1:2] + costs[:, 2::2]
    xy = _BLOCK_STRIDE * np.indices(costs.shape[:2])[::-1].reshape(2, -1).T + _BLOCK_CENTER
    costs = costs.reshape(len(xy), -1)
    costs = costs - costs.mean(axis=1, keepdims=True)
    likelihood = np.exp(_SHARPNESS * costs / (costs.std() + 1e-6))
    likelihood = _INLIER_PRIOR * (likelihood / likelihood.mean(axis=1, keepdims=True) - 1)
    return _Blocks(xy, likelihood.reshape(-1, _WINDOW, _WINDOW))


def _maximize_likelihood(blocks: _Blocks, size: Size, parameter_count: int) -> tuple[float, Matrix]:
    """Returns the log likelihood, and the transform of the frame that attains it."""
    center = np.divide(size, 2)
    radius = np.hypot(*center)
    normalize = np.diag([1 / radius, 1 / radius, 1]) @ make_translation_matrix(*-center)
    xy = apply_homography(normalize, blocks.xy)
    basis, to_basis = np.linalg.qr(_compute_jacobian(xy)[:, :parameter_count])
    starts = np.zeros((1, len(basis)))
    if parameter_count == HOMOGRAPHY_PARAMETERS:
        # A transform that fits part of the view is a local maximum, so deform around that part.
        weights = blocks.likelihood[:, _RADIUS, _RADIUS].clip(min=1e-6)
        steps = _compute_jacobian(xy - np.average(xy, 0, weights))[:, 4:] * _START_STEPS
        starts = np.vstack([starts, steps.T, -steps.T])
    parameters, jacobian = starts @ basis, basis.reshape(-1, 2, parameter_count)
    products = np.einsum("nip,njq->nijpq", jacobian, jacobian).reshape(-1, parameter_count**2)
    for sigma in _SIGMAS:
        displacements = (parameters @ basis.T).reshape(len(starts), -1, 2)
        likelihood, gradient, curvature = _differentiate_blocks(blocks, displacements, sigma)
        hessian = curvature.reshape(len(starts), -1) @ products
        values, vectors = np.linalg.eigh(hessian.reshape(-1, parameter_count, parameter_count))
        step = np.einsum("sp,spq->sq", gradient.reshape(len(starts), -1) @ basis, vectors)
        step = np.einsum("spq,sq->sp", vectors, step / values.clip(min=_MIN_CURVATURE))
        rms_step = np.linalg.norm(step, axis=1, keepdims=True) / np.sqrt(len(xy))
        parameters += step / np.maximum(rms_step / (_MAX_STEP * sigma), 1)
    scores = np.log(likelihood).sum(axis=1)
    best = np.linalg.lstsq(to_basis, parameters[scores.argmax()] / radius, rcond=None)[0]
    increment = np.eye(3) + np.tensordot(best, _GENERATORS[:parameter_count], 1)
    return float(scores.max()), np.linalg.inv(normalize) @ increment @ normalize


def _compute_jacobian(xy: Points) -> NDArray[np.float64]:
    """Returns (2 * N, 8): how each generator displaces x and y of each point."""
    moved = (_GENERATORS @ to_homogeneous(xy).T).T
    return np.asarray(moved[:, :2] - xy[..., None] * moved[:, 2:]).reshape(2 * len(xy), -1)


def _differentiate_blocks(
    blocks: _Blocks, displacements: NDArray, sigma: float
) -> tuple[NDArray, NDArray, NDArray]:
    """Returns the blocks' likelihood at (..., N, 2) displacements, smoothed by `sigma` pixels.

    Also returns the gradient and the negative Hessian of its logarithm, both times sigma ** 2.
    """
    offsets = ((_WINDOW_OFFSETS - displacements[..., None]) / sigma).astype(np.float32)
    kernel = np.exp(-0.5 * offsets**2) * np.float32(DESCRIPTOR_STRIDE / np.sqrt(2 * np.pi) / sigma)
    derivatives = np.stack([kernel, kernel * offsets, kernel * (offsets**2 - 1)], axis=-2)
    x, y = np.moveaxis(derivatives, -3, 0)
    table = y @ blocks.likelihood @ x.swapaxes(-1, -2)  # by order of derivative in y, then in x
    likelihood = 1 + table[..., 0, 0]
    table /= likelihood[..., None, None]
    gradient = table[..., [0, 1], [1, 0]]
    hessian = table[..., [[0, 1], [1, 2]], [[2, 1], [1, 0]]]
    return likelihood, sigma * gradient, gradient[..., None] * gradient[..., None, :] - hessian
