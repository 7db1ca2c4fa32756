"""The training batches and losses of the CAE and 2ChNet."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crossband.models.cae import APPROACHES, Cae, CodeCae
from crossband.models.patch_codes import CodeNetwork, compute_code_ssim, sample_codes
from crossband.models.patches import PatchNetwork, compute_ssim
from crossband.models.twochnet import TwoChNet
from crossband.training.config import TrainingConfig
from crossband.training.data import appearance
from crossband.training.data.cache import ImagePairCache
from crossband.training.data.misalignment import OCCLUDED_ERROR
from crossband.training.data.sampling import (
    AugmentationTransform,
    RandomSampler,
    make_pixel_grid,
    rotate_points,
)
from crossband.training.dense_task import CropBatch, sample_crops

NEAR_MISS_PX = (4, 24)  # the range of distances from the true point
DECODED_COUNT = 12  # triplets of a batch that train the decoders
TRIPLETS_PER_CROP = 10
POINTS_PER_CROP = 128
SSIM_BOUNDARY, SSIM_TEMPERATURE = 0.35, 0.06  # turn an SSIM into a logit
HARD_MARGIN = 1.5  # logits; the boundary is this much higher for mined negatives, lower for random


class Triplets(NamedTuple):
    """Patches in 0..1, each (B, 1, S, S)."""

    visible: Tensor
    thermal: Tensor
    negative: Tensor  # a visible patch from another position in the same image


class PatchBatch(NamedTuple):
    """Isolated patches and, for a CodeNetwork, the larger crops that it meets in the matcher."""

    triplets: Triplets
    crops: CropBatch | None


def sample_patch_batch(cache: ImagePairCache, config: TrainingConfig) -> PatchBatch:
    """Sample one training batch for the CAE or 2ChNet of `config`."""
    encoder = getattr(config.architecture, "encoder", None)
    if encoder:
        crop_config = config.model_copy(update={"batch": max(config.batch // TRIPLETS_PER_CROP, 2)})
        size, jitter_px = CodeNetwork.patch_size, encoder.tolerance_px + 1
        triplets = _sample_triplets(cache, config, config.batch, size, jitter_px)
        return PatchBatch(triplets, sample_crops(cache, crop_config))
    if config.architecture.kind == "cae":
        return PatchBatch(_sample_triplets(cache, config, config.batch, Cae.patch_size, 1), None)
    # The paper's batch size counts pairs, and a triplet gives two.
    return PatchBatch(
        _sample_triplets(cache, config, config.batch // 2, TwoChNet.patch_size, 1), None
    )


def compute_patch_losses(
    network: PatchNetwork, batch: PatchBatch, config: TrainingConfig
) -> dict[str, Tensor]:
    """Return the named losses of `network` on one batch."""
    triplets, crops = batch
    if isinstance(network, CodeNetwork):
        assert crops is not None
        return _compute_triplet_losses(network, triplets, config) | _compute_crop_losses(
            network, crops
        )
    if isinstance(network, Cae):
        decoded = network.decode_patches(torch.cat([triplets.visible, triplets.thermal], 1))
        negative = network.preprocess_targets(triplets.negative)
        return _compute_decoder_losses(decoded, "4a", negative, config)
    visible = torch.cat([triplets.visible, triplets.negative])
    scores = network(torch.cat([visible, triplets.thermal.repeat(2, 1, 1, 1)], 1))
    positive, negative = scores.chunk(2)
    return {"hinge": F.relu(torch.cat([1 - positive, 1 + negative])).mean()}


def _sample_triplets(
    cache: ImagePairCache, config: TrainingConfig, count: int, size: int, jitter_px: float
) -> Triplets:
    """Sample patches at keypoints. With augmentation, positives are up to `jitter_px` apart."""
    sampler, pairs = RandomSampler(count, cache.device), cache.sample_indices(count)
    xy, negative_xy = (cache.sample_keypoints(pairs)[:, None, None].floor() + 0.5 for _ in range(2))
    min_distance = 1 + 4 * jitter_px
    too_close = (negative_xy - xy).norm(dim=-1, keepdim=True) < min_distance
    near_xy = xy + _sample_offsets(sampler, min_distance, min_distance + 19)
    negative_xy = torch.where(
        sampler.sample_bernoulli(config.near_misses) | too_close, near_xy, negative_xy
    )
    grid = make_pixel_grid(size, size, cache.device) - (size - 1) / 2
    if not config.augment:
        pair, negative = (cache.interpolate(pairs, center + grid) for center in (xy, negative_xy))
        return Triplets(
            appearance.compute_luminance(pair), pair[:, 3:], appearance.compute_luminance(negative)
        )
    transform = AugmentationTransform(sampler)
    thermal_grid = rotate_points(
        grid, sampler.sample_uniform(-0.04, 0.04)
    ) * sampler.sample_uniform(0.96, 1.04)
    thermal_grid = thermal_grid + sampler.sample_vector(jitter_px)
    offsets = transform(grid)
    thermal = cache.interpolate(pairs, xy + transform(thermal_grid))
    thermal = appearance.augment_thermal(thermal, config, sampler)
    thermal = appearance.degrade_images(thermal, sampler.sample_bernoulli(config.degraded), sampler)
    is_dark = sampler.sample_bernoulli(config.degraded / 2)

    def render_visible(center: Tensor) -> Tensor:
        visible = appearance.augment_visible(cache.interpolate(pairs, center + offsets), sampler)
        return appearance.degrade_images(visible, is_dark, sampler)

    return Triplets(render_visible(xy), thermal, render_visible(negative_xy))


def _sample_offsets(sampler: RandomSampler, shortest: float, longest: float) -> Tensor:
    """Return (B, 1, 1, 2) offsets in any direction."""
    length = sampler.sample_log_uniform(shortest, longest)
    return rotate_points(F.pad(length, [0, 1]), sampler.sample_uniform(0, 2 * math.pi))


def _compute_triplet_losses(
    network: CodeNetwork, triplets: Triplets, config: TrainingConfig
) -> dict[str, Tensor]:
    """Rank each thermal patch's own visible patch above a random and the most similar other one."""
    count = len(triplets.thermal)
    visible = network.extract_features(torch.cat([triplets.visible, triplets.negative]), 0)
    thermal = network.extract_features(triplets.thermal, 1)
    with torch.no_grad():
        rows, columns = (network.sample_patch_codes(x).transpose(0, 1) for x in (thermal, visible))
        similarity = compute_code_ssim(rows, columns, all_pairs=True)[0].fill_diagonal_(-1)
    candidates = torch.cat([visible, visible[similarity.argmax(1)]])
    scores = network.compare_patch_features(candidates, thermal.repeat(3, 1, 1, 1))
    positive, negative, hardest = _to_logits(network, scores).chunk(3)
    losses = {
        "random_patches": 3 * _compute_logistic_loss(positive, negative, -HARD_MARGIN),
        "mined_patches": 0.5 * _compute_logistic_loss(positive, hardest, HARD_MARGIN),
    }
    if isinstance(network, CodeCae):
        few = min(count, DECODED_COUNT)
        decoded = network.decode_codes(
            network.sample_patch_codes(torch.cat([visible[:few], visible[count : count + few]])),
            network.sample_patch_codes(thermal[:few]),
        )
        decoded["visible, decoded"], negative = decoded["visible, decoded"].chunk(2)
        decoded["visible"] = network.preprocess_targets(triplets.visible[:few])
        decoded["thermal"] = network.preprocess_targets(triplets.thermal[:few])
        losses |= _compute_decoder_losses(decoded, "4b", negative, config)
    return losses


def _compute_crop_losses(network: CodeNetwork, crops: CropBatch) -> dict[str, Tensor]:
    """Rank each point's true match above near misses and the most similar other point."""
    size = crops.visible.shape[3]
    xy = (size - 1) * torch.rand(
        len(crops.visible), POINTS_PER_CROP, 2, device=crops.visible.device
    )
    displacement = crops.truth.compute_displacement(xy)
    matchable = crops.truth.compute_error(xy, displacement) < 0.5
    thermal_xy, sampler = xy + displacement, RandomSampler(xy.numel(), xy.device)
    near_xy = thermal_xy.repeat(1, 2, 1) + _sample_offsets(sampler, *NEAR_MISS_PX).view(
        len(xy), -1, 2
    )
    visible = sample_codes(network.extract_features(crops.visible, 0), xy)
    features = network.extract_features(crops.thermal, 1)
    thermal = sample_codes(features, thermal_xy)

    overlapping = (thermal_xy[:, :, None] - thermal_xy[:, None]).norm(dim=-1) < 2 * NEAR_MISS_PX[0]
    similarity = compute_code_ssim(visible, thermal, all_pairs=True)
    others = similarity.masked_fill(overlapping, -1)
    mined_xy = thermal_xy.take_along_dim(others.argmax(2, keepdim=True), dim=1)
    negatives = sample_codes(features, torch.cat([mined_xy, near_xy], dim=1))
    scores = network.compare_codes(
        visible.repeat(1, 4, 1, 1, 1), torch.cat([thermal, negatives], 1)
    )
    logits = _to_logits(network, scores).unflatten(1, (4, -1))

    # Where the thermal view is occluded, the true position is one more negative.
    occluded = crops.truth.compute_error(xy, displacement) >= OCCLUDED_ERROR
    hardest = torch.cat([logits[:, :1].masked_fill(~occluded[:, None], -20), logits[:, 1:]], dim=1)
    gaps = (others - similarity.diagonal(dim1=1, dim2=2)[..., None]) / SSIM_TEMPERATURE
    return {
        "mined_points": (
            matchable * F.softplus(HARD_MARGIN - logits[:, 0])
            + F.softplus(hardest.logsumexp(1) - HARD_MARGIN)
        ).mean(),
        "code_contrast": 0.3 * (matchable * F.softplus(gaps.logsumexp(2))).mean(),
    }


def _compute_decoder_losses(
    decoded: dict[str, Tensor], approach: str, negative: Tensor, config: TrainingConfig
) -> dict[str, Tensor]:
    """`negative` replaces the first image of `approach` in the pairs that must not match."""
    unimodal_loss = F.mse_loss if config.unimodal_loss == "mse" else _compute_dssim
    losses = {
        "visible": unimodal_loss(decoded["visible, decoded"], decoded["visible"]),
        "thermal": unimodal_loss(decoded["thermal, decoded"], decoded["thermal"]),
        "multimodal_mse": F.mse_loss(decoded["to visible by MSE"], decoded["visible"]),
        "multimodal_dssim": _compute_dssim(decoded["to visible by DSSIM"], decoded["visible"]),
    }
    if config.contrast:
        reference, translated = (decoded[name] for name in APPROACHES[approach])
        positive, negative = (
            compute_ssim(translated, image) / SSIM_TEMPERATURE for image in (reference, negative)
        )
        boundary = SSIM_BOUNDARY / SSIM_TEMPERATURE
        losses["contrast"] = (
            config.contrast / 2 * _compute_logistic_loss(positive, negative, boundary)
        )
    return losses


def _to_logits(network: CodeNetwork, scores: Tensor) -> Tensor:
    return (scores - SSIM_BOUNDARY) / SSIM_TEMPERATURE if isinstance(network, CodeCae) else scores


def _compute_logistic_loss(positive: Tensor, negative: Tensor, boundary: float) -> Tensor:
    return (F.softplus(boundary - positive) + F.softplus(negative - boundary)).mean()


def _compute_dssim(first: Tensor, second: Tensor) -> Tensor:
    return (1 - compute_ssim(first, second).mean()) / 2
