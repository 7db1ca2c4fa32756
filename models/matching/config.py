"""The matcher's settings and tuning constants. Light enough for `--help` to import."""

from dataclasses import dataclass
from typing import Literal

ScorerName = Literal["dense", "cae", "cae-4b", "2chnet"]
Preset = Literal["paper"]
Spectrum = Literal["thermal", "nir"]

DEFAULT_SEARCH_RADIUS = 24
MAX_SEARCH_RADIUS = 96
MAX_THREADS = 256
MAX_KEYPOINTS = 1_000_000


@dataclass(frozen=True)
class MatchingConfig:
    """Distances are in working pixels."""

    # The lowest published score.
    threshold: float = 0.0
    # Whether it applies before the penalty for rivals, for a caller that can tell them apart.
    ignores_rivals: bool = False
    # Logits subtracted from that penalty, for a caller that tolerates a few wrong matches.
    rival_allowance: float = 0.0
    # The largest displacement on each axis or, with an epipole, across the epipolar line.
    search_radius: float = DEFAULT_SEARCH_RADIUS
    # The largest displacement along the epipolar line.
    max_parallax: float = MAX_SEARCH_RADIUS
    # The distance from the line, after the pair's common offset, beyond which a match is rejected.
    epipolar_tolerance: float = 3.0
    # That tolerance in median deviations, if larger: a rolled rig spreads its right matches.
    epipolar_deviations: float = 4.0
    # The rotation in radians, or relative scale, of a pair's matches that starts a second pass.
    min_residual_similarity: float = 0.035
    # Sigma is learned against model-labelled truth, which understates errors; fitted on M3SVD's
    # training scenes.
    sigma_scale: float = 1.3
    # The networks are trained near VGA; a thermal image's long side is resized into this range.
    working_side_range: tuple[int, int] = (400, 1024)
    max_enlargement: float = 2.5
    # A smaller overlap holds no whole patch, and gives no matches.
    min_working_side: int = 64
    # A thermal pixel is dead if it differs from its neighbors by this multiple of the mean.
    dead_pixel_ratio: float = 20.0
    # The 8-bit distance from a palette within which 90% of an image's colors must lie.
    palette_tolerance: float = 20.0
    # The caller's points are padded to a multiple of this: each new shape selects new kernels.
    keypoint_multiple: int = 128
    # The host threads by default, for each type of device.
    cpu_thread_count: int = 2
    cuda_thread_count: int = 8


DEFAULT_CONFIG = MatchingConfig()
