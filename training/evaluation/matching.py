"""Measures a matcher on aligned pairs by misaligning them in known ways."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from crossband.models.matching.matcher import Matcher
from crossband.models.matching.preprocessing import Image
from crossband.training.data.misalignment import OCCLUDED_ERROR, Misalignment
from crossband.training.data.sampling import RandomSampler

# A correct match is within 3 px of the ground truth. Model-labelled ground truth favors the model:
# on a data set left out of training, 2.5 px from it was as strict as 3 px from the set's alignment.
TOLERANCE_PX = 2.5
MIN_CASE_COUNT = 60  # with fewer pairs, each is misaligned in several ways


@dataclass(frozen=True)
class MatchResults:
    """The matches of `case_count` misaligned pairs, and of as many unrelated ones."""

    case_count: int
    score: np.ndarray  # (N,)
    error: np.ndarray  # (N,) pixels
    unrelated_score: np.ndarray  # (M,)

    @property
    def correct(self) -> np.ndarray:
        return self.error <= TOLERANCE_PX

    def summarize(self, threshold: float = -math.inf) -> dict[str, float]:
        """Return the mean metrics of a pair, counting the matches with score >= `threshold`."""
        error = self.error[self.score >= threshold]
        correct_count = int((error <= TOLERANCE_PX).sum())
        unrelated_count = int((self.unrelated_score >= threshold).sum())
        return {
            "matches": round(len(error) / self.case_count, 1),
            "right": round(correct_count / self.case_count, 1),
            "precision": round(correct_count / max(len(error), 1), 3),
            "median_px": round(float(np.median(error)), 2) if len(error) else 0.0,
            "false_on_unrelated": round(unrelated_count / self.case_count, 2),
            "false_under_cover": round(int((error >= OCCLUDED_ERROR).sum()) / self.case_count, 2),
        }

    def tabulate_reliability(self, bin_count: int = 10) -> list[dict[str, float]]:
        """Return the mean score and the correct fraction of each score bin that has matches."""
        bins = np.minimum(self.score * bin_count, bin_count - 1).astype(int)
        return [
            {
                "score": round(float(self.score[bins == index].mean()), 3),
                "right": round(float(self.correct[bins == index].mean()), 3),
                "matches": int((bins == index).sum()),
            }
            for index in np.unique(bins)
        ]


def evaluate_matcher(matcher: Matcher, pairs: list[Image]) -> MatchResults:
    """Match (H, W, 4) working-frame pairs under misalignments that are the same on every call."""
    rows = []
    with torch.random.fork_rng(devices=[]):
        for index, pair in enumerate(pairs * math.ceil(MIN_CASE_COUNT / len(pairs))):
            torch.default_generator.manual_seed(index)
            rows.append(
                _evaluate_case(matcher, pair, pairs[(index + len(pairs) // 2) % len(pairs)])
            )
    return MatchResults(len(rows), *(np.concatenate(column) for column in zip(*rows, strict=True)))


def _evaluate_case(matcher: Matcher, pair: Image, other_pair: Image) -> tuple[np.ndarray, ...]:
    size = pair.shape[1], pair.shape[0]
    truth = Misalignment(RandomSampler(1, torch.device("cpu")), size, unrelated_probability=0)
    unrelated = cv2.resize(other_pair[::-1, ::-1, 3], size)  # rotated: it may be the same scene
    source_xy, occlusion = truth.visible_xy[0].numpy(), truth.occlusion[0, ..., 0].numpy()
    warped = cv2.remap(pair[..., 3], source_xy, None, cv2.INTER_CUBIC, None, cv2.BORDER_REFLECT)
    matches = matcher.match(pair, cv2.blendLinear(unrelated, warped, occlusion, 1 - occlusion))
    xy, thermal_xy = torch.from_numpy(matches.visible_xy), torch.from_numpy(matches.thermal_xy)
    error = truth.compute_error(xy[None], (thermal_xy - xy)[None], max_occlusion=0.99)
    return matches.score, error[0].numpy(), matcher.match(pair, unrelated).score
