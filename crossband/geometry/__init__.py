"""How one camera's pixels map to the other's. NumPy only."""

from crossband.geometry.calibration import Calibration, Distortion
from crossband.geometry.homography import Points, Size, apply_homography, is_inside, make_point_grid
from crossband.geometry.lens import Lens
from crossband.geometry.stereo import Extrinsics

__all__ = [
    "Calibration",
    "Distortion",
    "Extrinsics",
    "Lens",
    "Points",
    "Size",
    "apply_homography",
    "is_inside",
    "make_point_grid",
]
