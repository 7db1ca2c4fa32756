"""One small simulated pair, as the networks take it."""

import cv2
import torch

from crossband.models.matching.keypoints import detect_grid_keypoints
from crossband.models.matching.warping import pad_image
from crossband.models.patches import crop_patches
from crossband.simulation.rig import SimulatedRig

_RIG = SimulatedRig(visible_size=(370, 250), thermal_size=(370, 250))
GRAYS = cv2.cvtColor(_RIG.render_visible(0), cv2.COLOR_BGR2GRAY), _RIG.render_thermal(0)
IMAGES = [torch.from_numpy(pad_image(gray)).float()[None, None] for gray in GRAYS]
XY = torch.from_numpy(detect_grid_keypoints(GRAYS[0]))[None]


def crop_patch_pairs(size):
    return torch.stack([crop_patches(image / 255, XY[:, 100:140], size)[0] for image in IMAGES], 1)
