"""Training pairs: their cache, their labels and their split."""

import cv2
import numpy as np
import pytest
import torch

from crossband.models.checkpoint import get_default_weights_path, load_checkpoint
from crossband.training.data.appearance import degrade_images
from crossband.training.data.cache import ImagePairCache
from crossband.training.data.datasets import Sample, split_by_scene
from crossband.training.data.misalignment import OCCLUDED_ERROR, Misalignment
from crossband.training.data.realignment import realign_array
from crossband.training.data.sampling import RandomSampler

CPU = torch.device("cpu")


def test_cache_is_bounded_and_interpolates_pixels(samples):
    cache = ImagePairCache(1, CPU)
    cache.load_samples(samples * 100, lambda image: image, None)
    assert len(cache.sizes) == 1_000_000 // samples[0].load()[..., 0].size
    image = samples[1].load()
    for interpolate, tolerance in ((cache.interpolate, 0.501), (cache.interpolate_batched, 1e-3)):
        sampled = interpolate(torch.tensor([1]), torch.tensor([[[[10.5, 20.0], [-3.0, 7.0]]]]))
        np.testing.assert_allclose(
            255 * sampled[0, :, 0].T, [image[20, 10:12].mean(0), image[7, 3]], atol=tolerance
        )


@pytest.mark.parametrize("is_slanted", [None, torch.tensor(True)])
def test_misalignment_ground_truth_is_consistent(is_slanted):
    torch.manual_seed(0)
    truth = Misalignment(RandomSampler(16, CPU), (200, 150), 0, is_slanted=is_slanted)
    thermal_xy = torch.tensor([(x, y) for x in range(0, 200, 9) for y in range(0, 150, 9)])
    visible_xy = truth.visible_xy[:, thermal_xy[:, 1], thermal_xy[:, 0]]
    error = truth.compute_error(visible_xy, thermal_xy - visible_xy)
    occluded = truth.occlusion[:, thermal_xy[:, 1], thermal_xy[:, 0], 0] > 0.6
    assert (
        occluded.any()
        and (error[occluded] == OCCLUDED_ERROR).all()
        and (error[~occluded] < 1e-3).all()
    )
    recovered_xy = truth.compute_displacement(visible_xy) + visible_xy
    assert ((recovered_xy - thermal_xy).norm(dim=-1) < 0.3).float().mean() > 0.9


def test_degraded_images_keep_their_structure_in_few_gray_levels(samples):
    torch.manual_seed(0)
    images = torch.from_numpy(samples[0].load()[None, None, 20:84, 20:84, 3] / np.float32(255))
    is_degraded = torch.arange(16).view(-1, 1, 1, 1) > 0
    results = degrade_images(images.expand(16, -1, -1, -1), is_degraded, RandomSampler(16, CPU))
    assert results[0].equal(images[0]) and (255 * results[1:].std((2, 3)) < 12).all()
    assert torch.corrcoef(results.flatten(1))[0, 1:].median() > 0.7


def test_realignment_removes_a_translation(samples):
    aligned = samples[0].load()
    shifted = np.dstack([aligned[..., :3], np.roll(aligned[..., 3], (3, -4), axis=(0, 1))])
    realigned = realign_array(shifted, load_checkpoint(get_default_weights_path("dense")).network)
    offset, _ = cv2.phaseCorrelate(aligned[..., 3] / 1.0, realigned[..., 3] / 1.0)
    assert np.hypot(*offset) < 0.7


def test_held_out_pairs_share_no_scene_with_training_pairs():
    named = [Sample("a", f"scene{s}_{n:03}", False, None) for s in "wxyz" for n in range(5)]
    training, held_out = split_by_scene(named)
    assert len(held_out) == 5 and not {s.name[:6] for s in training} & {
        s.name[:6] for s in held_out
    }
    _, held_out = split_by_scene([Sample("a", str(n), False, None) for n in range(100)])
    assert np.diff([int(sample.name) for sample in held_out]).tolist() == [1] * 9
