"""The dense network's stages against their plain definitions."""

import pytest
import torch
from torch.nn import functional as F
from working_images import IMAGES

from crossband.models.checkpoint import get_default_weights_path, load_checkpoint
from crossband.models.cost_volume import (
    WindowCosts,
    add_zero_border,
    arrange_tiles,
    correlate_windows,
    encode_displacement,
)
from crossband.models.interpolation import (
    enlarge_field,
    find_local_modes,
    interpolate_displacements,
)
from crossband.models.layers import make_square_offsets
from crossband.models.rivals import WideRivals, compute_rival_penalty, measure_peak_ratio
from crossband.models.wide_search import WIDE_SIZE, EpipolarBand, NeighborSum

NETWORK = load_checkpoint(get_default_weights_path("dense")).network.requires_grad_(False)


def test_window_costs_are_dot_products_stored_by_displacement():
    torch.manual_seed(0)
    visible, thermal = torch.randn(2, 8, 12, 5), torch.randn(2, 16, 24, 5)
    centers = torch.randint(-9, 10, (2, 2, 3, 2), dtype=torch.int32)
    costs = correlate_windows(arrange_tiles(visible), add_zero_border(thermal), centers, 2)
    padded = F.pad(thermal, [0, 0, *[20] * 4])
    for image, row, column in [(0, 0, 0), (0, 3, 6), (1, 5, 4), (1, 7, 11)]:
        cells = centers[image, row // 4, column // 4] + make_square_offsets(2, "cpu").long()
        keys = padded[image, 20 + 2 * row + cells[:, 1], 20 + 2 * column + cells[:, 0]]
        actual = costs[image, row, column, encode_displacement(cells, 2)]
        torch.testing.assert_close(actual, keys @ visible[image, row, column])


def test_costs_are_read_by_displacement_and_are_zero_outside_the_window():
    center, radius = torch.tensor([7, -3]), 4
    cells = center + make_square_offsets(radius, "cpu").long()
    costs = torch.zeros(1, 2, 3, 81)
    costs[..., encode_displacement(cells, radius)] = (cells[:, 0] + 100 * cells[:, 1]).float()
    window = WindowCosts(costs, center.view(1, 2, 1, 1, 1).expand(1, 2, 1, 2, 3).float(), radius)
    displacement = torch.tensor([7.25, -3.5]).view(1, 2, 1, 1).expand(1, 2, 2, 3)
    x, y = (make_square_offsets(2, "cpu") + displacement[0, :, 0, 0]).T
    torch.testing.assert_close(window.interpolate_square(displacement, 2)[0, :, 1, 2], x + 100 * y)
    candidates = torch.tensor([[11.4, 11.6, 3.0], [-7.0, -7.0, 2.0]]).view(1, 2, 3, 1, 1)
    actual = window.gather_nearest(candidates.expand(1, 2, 3, 2, 3))
    assert actual[0, :, 0, 1].tolist() == [-689, 0, 0]


def test_neighbor_sums_do_not_wrap_around_the_rows_of_displacements():
    volume = torch.rand(2, 3, WIDE_SIZE, WIDE_SIZE, generator=torch.Generator().manual_seed(0))
    expected = F.avg_pool2d(volume, 3, 1, 1, divisor_override=1)
    torch.testing.assert_close(NeighborSum()(volume.flatten(2)), expected.flatten(2))


def test_subsampled_features_are_the_even_cells():
    dense, subsampled = (NETWORK.encoder.extract_features(IMAGES[0], 0, s) for s in (False, True))
    torch.testing.assert_close(subsampled, dense[:, ::2, ::2], atol=1e-4, rtol=1e-4)


def test_the_pairs_of_a_batch_do_not_affect_each_other():
    visible, thermal = (torch.cat([image, image.flip(3) / 7]) for image in IMAGES)
    thermal[1] = thermal[1].roll((12, 50), (1, 2))
    normals = torch.tensor([0.0, 1.0]).expand(2, visible.shape[2] // 16, visible.shape[3] // 16, 2)
    batch = NETWORK(visible, thermal, normals=normals)
    batch_field = NETWORK.compute_field(batch, batch.keypoints.is_valid)
    for index in (slice(0, 1), slice(1, 2)):
        single = NETWORK(visible[index], thermal[index], normals=normals[index])
        assert (single.points - batch.points[index]).abs().quantile(0.99) < 0.01
        field = NETWORK.compute_field(single, single.keypoints.is_valid)
        assert (field - batch_field[index]).abs().quantile(0.99) < 0.01


def test_interpolation_fills_gaps_and_ignores_unweighted_values():
    displacement, weight = torch.full((1, 2, 20, 30), 5.0), torch.ones(1, 1, 20, 30)
    displacement[..., 5:15, 8:20], weight[..., 5:15, 8:20] = -80, 0
    fields, densities = interpolate_displacements(displacement, weight, (8.0, 1.0))
    assert fields[-1].flatten().tolist() == pytest.approx([5] * 1200, abs=0.05)
    assert densities[-1][0, 0, 10, 14] < 0.01 < 0.95 < densities[-1][0, 0, 0, 0]


def test_local_modes_keep_a_depth_step_and_drop_an_improbable_match():
    expected = torch.zeros(1, 2, 12, 12)
    expected[:, 0, :, 6:] = 8
    displacement, probability = expected.clone(), torch.full((1, 1, 12, 12), 0.9)
    displacement[..., 3, 2], probability[..., 3, 2] = 15, 0.1
    smooth = interpolate_displacements(displacement, probability**3, (4.0, 1.8))[0][-1]
    field = enlarge_field(find_local_modes(displacement, probability, smooth))
    assert (field - F.interpolate(expected, scale_factor=2.0)).abs().max() < 0.5


def test_a_separate_peak_is_a_rival_and_a_ridge_is_not():
    costs = torch.zeros(2, 1, 1, 9, 9)
    costs[0, ..., 4, :] = 8 - 0.1 * (torch.arange(9) - 4).abs()
    costs[1, ..., 4, 4], costs[1, ..., 4, 6], costs[1, ..., 0, 0] = 8, 6, -14
    costs = costs.flatten(3)
    ratios = measure_peak_ratio(costs, torch.tensor(True), 4).flatten()
    assert ratios.tolist() == pytest.approx([0, 0.75], abs=0.01)
    assert not measure_peak_ratio(costs, costs != 6, 4).any()


@pytest.mark.parametrize(
    ("offset", "expected"),
    [(0, [-8, 0, 8]), (3, [0, 8]), (24, [0, 8, 16, 24, 32]), (-20, [-24, -16, -8, 0])],
)
def test_the_band_covers_the_offset_and_the_calibrated_line(offset, expected):
    across = torch.arange(-40.0, 41, 8)
    band = EpipolarBand(torch.tensor([[[[0.0, 1.0]]]]), torch.full((1, 1, 1, 1), float(offset)))
    log_prior = band.compute_log_prior(torch.stack([torch.full_like(across, 70), across], dim=1))
    assert across[log_prior.flatten() == 0].tolist() == expected


def test_low_support_is_penalized_only_with_a_second_peak():
    ambiguity, support = torch.full((1, 1, 1, 1), 0.95), torch.full((1, 1), 0.1)
    wide = WideRivals(ambiguity, support)
    blocks, channels = (torch.zeros(1, 2, count, dtype=torch.int32) for count in (4, 2))
    peak_ratio = torch.tensor([[[0.22], [0.4]]])
    near_object, pattern_edge = compute_rival_penalty(wide, peak_ratio, blocks, channels).flatten()
    assert near_object == 0 and pattern_edge > 10
