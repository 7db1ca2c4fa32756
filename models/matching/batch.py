"""The host's part of matching a batch: into the working frame, and back to original pixels."""

from functools import partial
from typing import NamedTuple

import numpy as np

from crossband.frames import Image
from crossband.geometry import Size, is_inside
from crossband.images import compute_intensity_range
from crossband.models.flow import FIELD_CENTER, FIELD_STRIDE
from crossband.models.inference.backend import Backend, HostExecutor, Inputs
from crossband.models.matching import pipeline as columns
from crossband.models.matching.keypoints import convert_keypoints, detect_sift_keypoints
from crossband.models.matching.matches import Matches
from crossband.models.matching.pipeline import Pipeline
from crossband.models.matching.residual import estimate_residual_similarity
from crossband.models.matching.warping import WorkingFrame, pad_image
from crossband.registration import Registration

_FIELD_TO_WORKING = np.array(
    [[FIELD_STRIDE, 0, FIELD_CENTER], [0, FIELD_STRIDE, FIELD_CENTER], [0, 0, 1]]
)


class ImagePair(NamedTuple):
    visible: Image
    thermal: Image
    keypoints: np.ndarray | None  # (N, 2) the caller's, in visible pixels

    @property
    def sizes(self) -> tuple[Size, Size]:
        return self.visible.shape[1::-1], self.thermal.shape[1::-1]


class PairResult(NamedTuple):
    matches: Matches
    frame: WorkingFrame
    field: np.ndarray | None  # (H / 8, W / 8, 3) in the padded working frame

    def create_registration(self) -> Registration:
        assert self.field is not None
        to_thermal, (width, height) = self.frame.to_thermal_matrix, self.frame.size
        field = self.field[: -(-height // FIELD_STRIDE), : -(-width // FIELD_STRIDE)]
        field = field * to_thermal.diagonal().astype(np.float32)
        grid_to_thermal = to_thermal @ _FIELD_TO_WORKING
        return Registration(self.frame.calibration, field, grid_to_thermal, self.matches)


def match_pairs(
    pairs: list[ImagePair], frame: WorkingFrame, pipeline: Pipeline, backend: Backend
) -> list[PairResult]:
    """Match pairs of one size, of which all or none have keypoints."""
    executor, count, in_place = backend.create_executor(), len(pairs), pipeline.is_paper
    with executor.measure("condition"):
        grays = executor.run_parallel(
            *(partial(frame.warp_thermal, pair.thermal) for pair in pairs),
            *(partial(frame.warp_visible, pair.visible) for pair in pairs),
        )
        thermal, visible = grays[:count], grays[count:]
        inputs: Inputs = {
            "visible": [pad_image(gray) for gray in visible],
            "thermal": [pad_image(gray) for gray in thermal],
            "in_view": [frame.cell_in_view] * count,
        }
        if pipeline.networks.patch_scorer:
            ranges = [
                [*map(compute_intensity_range, two)] for two in zip(visible, thermal, strict=True)
            ]
            inputs["ranges"] = [*np.array(ranges, np.float32)]
        if frame.cell_normals is not None and not in_place:
            inputs["normals"] = [frame.cell_normals] * count
            if frame.cell_overlay_displacements is not None:
                inputs["overlay_displacements"] = [frame.cell_overlay_displacements] * count

    with executor.measure("keypoints"):
        keypoints = [pair.keypoints for pair in pairs]
        if in_place and keypoints[0] is None:
            keypoints = [frame.to_visible(detect_sift_keypoints(gray)) for gray in visible]
        if given := [xy for xy in keypoints if xy is not None]:
            inputs["xy"] = convert_keypoints(given, frame)
            inputs["in_view"] = [np.ones(len(xy), bool) for xy in inputs["xy"]]

    tables, *fields = backend.run_program(pipeline, inputs, executor)
    for index in range(count):
        pair_inputs = {name: arrays[index : index + 1] for name, arrays in inputs.items()}
        pair_outputs = [output[index] for output in (tables, *fields)]
        _rematch_if_rotated(pair_inputs, pair_outputs, frame, pipeline, backend, executor)
    seconds = {stage: total / count for stage, total in executor.stage_seconds.items()}
    return [
        PairResult(_read_table(table, frame, xy, seconds), frame, field)
        for table, xy, field in zip(
            tables, keypoints, fields[0] if fields else [None] * count, strict=True
        )
    ]


def _rematch_if_rotated(
    inputs: Inputs,
    outputs: list[np.ndarray],
    frame: WorkingFrame,
    pipeline: Pipeline,
    backend: Backend,
    executor: HostExecutor,
) -> None:
    """Overwrite one pair's table and field with a second pass's, if that has more matches."""
    table, *fields = outputs
    similarity = estimate_residual_similarity(table, pipeline.config)
    if similarity is None:
        return
    corrected = inputs | {"thermal": [similarity.correct_image(inputs["thermal"][0])]}
    [second], *second_fields = backend.run_program(pipeline, corrected, executor)
    similarity.restore_table(second, pipeline, frame.cell_normals)
    if second[:, columns.IS_MATCH].sum() <= table[:, columns.IS_MATCH].sum():
        return
    table[:] = second
    for field, [second_field] in zip(fields, second_fields, strict=True):
        similarity.restore_field(second_field)
        field[:] = second_field


def _read_table(
    table: np.ndarray, frame: WorkingFrame, keypoints: np.ndarray | None, seconds: dict[str, float]
) -> Matches:
    index = np.flatnonzero(table[:, columns.IS_MATCH])
    rows = table[index]
    visible_xy = frame.to_visible(rows[:, columns.XY]) if keypoints is None else keypoints[index]
    matches = Matches(
        visible_xy.astype(np.float32),
        frame.to_thermal(rows[:, columns.THERMAL_XY]).astype(np.float32),
        rows[:, columns.SCORE].copy(),
        int(table[:, columns.IS_TRIED].sum()),
        dict(seconds),
        rows[:, columns.SIGMA] / np.float32(frame.scale),
        index,
    )
    in_view = is_inside(visible_xy, frame.calibration.visible_size)  # a cell may be partly out
    return matches if in_view.all() else matches[in_view]
