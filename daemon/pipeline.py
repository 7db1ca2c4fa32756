"""From a source's pairs to their matches, and the reason when there are none."""

import logging
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from crossband.calib.edge_blending import EDGE_BLENDING_REASON, EdgeBlendingDetector
from crossband.daemon.sources.pair_source import PairSource
from crossband.daemon.sources.transforms import RigTransforms
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES, Image, Pair
from crossband.geometry import Calibration
from crossband.images import is_blank, is_dark
from crossband.models.matching.matches import Matches
from crossband.registration import Registration
from crossband.wire import State

if TYPE_CHECKING:
    from crossband.calib.online.calibrator import OnlineCalibrator
    from crossband.calib.online.per_pair import PerPairCalibrator
    from crossband.models.matching.matcher import Matcher
    from crossband.models.matching.tracking import TrackedKeypoints, Tracker

log = logging.getLogger(__name__)


Inference = tuple[Matches, Registration | None]


class PairResult(NamedTuple):
    pair: Pair
    start_ns: int  # time.monotonic_ns() when it left the source
    matches: Matches
    state: State
    detail: str = ""
    calibration: Calibration | None = None
    registration: Registration | None = None


@dataclass
class _Job:
    pair: Pair
    masked: Pair | CrossbandError
    start_ns: int
    keypoints: "Future[TrackedKeypoints] | None" = None
    batch: "Future[list[Inference]] | None" = None
    batch_index: int = 0

    def get_masked_pair(self) -> Pair:
        if isinstance(self.masked, CrossbandError):
            raise self.masked
        return self.masked


class Pipeline:
    """Returns a result for each of the source's pairs, in order.

    With `prefetch`, the matcher runs on later pairs in batches. The queue is always filled to the
    same depth before a pair is finished, so no result depends on timing.
    """

    def __init__(
        self,
        source: PairSource,
        calibrator: "OnlineCalibrator | PerPairCalibrator",
        transforms: RigTransforms,
        tracker: "Tracker | None",
        matcher: "Matcher",
        prefetch: bool,
        is_thermal: bool = True,
    ) -> None:
        """Unless `is_thermal`, the second camera may rightly share the visible one's fine edges."""
        self.source, self.calibrator = source, calibrator
        self._transforms, self._tracker = transforms, tracker
        self.is_tracking = tracker is not None
        self._batch_size = matcher.batch_size if prefetch else 1
        self._pool, self._depth = None, 1
        if prefetch and matcher.concurrency * self._batch_size > 1:
            self._pool = ThreadPoolExecutor(matcher.concurrency, "prefetch")
            # One batch more than can run, so that a thread that finishes finds the next ready.
            self._depth = (matcher.concurrency + 1) * self._batch_size
        self._flow_pool = ThreadPoolExecutor(1, "optical-flow")  # one thread keeps frame order
        self._blending_detector = EdgeBlendingDetector() if is_thermal else None
        self._has_blended_pair = self._has_matched_pair = False
        self._jobs: deque[_Job] = deque()
        self._unsubmitted: deque[_Job] = deque()
        self._prefetch_matcher: Matcher | None = None
        self._source_error: Exception | None = None
        self._read_count, self._time_offset_ns = 0, calibrator.time_offset_ns
        self._tracked_sequence, self._size_error, self._has_valid_sizes = "", "", False

    @property
    def has_ended(self) -> bool:
        return self.source.has_ended and not self._jobs and not self._source_error

    def read_pairs(self, timeout: float) -> bool:
        """Fills the queue, and returns whether `process_pair` has a pair to process."""
        if self._time_offset_ns != self.calibrator.time_offset_ns:
            self._time_offset_ns = self.calibrator.time_offset_ns
            self.source.set_time_offset(self._time_offset_ns, self._read_count)
        while len(self._jobs) < self._depth and not self.source.has_ended:
            try:
                pair = self.source.get_pair(timeout, self.calibrator.calibration)
            except Exception as error:  # raised after the pairs before it
                self._source_error = error
                break
            if pair:
                self._add_job(pair)
            elif not self.source.has_ended:
                return False
        if self._source_error and not self._jobs:
            raise self._source_error
        return bool(self._jobs)

    def process_pair(self, needs_registration: bool) -> PairResult:
        self._submit_batches(needs_registration)
        job = self._jobs.popleft()
        pair = job.pair
        if freeze := pair.freeze:
            state: State = "repeat" if freeze.is_brief else "frozen"
            calibration = self.calibrator.calibration
            return PairResult(
                pair, job.start_ns, Matches.create_empty(), state, freeze.description, calibration
            )
        try:
            matches, registration = self._match_job(job, needs_registration)
        except CrossbandError as error:
            if not self._has_valid_sizes:  # an error in the settings, not a camera fault
                raise
            if str(error) != self._size_error:
                log.warning("not matching: %s", error)
            self._size_error = str(error)
            return PairResult(pair, job.start_ns, Matches.create_empty(), "wrong_size", str(error))
        self._has_valid_sizes, self._size_error = True, ""
        calibration, detector = self.calibrator.calibration, self._blending_detector
        if calibration and detector and detector.is_blended(*_get_images(pair), calibration):
            if not self._has_blended_pair:
                log.warning("not matching: %s", EDGE_BLENDING_REASON)
            self._has_blended_pair, detail = True, EDGE_BLENDING_REASON
            return PairResult(pair, job.start_ns, matches[:0], "no_matches", detail, calibration)
        self._has_matched_pair |= len(matches) > 0
        state, detail = self._classify_pair(matches, pair)
        return PairResult(pair, job.start_ns, matches, state, detail, calibration, registration)

    def check_edge_blending(self) -> None:
        """Raises CrossbandError if blended edges are why no pair had matches."""
        if self._has_blended_pair and not self._has_matched_pair:
            raise CrossbandError(EDGE_BLENDING_REASON)

    def register_pair(self, pair: Pair) -> Registration | None:
        """Registers any pair under the calibration in force; None if that does not apply."""
        with suppress(CrossbandError):
            if matcher := self.calibrator.matcher:
                return matcher.register(*_get_images(self._transforms.apply_masks(pair)))
        return None

    def close(self) -> None:
        for _ in self._jobs:
            self.source.counter.count_pair_dropped("shutdown")
        for pool in filter(None, (self._pool, self._flow_pool)):
            pool.shutdown(wait=False, cancel_futures=True)

    def _add_job(self, pair: Pair) -> None:
        start_ns = time.monotonic_ns()
        try:
            job = _Job(pair, self._transforms.apply_masks(pair), start_ns)
        except CrossbandError as error:
            job = _Job(pair, error, start_ns)
        self._read_count += 1
        self._jobs.append(job)
        if self._pool:
            self._unsubmitted.append(job)

    def _submit_batches(self, needs_registration: bool) -> None:
        if not self._pool:
            return
        matcher = self.calibrator.matcher
        if matcher is None or matcher is not self._prefetch_matcher:
            self._prefetch_matcher, self._unsubmitted = matcher, self._jobs.copy()
            for job in self._jobs:
                if job.batch:
                    job.batch.cancel()
                job.batch = None
        queue = self._unsubmitted
        while matcher and queue and (len(queue) >= self._batch_size or self.source.has_ended):
            jobs = [queue.popleft() for _ in range(min(len(queue), self._batch_size))]
            jobs = [job for job in jobs if isinstance(job.masked, Pair) and not job.pair.freeze]
            for job in jobs:
                self._locate_keypoints(job, matcher)
            batch = self._pool.submit(self._infer_batch, matcher, jobs, needs_registration)
            for index, job in enumerate(jobs):
                job.batch, job.batch_index = batch, index

    def _locate_keypoints(self, job: _Job, matcher: "Matcher") -> None:
        """Starts the optical flow into this pair, once there is a calibration of its sizes."""
        pair, calibration = job.get_masked_pair(), matcher.calibration
        sizes = pair.visible.size, pair.thermal.size
        if self._tracker and not job.keypoints and calibration and calibration.sizes == sizes:
            if pair.sequence != self._tracked_sequence:
                self._tracked_sequence = pair.sequence
                self._flow_pool.submit(self._tracker.reset)
            locate = self._tracker.locate_keypoints
            job.keypoints = self._flow_pool.submit(locate, pair.visible.image, calibration)

    def _infer_batch(
        self, matcher: "Matcher", jobs: list[_Job], needs_registration: bool
    ) -> list[Inference]:
        """Safe from any thread. If tracking, the matches are at the tracker's lower threshold."""
        images = [_get_images(job.get_masked_pair()) for job in jobs]
        registrations: list[Any] = [None] * len(jobs)
        if needs_registration and matcher.preset is None:
            registrations = [matcher.register(*image_pair) for image_pair in images]
            if not self._tracker:
                return [(registration.matches, registration) for registration in registrations]
        inputs: list[Any] = [
            (*image_pair, job.keypoints.result().xy) if job.keypoints else image_pair
            for image_pair, job in zip(images, jobs, strict=True)
        ]
        matcher = self._tracker.relax_threshold(matcher) if self._tracker else matcher
        return list(zip(matcher.match_batch(inputs), registrations, strict=True))

    def _get_inference(self, job: _Job, matcher: "Matcher", needs_registration: bool) -> Inference:
        if job.batch and matcher is self._prefetch_matcher:
            with suppress(CrossbandError):  # another pair of the batch may be the cause
                matches, registration = job.batch.result()[job.batch_index]
                if registration is not None or not needs_registration:
                    return matches, registration
        self._locate_keypoints(job, matcher)
        return self._infer_batch(matcher, [job], needs_registration)[0]

    def _match_job(self, job: _Job, needs_registration: bool) -> Inference:
        pair, matcher, prefetched = job.get_masked_pair(), self.calibrator.matcher, None
        with suppress(CrossbandError):  # the calibrator decides about a frame of another size
            if matcher:
                candidates, registration = self._get_inference(job, matcher, needs_registration)
                prefetched = matcher, candidates[candidates.score >= matcher.threshold]
        matches = self.calibrator.match_pair(pair, prefetched)
        current = self.calibrator.matcher
        if current is None:
            return matches, None
        if not prefetched or current is not matcher:  # this pair has changed the calibration
            candidates, registration = matches, None
            if self._tracker or needs_registration:
                candidates, registration = self._get_inference(job, current, needs_registration)
        if self._tracker and job.keypoints:
            tracked = self._tracker.filter_matches(candidates, job.keypoints.result())
            matches = (
                tracked if len(matches) else tracked[:0]
            )  # no track outlives all confident matches
        keep = self._transforms.visible.find_unmasked(matches.visible_xy, pair.visible.size)
        keep &= self._transforms.thermal.find_unmasked(matches.thermal_xy, pair.thermal.size)
        return matches if keep.all() else matches[keep], registration

    def _classify_pair(self, matches: Matches, pair: Pair) -> tuple[State, str]:
        report = self.calibrator.report
        if not len(matches) and is_dark(pair.visible.image):
            return "dark", "the visible camera sees almost no light"
        if report.state in ("uncalibrated", "drifted"):
            return report.state, report.reason
        if len(matches):
            return "ok", ""
        for modality in MODALITIES:
            if is_blank(getattr(pair, modality).image):
                return "no_matches", f"the {modality} frame is blank"
        return "no_matches", "the two views have nothing in common"


def _get_images(pair: Pair) -> tuple[Image, Image]:
    return pair.visible.image, pair.thermal.image
