"""Removes the few pixels of displacement that "aligned" pairs really have."""

import torch
from torch import Tensor
from torch.nn import functional as F

from crossband.frames import Image
from crossband.models.dense import DenseMatchNet
from crossband.models.interpolation import interpolate_displacements
from crossband.models.keypoints import SPACING
from crossband.training.data.appearance import compute_luminance
from crossband.training.data.sampling import make_pixel_grid

SIZE_MULTIPLE = 64  # pairs are padded to few sizes, since each new one selects new kernels
MAX_DISPLACEMENT = 16  # pixels; beyond it, a wrong match is likelier than such a pair
SMOOTHING_SIGMAS = (12.0, 3.5, 1.5)  # in keypoint cells


@torch.no_grad()
def realign_pair(pair: Tensor, network: DenseMatchNet | None) -> Tensor:
    """Warp the thermal channel of a (H, W, 4) uint8 pair by a smooth, model-labelled field."""
    if network is None:
        return pair
    height, width, _ = pair.shape
    planes = pair.permute(2, 0, 1)[None].float()
    padded = F.pad(planes, [0, -width % SIZE_MULTIPLE, 0, -height % SIZE_MULTIPLE], mode="reflect")
    prediction = network(compute_luminance(padded), padded[:, 3:])
    (xy, is_valid), points = prediction.keypoints, prediction.points
    # Padding is not the scene, so no match in it is a label.
    is_valid = is_valid & (xy[..., 0] < width) & (xy[..., 1] < height)
    is_valid &= points[..., :2].norm(dim=-1) < MAX_DISPLACEMENT
    weight = (is_valid * (points[..., 2] - points[..., 4]).sigmoid() ** 3)[..., None]
    displacement, weight = (
        values.mT.unflatten(2, (padded.shape[2] // SPACING, -1))
        for values in (points[..., :2], weight)
    )
    field = interpolate_displacements(displacement, weight, SMOOTHING_SIGMAS)[0][-1]
    field = F.interpolate(field, scale_factor=SPACING, mode="bilinear")[..., :height, :width]
    source_xy = make_pixel_grid(width, height, pair.device) + field.permute(0, 2, 3, 1)
    x, y = (2 * source_xy + 1).unbind(-1)
    grid = torch.stack([x / width, y / height], dim=-1) - 1
    warped = F.grid_sample(planes[:, 3:], grid, "bicubic", "reflection", align_corners=False)
    return torch.cat([pair[..., :3], warped[0, 0, ..., None].round().clamp(0, 255).byte()], dim=2)


def realign_array(pair: Image, network: DenseMatchNet | None) -> Image:
    device = next(network.parameters()).device if network else None
    return realign_pair(torch.as_tensor(pair, device=device), network).cpu().numpy()
