"""The CAE and 2ChNet: their layers, their shipped weights and their version 1 checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import torch

from crossband import Matcher
from crossband.models.cae import CaeArchitecture
from crossband.models.checkpoint import get_default_weights_path, load_checkpoint
from crossband.models.patch_codes import compute_code_ssim, sample_codes
from crossband.models.patches import compute_ssim, crop_patches
from crossband.models.twochnet import TwoChNetArchitecture
from crossband.simulation.rig import SimulatedRig

RIG = SimulatedRig(visible_size=(320, 240), thermal_size=(320, 240), parallax=0)
GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture(scope="module")
def pair():
    return RIG.render_visible(0), RIG.render_thermal(0)


def test_paper_networks_have_the_published_sizes():
    twochnet = TwoChNetArchitecture(preprocessing="zero-mean").build()
    assert sum(parameter.numel() for parameter in twochnet.parameters()) == 913_377
    assert CaeArchitecture().build().visible[:15](torch.rand(2, 1, 32, 32)).shape == (2, 16, 4, 4)


def test_both_ssim_functions_give_the_textbook_value():
    first, second = torch.rand(2, 1, 1, 7, 7, generator=torch.Generator().manual_seed(0))
    covariance = np.cov(first.flatten(), second.flatten(), bias=True)
    a, b = first.mean().item(), second.mean().item()
    luminance = (2 * a * b + 1e-4) / (a * a + b * b + 1e-4)
    expected = luminance * (2 * covariance[0, 1] + 9e-4) / (covariance.trace() + 9e-4)
    assert compute_ssim(first, second).item() == pytest.approx(expected, abs=1e-5)
    for all_pairs in (False, True):
        assert compute_code_ssim(first, second, all_pairs).item() == pytest.approx(
            expected, abs=1e-5
        )


def test_patches_and_codes_are_centered_on_their_point():
    pixel_xy = torch.from_numpy(np.indices((128, 96), np.float32).T.copy())
    xy = torch.tensor([[[50.3, 40.9], [71.0, 55.6]]])
    cell_xy = pixel_xy[::4, ::4] + 1.5
    torch.testing.assert_close(sample_codes(cell_xy[None], xy).mean((2, 3)), xy)
    for axis in range(2):
        centers = crop_patches(pixel_xy[None, None, ..., axis], xy, 32).mean((2, 3))
        assert (centers - xy[..., axis]).abs().max() <= 0.5


def test_cae_scores_codes_of_two_encoders_without_its_decoders():
    cae = load_checkpoint(get_default_weights_path("cae")).network
    visible, thermal = (encoder.parameters() for encoder in cae.encoders)
    assert not any(a.equal(b) for a, b in zip(visible, thermal, strict=True))
    patches = torch.rand(3, 2, 64, 64)
    expected = cae(patches)
    del cae.visible_decoder, cae.thermal_decoder
    assert cae(patches).equal(expected)


@pytest.mark.parametrize("scorer", ["cae", "cae-4b", "2chnet"])
def test_paper_preset_accepts_aligned_pairs_and_rejects_displaced_ones(scorer, pair):
    matcher, (visible, thermal) = Matcher(scorer=scorer, preset="paper"), pair
    aligned = matcher.match(visible, thermal)
    displaced = matcher.match(visible, np.roll(thermal, (80, 80), axis=(0, 1)))
    assert len(aligned) > 0.7 * aligned.keypoints and len(aligned) > 5 * len(displaced)


@pytest.mark.parametrize(
    ("scorer", "checkpoint_id"),
    [
        ("cae", "cae-440c17264dd1"),
        ("cae-4b", "cae-440c17264dd1"),
        ("2chnet", "2chnet-117efa8ca699"),
    ],
)
def test_version_1_checkpoints_keep_their_id_and_match(scorer, checkpoint_id, pair):
    matcher = Matcher(
        scorer=scorer, weights=GOLDEN / f"{scorer.removesuffix('-4b')}.v1.safetensors"
    )
    matches = matcher.match(*pair)
    assert checkpoint_id in matcher.model_id and len(matches) > 20
    assert np.mean(np.linalg.norm(matches.thermal_xy - matches.visible_xy, axis=1) < 3) > 0.9
