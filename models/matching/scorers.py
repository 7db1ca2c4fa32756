"""Loads the networks that a matcher's settings name, and scores candidates with them."""

from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import cast, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from crossband.errors import CrossbandError
from crossband.models.checkpoint import Checkpoint, get_default_weights_path, load_checkpoint
from crossband.models.dense import DenseMatchNet
from crossband.models.encoder import THERMAL, VISIBLE
from crossband.models.executor import Executor
from crossband.models.inference.optimization import optimize_network
from crossband.models.matching.config import Preset, ScorerName, Spectrum
from crossband.models.metadata import ScoreCalibration
from crossband.models.patches import PatchNetwork

Weights = str | PathLike[str] | Checkpoint | None

CHUNK_POINTS = 300


@dataclass(frozen=True, eq=False)
class PatchScorer:
    network: PatchNetwork
    calibration: ScoreCalibration

    def score_candidates(
        self,
        images: tuple[Tensor, Tensor],
        points: tuple[Tensor, Tensor],
        is_candidate: Tensor,
        executor: Executor,
    ) -> Tensor:
        """(B, N) probabilities for (B, 1, H, W) images in 0..1 and (B, N, 2) points in each.

        They are 0 where the (B, N) `is_candidate` is false.
        """
        visible, thermal = executor.run_parallel(
            partial(self.network.extract_features, images[VISIBLE], VISIBLE),
            partial(self.network.extract_features, images[THERMAL], THERMAL),
        )

        def score_points(visible_xy: Tensor, thermal_xy: Tensor) -> Tensor:
            raw = self.network.compare_features(visible, thermal, visible_xy, thermal_xy)
            return self.calibration.to_probability(raw)

        return executor.map_points(score_points, CHUNK_POINTS, is_candidate, *points)


@dataclass(frozen=True, eq=False)
class Networks:
    """The dense network and the patch scorer, if any, optimized for one device."""

    dense: DenseMatchNet
    dense_calibration: ScoreCalibration
    dense_id: str
    patch_scorer: PatchScorer | None
    id: str

    @property
    def calibration(self) -> ScoreCalibration:
        return self.patch_scorer.calibration if self.patch_scorer else self.dense_calibration

    def without_patch_scorer(self) -> "Networks":
        return replace(self, patch_scorer=None, id=self.dense_id)

    def score_patches(self, patches: Tensor) -> Tensor:
        """(N,) raw scores of (N, 2, S, S) patches in 0..1, which are resized to fit."""
        network = self.patch_scorer.network if self.patch_scorer else self.dense
        if patches.shape[3] != network.patch_size:
            patches = F.interpolate(patches, network.patch_size, mode="bilinear", antialias=True)
        return network(patches) if self.patch_scorer else self.dense.score_patches(patches)


def load_networks(
    scorer: ScorerName,
    preset: Preset | None,
    spectrum: Spectrum,
    weights: Weights,
    device: torch.device,
) -> Networks:
    dense, scoring = load_checkpoints(scorer, preset, spectrum, weights)
    patch_scorer, model_id = None, dense.id
    if scorer != "dense":
        network = optimize_network(cast(PatchNetwork, scoring.network), device)
        patch_scorer = PatchScorer(
            network.select_scorer(scorer), scoring.metadata.decisions[scorer]
        )
        model_id = scoring.id if preset else f"{dense.id}+{scoring.id}"
        model_id += "-4b" if scorer == "cae-4b" else ""
    dense_network = optimize_network(cast(DenseMatchNet, dense.network), device)
    calibration = dense.metadata.decisions["dense"]
    return Networks(dense_network, calibration, dense.id, patch_scorer, model_id)


def load_checkpoints(
    scorer: ScorerName, preset: Preset | None, spectrum: Spectrum, weights: Weights
) -> tuple[Checkpoint, Checkpoint]:
    """The dense network's checkpoint and the scorer's. `weights` replaces the scorer's."""
    _validate_choice("scorer", scorer, get_args(ScorerName))
    _validate_choice("preset", preset, (None, *get_args(Preset)))
    _validate_choice("spectrum", spectrum, get_args(Spectrum))
    if preset == "paper" and scorer == "dense":
        raise CrossbandError("preset 'paper' needs a paper's scorer: cae, cae-4b or 2chnet")
    kind = scorer.removesuffix("-4b")
    if isinstance(weights, Checkpoint):
        scoring = weights
    else:
        name = "2chnet-nir" if (kind, spectrum) == ("2chnet", "nir") else kind
        path = get_default_weights_path(name) if weights is None else Path(weights)
        scoring = load_checkpoint(path, kind)
    dense = scoring if kind == "dense" else load_checkpoint(get_default_weights_path("dense"))
    return dense, scoring


def _validate_choice(parameter: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        names = ", ".join(str(choice) for choice in choices if choice)
        raise CrossbandError(f"unknown {parameter} {value!r}; choose from {names}")
