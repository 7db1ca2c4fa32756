"""The public interface to matching: images in original pixels in, matches out."""

import math
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby, islice
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.nn import functional as F

from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.geometry import Calibration, Size
from crossband.images import compute_intensity_range, to_grayscale
from crossband.models.encoder import STRIDE, THERMAL, VISIBLE
from crossband.models.inference.backend import Backend, CpuBackend, select_device
from crossband.models.inference.cuda import CudaBackend
from crossband.models.matching.batch import ImagePair, PairResult, match_pairs
from crossband.models.matching.config import (
    DEFAULT_CONFIG,
    DEFAULT_SEARCH_RADIUS,
    MAX_SEARCH_RADIUS,
    MAX_THREADS,
    Preset,
    ScorerName,
    Spectrum,
)
from crossband.models.matching.keypoints import validate_keypoints
from crossband.models.matching.matches import Matches
from crossband.models.matching.pipeline import Pipeline
from crossband.models.matching.preprocessing import preprocess_thermal, validate_image
from crossband.models.matching.scorers import Weights, load_networks
from crossband.models.matching.warping import WorkingFrame, pad_image, resolve_calibration
from crossband.registration import Registration

MAX_CONCURRENCY = 6
BATCHES_PER_THREAD = 8  # read at a time, so that a generator's images are not all in memory
PATCH_BATCH_SIZE = 64


class Matcher:
    """Finds the same points in two cameras. Its methods may be called from several threads.

    Args:
        calibration: Without one, both images must have one size, and the identity is used.
        scorer: The network whose score decides each match.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        search_radius: Working pixels around the calibrated position, up to 96. With an epipole
            it bounds the distance across the line, and the search along it reaches 96.
        threshold: The lowest published score; by default the checkpoint's own.
        weights: A checkpoint that replaces the scorer's shipped one.
        preset: `paper` scores SIFT keypoints at their calibrated positions, with no search.
        spectrum: `nir` selects near-infrared weights where there are any.
        threads: Host threads; by default 2 with a CPU and 8 with a GPU.
        batched: Has no effect; `match_batch` is what forms batches.

    Raises:
        CrossbandError: A setting is invalid, or the checkpoint cannot be loaded.
    """

    def __init__(
        self,
        calibration: Calibration | None = None,
        scorer: ScorerName = "dense",
        device: str = "auto",
        search_radius: float = DEFAULT_SEARCH_RADIUS,
        threshold: float | None = None,
        weights: Weights = None,
        preset: Preset | None = None,
        spectrum: Spectrum = "thermal",
        threads: int | None = None,
        batched: bool = False,
    ) -> None:
        self.calibration = _validate_calibration(calibration)
        self._backend = backend = _create_backend(device, threads)
        load = partial(load_networks, scorer, preset, spectrum, weights)
        [self._networks] = backend.map_items(load, [backend.device])
        self.preset = preset
        self._config = replace(
            DEFAULT_CONFIG,
            threshold=self._resolve_threshold(threshold),
            search_radius=_validate_search_radius(search_radius),
        )
        self.device, self.threads = str(backend.device), backend.thread_count
        self.batch_size = backend.batch_size  # the most efficient length for `match_batch`
        self.concurrency = min(self.threads, MAX_CONCURRENCY)  # calls that keep the threads busy

    @property
    def _is_paper(self) -> bool:
        return self.preset == "paper"

    @property
    def model_id(self) -> str:
        return self._networks.id

    @property
    def threshold(self) -> float:
        return self._config.threshold

    @property
    def search_radius(self) -> float:
        return self._config.search_radius

    def match(self, visible: Image, thermal: Image, keypoints: ArrayLike | None = None) -> Matches:
        """Match one pair.

        Args:
            visible: Gray, BGR or BGRA; 8-bit, 16-bit or float.
            thermal: Likewise, in any unit or palette.
            keypoints: (N, 2) visible points to match, instead of detected ones.

        Returns:
            The matches, in each image's own pixels.

        Raises:
            CrossbandError: An argument is malformed, or a size does not fit the calibration.
        """
        return self.match_batch([(visible, thermal, keypoints)])[0]

    def match_batch(self, pairs: Iterable[Sequence[Any]]) -> list[Matches]:
        """Match several pairs, at a higher throughput than `match`.

        Args:
            pairs: The arguments of `match` for each: (visible, thermal), or with keypoints too.

        Returns:
            The matches of each pair, in order.

        Raises:
            CrossbandError: As for `match`.
        """
        validated, matches = (_validate_pair(*pair) for pair in pairs), []
        chunk_size = BATCHES_PER_THREAD * self.concurrency * self.batch_size
        while chunk := list(islice(validated, chunk_size)):
            matches += [result.matches for result in self._match_all(chunk)]
        return matches

    def register(self, visible: Image, thermal: Image) -> Registration:
        """Find the thermal position of every visible pixel.

        Args:
            visible: As for `match`.
            thermal: As for `match`.

        Returns:
            The dense correspondence, with the pair's matches in its `matches`.

        Raises:
            CrossbandError: As for `match`, or the preset is `paper`, which does not search.
        """
        if self._is_paper:
            raise CrossbandError("preset 'paper' does not search, so it cannot register a pair")
        [result] = self._match_all([_validate_pair(visible, thermal)], with_field=True)
        return result.create_registration()

    def score_patches(
        self, visible_patches: ArrayLike, thermal_patches: ArrayLike
    ) -> NDArray[np.float32]:
        """Compare patches with the scorer's network, and nothing else.

        Args:
            visible_patches: (N, S, S) grayscale: 8-bit, or any other type in any unit. They are
                resized if S is not the network's size, which is 64 for the shipped weights.
            thermal_patches: Likewise.

        Returns:
            (N,) raw scores; higher is more similar.

        Raises:
            CrossbandError: The arrays are not both numeric and (N, S, S).
        """
        visible, thermal = np.asarray(visible_patches), np.asarray(thermal_patches)
        is_square = visible.ndim == 3 and visible.shape[1] == visible.shape[2] > 0
        is_numeric = {visible.dtype.kind, thermal.dtype.kind} <= set("uif")
        if not (is_square and is_numeric) or visible.shape != thermal.shape:
            raise CrossbandError(
                "visible_patches and thermal_patches must both be numeric and (N, S, S), not "
                f"{visible.dtype} {visible.shape} and {thermal.dtype} {thermal.shape}"
            )

        def score_batch(start: int) -> NDArray[np.float32]:
            batch = [
                _scale_patches(p[start : start + PATCH_BATCH_SIZE]) for p in (visible, thermal)
            ]
            patches = torch.from_numpy(np.stack(batch, axis=1)).to(self._backend.device)
            return self._networks.score_patches(patches).float().cpu().numpy()

        scores = self._backend.map_items(score_batch, range(0, len(visible), PATCH_BATCH_SIZE))
        return np.concatenate([np.empty(0, np.float32), *scores])

    def describe(
        self, image: Image, spectrum: Literal["visible", "thermal"]
    ) -> NDArray[np.float32]:
        """Unit descriptors (C, H // 4, W // 4) that compare across the cameras by dot product.

        Cell (i, j) is centered on pixel (4j + 1.5, 4i + 1.5).
        """
        modality = VISIBLE if spectrum == "visible" else THERMAL
        gray = (to_grayscale, preprocess_thermal)[modality](validate_image(image, spectrum))

        def compute_descriptors(padded: Image) -> NDArray[np.float32]:
            network = self._networks.dense
            batch = torch.from_numpy(padded.astype(np.float32))[None, None]
            features = network.encoder.extract_features(batch.to(self._backend.device), modality)
            rows, columns = (length // STRIDE for length in gray.shape)
            descriptors = features[0, :rows, :columns, : network.descriptor_count].float()
            return F.normalize(descriptors, dim=-1).permute(2, 0, 1).contiguous().cpu().numpy()

        return self._backend.map_items(compute_descriptors, [pad_image(gray)])[0]

    def with_calibration(
        self, calibration: Calibration | None, search_radius: float | None = None
    ) -> "Matcher":
        """A matcher for another alignment, which shares this one's networks and threads."""
        radius = self.search_radius if search_radius is None else search_radius
        config = replace(self._config, search_radius=_validate_search_radius(radius))
        return self._replace_fields(calibration=_validate_calibration(calibration), _config=config)

    def with_threshold(
        self, threshold: float, ignores_rivals: bool = False, rival_allowance: float = 0
    ) -> "Matcher":
        """As `with_calibration`, for another threshold.

        `ignores_rivals` also keeps the matches that miss it only by being ambiguous.
        `rival_allowance` is subtracted from the penalty for that, in logits, and so raises scores.
        """
        if not rival_allowance >= 0:
            raise CrossbandError(f"rival_allowance must be 0 or more, not {rival_allowance}")
        threshold = self._resolve_threshold(threshold)
        config = replace(
            self._config,
            threshold=threshold,
            ignores_rivals=ignores_rivals,
            rival_allowance=rival_allowance,
        )
        return self._replace_fields(_config=config)

    def with_dense_scorer(self) -> "Matcher":
        """As `with_calibration`, for the dense network at its defaults."""
        networks = self._networks.without_patch_scorer()
        config = replace(DEFAULT_CONFIG, threshold=networks.calibration.threshold)
        return self._replace_fields(_networks=networks, _config=config, preset=None)

    def _replace_fields(self, **fields: object) -> "Matcher":
        """`dataclasses.replace` for a class whose constructor loads networks."""
        matcher = copy(self)
        vars(matcher).update(fields)
        return matcher

    def _match_all(self, pairs: list[ImagePair], with_field: bool = False) -> list[PairResult]:
        batches, size = [], self.batch_size
        for (sizes, _), group in groupby(pairs, lambda pair: (pair.sizes, pair.keypoints is None)):
            frame = _get_working_frame(self.calibration, sizes, self.search_radius)
            pipeline = Pipeline(
                self._networks, self._config, frame.size, self._is_paper, with_field
            )
            members = list(group)
            batches += [
                partial(match_pairs, members[i : i + size], frame, pipeline)
                for i in range(0, len(members), size)
            ]
        results = self._backend.map_items(lambda run_batch: run_batch(self._backend), batches)
        return [result for batch in results for result in batch]

    def _resolve_threshold(self, threshold: float | None) -> float:
        calibration = self._networks.calibration
        if threshold is None:
            return calibration.raw_threshold if self._is_paper else calibration.threshold
        if math.isnan(threshold) or not (self._is_paper or 0 <= threshold <= 1):
            raise CrossbandError(f"threshold must be a probability from 0 to 1, not {threshold}")
        return threshold


def _create_backend(device_name: str, threads: int | None) -> Backend:
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise CrossbandError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    device = select_device(device_name)
    if device.type == "cuda":
        return CudaBackend(device, threads or DEFAULT_CONFIG.cuda_thread_count)
    return CpuBackend(device, threads or DEFAULT_CONFIG.cpu_thread_count)


@lru_cache(maxsize=16)
def _get_working_frame(
    calibration: Calibration | None, sizes: tuple[Size, Size], search_radius: float
) -> WorkingFrame:
    calibration = resolve_calibration(calibration, sizes)
    has_epipole = calibration.epipole is not None
    return WorkingFrame(calibration, DEFAULT_CONFIG.max_parallax if has_epipole else search_radius)


def _scale_patches(patches: np.ndarray) -> NDArray[np.float32]:
    """To 0..1: 8-bit patches by 255, and each other patch by its own range."""
    grays = [to_grayscale(patch) for patch in patches]
    black, span = np.array([compute_intensity_range(gray) for gray in grays]).T[..., None, None]
    return ((np.stack(grays) - black) / span).clip(0, 1).astype(np.float32)


def _validate_pair(visible: Image, thermal: Image, keypoints: ArrayLike | None = None) -> ImagePair:
    xy = None if keypoints is None else validate_keypoints(keypoints)
    return ImagePair(validate_image(visible, "visible"), validate_image(thermal, "thermal"), xy)


def _validate_calibration(calibration: Calibration | None) -> Calibration | None:
    if not isinstance(calibration, Calibration | None):
        raise CrossbandError(
            f"calibration is {type(calibration).__name__}, not a Calibration as "
            "load_calibration(path) returns"
        )
    return calibration


def _validate_search_radius(radius: float) -> float:
    if not 1 <= radius <= MAX_SEARCH_RADIUS:
        raise CrossbandError(f"search_radius must be from 1 to {MAX_SEARCH_RADIUS}, not {radius}")
    return radius
