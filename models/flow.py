"""A dense displacement field: the matches' interpolation, corrected from the costs around it."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.models.cost_volume import SpatialFilter, WindowCosts
from crossband.models.encoder import STRIDE, Trunk
from crossband.models.executor import Executor
from crossband.models.interpolation import (
    enlarge_field,
    find_local_modes,
    interpolate_displacements,
    stack_squares,
)
from crossband.models.layers import (
    MAX_ACTIVATION,
    ConvUnit,
    disable_autocast,
    zero_parameters,
)

FIELD_STRIDE = 8  # pixels a cell of the field
FIELD_CENTER = (FIELD_STRIDE - 1) / 2  # cell j is centered on pixel FIELD_STRIDE * j + this
SMOOTHING_SIGMAS = (10.0, 4.0, 1.8)  # in keypoint cells, coarse to fine
WIDTHS = (16, 32, 32)
NEIGHBOR_STEP = 2  # cells between the 3x3 whose displacements the center one compares
CONTEXT_CHANNELS = len(SMOOTHING_SIGMAS) + 4
MIN_DEPTH_STEP, MIN_COST_GAIN = 3.0, 0.3  # pixels, and smoothed cost, to take a neighbor's
UNIQUENESS_GAIN = 1.5  # so the confidence is full if two thirds of the nearby matches have no rival


class FlowHead(nn.Module):
    """Each cell takes a neighbor's displacement if its costs prefer it, or else corrects its own.

    The correction and the confidence are learned. A version 1 checkpoint has their initial
    weights: no correction, and a confidence from the density of matches.
    """

    def __init__(self) -> None:
        super().__init__()
        # Costs around the displacement; each neighbor's cost and step; the context.
        self.input = nn.Linear(9 + 3 * 9 + CONTEXT_CHANNELS, WIDTHS[0])
        trunk = Trunk(WIDTHS, WIDTHS[1])
        output = ConvUnit(trunk.out_channels, 3, 1, linear=True)
        zero_parameters(output)
        self.layers = nn.Sequential(ConvUnit(WIDTHS[0], WIDTHS[0], 1), trunk, output)
        self.cost_filter = SpatialFilter(5).requires_grad_(False)

    def forward(
        self, points: Tensor, is_valid: Tensor, costs: WindowCosts, executor: Executor
    ) -> Tensor:
        """The field (B, H / 8, W / 8, 4), which `compute_confidence` reads.

        Its channels are the displacement in pixels, the logit that it is right, and the fraction
        of the nearby matches that have no rival.

        Args:
            points: `Prediction.points` of the keypoint cells.
            is_valid: (B, N) which of them to use.
            costs: From the fine search.
            executor: Overlaps the independent steps.
        """
        get_filtered = executor.submit_job(partial(self.cost_filter, costs.costs))
        with disable_autocast(points):
            interpolation = _interpolate_points(points, is_valid, costs.costs.shape[1])
        field, context, gain, uniqueness = interpolation
        costs = costs._replace(costs=get_filtered().contiguous())
        get_lookup = executor.submit_job(partial(costs.interpolate_square, field / STRIDE, 1))
        candidates = stack_squares(field, 1, NEIGHBOR_STEP, "replicate")
        steps = candidates - field[:, :, None]
        support = costs.gather_nearest(candidates / STRIDE)
        get_step = executor.submit_job(partial(_choose_step, steps, support))
        planes = [support / 4, F.softsign(steps / 4).flatten(1, 2) * 2, context]
        inputs = torch.cat([get_lookup() / 4, *planes], dim=1).flatten(2).mT
        hidden = self.input(inputs).unflatten(1, field.shape[2:])
        output = self.layers(hidden.clamp(0, MAX_ACTIVATION).permute(0, 3, 1, 2))
        correction, confidence = output.float().contiguous().split(2, dim=1)
        step = get_step()
        step = step.where(step.any(1, keepdim=True), gain * correction)
        results = [field + step, confidence + 4 * context[:, -1:], uniqueness]
        return torch.cat(results, dim=1).permute(0, 2, 3, 1)


def _choose_step(steps: Tensor, support: Tensor) -> Tensor:
    """(B, 2, h, w): the best of (B, 2, 9, h, w) steps across a depth edge, or zero.

    A hard choice by their (B, 9, h, w) costs, since a blend of two depths is wrong for both.
    """
    is_small = steps.square().sum(1) < MIN_DEPTH_STEP**2
    cost, best = support.masked_fill(is_small, -torch.inf).max(1, keepdim=True)
    step = steps.gather(2, best[:, None].expand(-1, 2, -1, -1, -1))[:, :, 0]
    return step * (cost > support[:, 4:5] + MIN_COST_GAIN)  # index 4 is the cell itself


def compute_confidence(field: Tensor) -> Tensor:
    """(..., 1) from (..., 4). The loss omits the second factor, which the logit would offset."""
    return field[..., 2:3].sigmoid() * (UNIQUENESS_GAIN * field[..., 3:]).clamp(max=1)


def _interpolate_points(points: Tensor, is_valid: Tensor, height: int) -> list[Tensor]:
    """The planes, `height` cells high, that the head starts from.

    Returns:
        The field (B, 2, h, w); the context (B, CONTEXT_CHANNELS, h, w), whose last channel is the
        log density of unambiguous matches; the gain (B, 1, h, w) of corrections, which is 0 far
        from any match; and the fraction (B, 1, h, w) of the nearby matches that are unambiguous.
    """
    grid = torch.cat([points, is_valid[..., None]], dim=-1).mT.unflatten(2, (height // 2, -1))
    displacement, logit, log_sigma, penalty, valid = grid.split([2, 1, 1, 1, 1], dim=1)
    # An ambiguous match is still the best estimate, so its penalty lowers only the confidence.
    probability = valid * logit.sigmoid()
    weight = probability**3
    fields, densities = interpolate_displacements(displacement, weight, SMOOTHING_SIGMAS)
    unambiguous = valid * (logit - penalty).clamp(min=-10).sigmoid() ** 3
    densities.append(F.avg_pool2d(unambiguous, 3, 1, 1, count_include_pad=False))
    weights = torch.cat([unambiguous, weight], dim=1)
    unique_density, density = F.avg_pool2d(weights, 5, 1, 2).chunk(2, dim=1)
    planes = [
        torch.cat([logit.clamp(-8, 8) / 4, log_sigma.clamp(-3, 3), valid], dim=1),
        (torch.cat(densities, dim=1) + 0.01).log() / 2 + 0.6,
        densities[0] / (densities[0] + 0.003),
        (unique_density + 1e-3) / (density + 1e-3),
    ]
    context, gain, uniqueness = F.interpolate(
        torch.cat(planes, dim=1), scale_factor=2.0, mode="bilinear"
    ).split([CONTEXT_CHANNELS, 1, 1], dim=1)
    field = enlarge_field(find_local_modes(displacement, probability, fields[-1]))
    return [field, context, gain, uniqueness]
