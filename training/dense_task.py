"""The dense network's training batches and losses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crossband.models.dense import DenseMatchNet, Prediction
from crossband.models.encoder import CELL_CENTER, STRIDE
from crossband.models.flow import FIELD_CENTER, FIELD_STRIDE
from crossband.models.keypoints import SPACING
from crossband.models.layers import (
    disable_autocast,
    gather_containing_cells,
    gather_values,
    index_containing_cells,
)
from crossband.models.wide_search import BLOCK, WIDE_RADIUS, WIDE_SIZE, WIDE_STEP
from crossband.training.config import TrainingConfig
from crossband.training.data import appearance
from crossband.training.data.cache import ImagePairCache
from crossband.training.data.distractors import (
    PeriodicPattern,
    add_overlay,
    create_overlay_templates,
)
from crossband.training.data.misalignment import OCCLUDED_ERROR, Misalignment
from crossband.training.data.sampling import (
    AugmentationTransform,
    RandomSampler,
    make_pixel_grid,
    stack_xy,
)

MATCH_TOLERANCE = 2.0  # pixels; stricter than a correct match, so that precise ones score higher
GROSS_ERROR = 12.0
MAX_REFINED_ERROR = 6.0  # a larger error is the search's, and not the refinement's
SIGMA_QUANTILE = 0.683
TEMPERATURE = 0.07
CONTRAST_QUERIES = 96  # a crop


class CropBatch(NamedTuple):
    visible: Tensor  # (B, 1, S, S)
    thermal: Tensor
    truth: Misalignment
    normal: Tensor  # (B, 1, 1, 2) across the epipolar lines; zero without an epipole


def sample_crops(cache: ImagePairCache, config: TrainingConfig) -> CropBatch:
    templates = create_overlay_templates(config.crop, cache.device)
    sampler, size = RandomSampler(config.batch, cache.device), config.crop
    uniform, bernoulli = sampler.sample_uniform, sampler.sample_bernoulli
    # Repeating structure is mostly displaced far, so that the nearest alias is no safe guess.
    is_periodic = bernoulli(config.periodic)
    is_far = torch.where(is_periodic, bernoulli(0.6), bernoulli(0.12))
    angle = uniform(0, math.pi)
    has_epipole = bernoulli(0.4)
    normal = has_epipole * torch.cat([angle.cos(), angle.sin()], dim=-1)
    has_large_step = torch.where(has_epipole, bernoulli(0.45), bernoulli(0.05))
    is_isolated = bernoulli(0.06) & ~is_periodic
    truth = Misalignment(
        sampler,
        (size, size),
        unrelated_probability=0.09,
        is_far=is_far,
        has_large_step=has_large_step,
        normal=normal,
        is_isolated=is_isolated,
        is_slanted=bernoulli(0.35),
        elongation=1 + bernoulli(0.25) * uniform(0.5, 2.5),
    )
    pattern = PeriodicPattern(sampler, size, is_periodic)
    indices, transform = cache.sample_indices(config.batch), AugmentationTransform(sampler, 1.9)
    extent = cache.sizes[indices][:, None, None]
    center = uniform(0.3, 0.7, (1, 1, 2)) * extent
    # Some foreground objects show another part of the scene, so that their outline is an edge too.
    foreground_offset = bernoulli(0.4) * sampler.sample_vector(size)

    def render_scene(visible_xy: Tensor) -> tuple[Tensor, Tensor]:
        xy, colors, opacity = pattern.render_points(visible_xy, truth)
        offset = truth.is_foreground(visible_xy) * foreground_offset
        source_xy = center + transform(xy + offset - size / 2)
        return cache.interpolate(indices, source_xy).lerp(colors, opacity), source_xy

    pixels = make_pixel_grid(size, size, cache.device)
    visible, _ = render_scene(pixels)
    thermal, source_xy = render_scene(truth.visible_xy)
    # The unrelated image shares the horizon and JPEG grid; mirrored, as it may be the same scene.
    mirrored_xy = stack_xy(extent[..., 0] - 1 - source_xy[..., 0], source_xy[..., 1])
    unrelated = cache.interpolate(cache.sample_similar_indices(indices), mirrored_xy)
    # Low-contrast negatives penalize confidence that comes from context alone.
    fading = (bernoulli(0.25) | is_isolated & bernoulli(0.4)) * uniform(0.7, 1.1).clamp(max=1)
    unrelated = unrelated.lerp(thermal.mean((2, 3), keepdim=True), fading)
    # Sensor noise alone, as under a lens cap, correlates by chance and must not match either.
    is_capped = bernoulli(0.35) & truth.is_unrelated
    visible_noise, thermal_noise = (appearance.sample_noise_image(size, sampler) for _ in range(2))
    visible = torch.where(is_capped & bernoulli(0.8), visible_noise, visible)
    unrelated = torch.where(is_capped & bernoulli(0.5) | bernoulli(0.03), thermal_noise, unrelated)
    # Around a single lit object, as at night or in smoke, the visible camera sees nothing.
    is_dark = is_isolated & ~truth.is_unrelated & bernoulli(0.7)
    darkness = is_dark * (1 - truth.compute_region_mask(pixels))
    visible = visible.lerp(uniform(0, 0.7), darkness.permute(0, 3, 1, 2))
    thermal = thermal.lerp(unrelated, truth.occlusion.permute(0, 3, 1, 2))
    if not config.augment:
        return CropBatch(appearance.compute_luminance(visible), thermal[:, 3:], truth, normal)
    visible = appearance.add_clutter(appearance.augment_visible(visible, sampler), 1, sampler)
    thermal = appearance.augment_thermal(thermal, config, sampler)
    thermal = appearance.add_clutter(thermal, -1, sampler)
    if config.degraded:
        visible = appearance.degrade_images(visible, bernoulli(config.degraded / 2), sampler)
        thermal = appearance.degrade_images(thermal, bernoulli(config.degraded), sampler)
    visible, thermal = appearance.add_border(visible, thermal, sampler)
    has_overlay = bernoulli(config.overlays) | truth.is_unrelated & bernoulli(0.4)
    visible, thermal = add_overlay(visible, thermal, templates, has_overlay, sampler)
    return CropBatch(visible, thermal, truth, normal)


def compute_dense_losses(
    network: DenseMatchNet, crops: CropBatch, config: TrainingConfig
) -> dict[str, Tensor]:
    normals = crops.normal.expand(-1, config.crop // SPACING, config.crop // SPACING, -1)
    prediction, truth = network(crops.visible, crops.thermal, normals=normals), crops.truth
    xy, is_valid = prediction.keypoints
    field = network.compute_field(prediction, is_valid)
    with disable_autocast(xy):
        displacement, logit, log_sigma, _ = prediction.points.split([2, 1, 1, 1], dim=-1)
        expected = truth.compute_displacement(xy)
        is_matchable = truth.compute_error(xy, expected) < 0.5
        residual = displacement - expected
        distance = (residual.square().sum(-1) + 0.01).sqrt()
        is_refinable = is_matchable & (distance < MAX_REFINED_ERROR)
        is_right = truth.compute_error(xy, displacement.detach()) < MATCH_TOLERANCE
        is_gross = truth.compute_error(xy, displacement.detach(), 0.99) > GROSS_ERROR
        worst_false_logit = torch.where(is_gross, logit[..., 0], -30).logsumexp(1)
        excess = (residual.detach().abs() + 0.01).log() - log_sigma
        pinball = (SIGMA_QUANTILE * excess).maximum((SIGMA_QUANTILE - 1) * excess).mean(-1)
        losses = {
            "wide": 0.5 * _compute_wide_loss(prediction, expected, is_matchable),
            "search": _compute_search_loss(network, prediction, expected, is_matchable),
            # Logarithmic, so that a wrong label has a small gradient.
            "sub_pixel": 3 * _compute_masked_mean(distance.log1p(), is_refinable),
            "confidence": 3 * F.binary_cross_entropy_with_logits(logit[..., 0], is_right.float()),
            # One confident false match among a thousand points hardly moves the mean above.
            "false_match": 0.15 * F.softplus(worst_false_logit - 1).mean(),
            "sigma": 0.3 * _compute_masked_mean(pinball, is_refinable & (logit[..., 0] > 0)),
        }
        if "encoder" not in config.frozen:
            losses["descriptors"] = 0.15 * _compute_contrastive_loss(prediction, truth)
        return losses | _compute_field_losses(field, truth)


def _compute_wide_loss(prediction: Prediction, expected: Tensor, is_matchable: Tensor) -> Tensor:
    """Cross-entropy of each point's block with the four displacements around the true one."""
    log_probability = prediction.volume.wide.logits.log_softmax(-1)
    blocks = index_containing_cells(log_probability, prediction.keypoints.xy, BLOCK)[..., None]
    position = (expected / WIDE_STEP + WIDE_RADIUS).clamp(0, WIDE_SIZE - 1.001)
    (x, y), (right, down) = position.int().unbind(-1), position.frac().unbind(-1)
    first = y * WIDE_SIZE + x
    channels = torch.stack([first, first + 1, first + WIDE_SIZE, first + WIDE_SIZE + 1], dim=-1)
    a, b, c, d = gather_values(log_probability, blocks, channels).unbind(-1)
    is_in_range = expected.abs().amax(-1) < WIDE_RADIUS * WIDE_STEP
    # Clamped, since a wrong epipolar offset excludes the true displacement altogether.
    log_likelihood = a.lerp(b, right).lerp(c.lerp(d, right), down).clamp(min=-15)
    return _compute_masked_mean(-log_likelihood, is_matchable & is_in_range)


def _compute_search_loss(
    network: DenseMatchNet, prediction: Prediction, expected: Tensor, is_matchable: Tensor
) -> Tensor:
    """Likewise in each point's window, if that contains the true displacement."""
    xy, centers = prediction.keypoints.xy, prediction.volume.wide.centers
    cells = network.list_displacements(gather_containing_cells(centers, xy, BLOCK))
    target = (1 - (expected[:, :, None] / STRIDE - cells).abs()).clamp(min=0).prod(-1)
    log_probability = prediction.volume.interpolate_logits(xy).log_softmax(-1)
    is_in_window = target.sum(-1) > 0.7
    return _compute_masked_mean(-(target * log_probability).sum(-1), is_matchable & is_in_window)


def _compute_contrastive_loss(prediction: Prediction, truth: Misalignment) -> Tensor:
    """InfoNCE over all thermal cells, which calibration's global search relies on."""
    visible, thermal = prediction.visible_descriptors, prediction.thermal_descriptors
    cell_xy = torch.randint(
        visible.shape[1], (len(visible), CONTRAST_QUERIES, 2), device=visible.device
    )
    xy = 2 * STRIDE * cell_xy + CELL_CENTER
    displacement = truth.compute_displacement(xy)
    x, y = (2 * cell_xy + displacement / STRIDE).round().clamp(0, thermal.shape[1] - 1).unbind(-1)
    queries = F.normalize(gather_containing_cells(visible, cell_xy, 1), dim=-1)
    logits = (queries @ F.normalize(thermal.flatten(1, 2), dim=-1).mT).float() / TEMPERATURE
    target = (y * thermal.shape[1] + x).long()
    losses = logits.logsumexp(-1) - logits.gather(2, target[..., None])[..., 0]
    return _compute_masked_mean(losses, truth.compute_error(xy, displacement) < 0.5)


def _compute_field_losses(field: Tensor, truth: Misalignment) -> dict[str, Tensor]:
    grid = make_pixel_grid(field.shape[2], field.shape[1], field.device).flatten(1, 2)
    xy = (FIELD_STRIDE * grid + FIELD_CENTER).expand(len(field), -1, -1)
    displacement, logit, _ = field.flatten(1, 2).split([2, 1, 1], dim=-1)
    expected = truth.compute_displacement(xy)
    distance = ((displacement - expected).square().sum(-1) + 0.01).sqrt()
    # Behind an occluder the field should continue, though nothing there shows it.
    is_matchable = truth.compute_error(xy, expected) < 0.5
    field_weight = torch.where(is_matchable, 1, 0.15 * ~truth.is_unrelated[:, 0, 0])
    error = truth.compute_error(xy, displacement.detach())
    # Confidence where the cameras see different things is worse than a near miss.
    weight = torch.where(error >= OCCLUDED_ERROR, 2.5, 1)
    target = (error < MATCH_TOLERANCE).float()
    return {
        "field": 3 * _compute_masked_mean((distance / 1.5).log1p(), field_weight),
        "field_confidence": F.binary_cross_entropy_with_logits(logit[..., 0], target, weight),
    }


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
