"""`crossband train`, from a list of pairs to a saved checkpoint."""

import csv
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import nn

from crossband.destinations import stage_outputs
from crossband.errors import CrossbandError
from crossband.models.checkpoint import (
    Checkpoint,
    get_default_weights_path,
    load_checkpoint,
    save_checkpoint,
)
from crossband.models.dense import DenseMatchNet
from crossband.models.matching.config import ScorerName
from crossband.models.matching.matcher import Matcher
from crossband.models.metadata import CheckpointMetadata
from crossband.models.patch_codes import CodeNetwork
from crossband.training.config import TrainingConfig
from crossband.training.data.cache import read_samples
from crossband.training.data.datasets import (
    Sample,
    count_by_sequence,
    select_evenly,
    split_by_scene,
    validate_samples,
)
from crossband.training.data.realignment import MAX_DISPLACEMENT, realign_array
from crossband.training.distillation import initialize_student
from crossband.training.evaluation.matching import evaluate_matcher
from crossband.training.evaluation.thresholds import fit_score_calibration
from crossband.training.patch_initialization import initialize_encoders
from crossband.training.trainer import Trainer

MIN_PAIR_COUNT = 4
MAX_HELD_OUT_PAIRS = 60
ALIGNMENT_CHECK_PAIRS = 12
INITIALIZATION_PAIRS = 40
HASHED_PAIR_COUNT = 256  # of each split; their pixels identify a run's data
MIN_MATCHES, MIN_PRECISION = 5, 0.5  # for each pair; with less, weights or data are unusable


class TrainingJob:
    """Validates its inputs when constructed, so that nothing fails hours later.

    Args:
        config: The recipe.
        samples: The pairs to train on. Those of a standard test split are skipped.
        held_out: The pairs that thresholds are fitted on; if empty, some scenes of `samples`.
        output_paths: The checkpoint, the loss curves, and the state of an unfinished run.
        device: The device to train on.
        initial: The checkpoint to fine-tune, if any.

    Raises:
        CrossbandError: The pairs are too few, too small, blank, unreadable or not aligned.
    """

    def __init__(
        self,
        config: TrainingConfig,
        samples: list[Sample],
        held_out: list[Sample],
        output_paths: list[Path],
        device: torch.device,
        initial: Checkpoint | None = None,
    ) -> None:
        if config.distill and not initial:
            raise CrossbandError("the recipe distills, so it needs the weights to start --from")
        self.config, self.device, self.initial = config, device, initial
        self.output, self.curves_file, self.state_file = output_paths
        usable = [sample for sample in samples if not sample.is_test]
        if len(usable) < MIN_PAIR_COUNT:
            skipped = f", besides {len(samples) - len(usable)} in test sets" * (usable != samples)
            raise CrossbandError(
                f"training needs {MIN_PAIR_COUNT} pairs; found {len(usable)}{skipped}"
            )
        self.samples, self.held_out = (usable, held_out) if held_out else split_by_scene(usable)
        if not self.held_out:
            raise CrossbandError(
                f"each of the {len(usable)} sequences is a single pair, so none can be held out"
            )
        validate_samples(self.samples)
        validate_samples(self.held_out)
        is_dense = initial and isinstance(initial.network, DenseMatchNet)
        self._aligner = (
            initial if initial and is_dense else load_checkpoint(get_default_weights_path("dense"))
        )
        if config.realign:
            self._validate_alignment(self.samples)
            self._validate_alignment(self.held_out)

    def run(
        self, report_progress: Callable[[float], None], compiled: bool
    ) -> dict[str, dict[str, float]]:
        """Train and save.

        Returns:
            The held-out metrics of each scorer, and those of `initial`.

        Raises:
            CrossbandError: The state file is of another run, or the trained weights match nothing.
        """
        config, initial = self.config, self.initial
        torch.manual_seed(config.seed)
        network = config.architecture.build()
        teacher = self._initialize_network(network)
        aligner = cast(DenseMatchNet, self._aligner.network)
        trainer = Trainer(network, config, self.samples, aligner, self.device, compiled, teacher)
        for progress in trainer.run(self.state_file, self._compute_run_id()):
            report_progress(progress)
        held_out = read_samples(select_evenly(self.held_out, MAX_HELD_OUT_PAIRS))
        pairs = [realign_array(pair, trainer.aligner) for _, pair, _ in held_out]
        metadata = CheckpointMetadata(architecture=config.architecture, decisions={}, training={})
        checkpoint = Checkpoint(metadata, network.cpu().eval(), "")
        decisions = {}
        metrics: dict[str, dict[str, float]] = {}
        for scorer in cast(tuple[ScorerName, ...], config.architecture.scorers):
            decisions[scorer], metrics[scorer] = fit_score_calibration(
                checkpoint, scorer, pairs, self.device
            )
            if initial and trainer.state.step:
                matcher = Matcher(scorer=scorer, weights=initial, device=str(self.device))
                metrics[f"{scorer} before"] = evaluate_matcher(matcher, pairs).summarize()
        self._validate_metrics(metrics[config.architecture.kind], trainer.state.step)
        training = self._describe_training(trainer.state.step) | {"held_out": metrics}
        metadata = metadata.model_copy(update={"decisions": decisions, "training": training})
        with stage_outputs(self.output, self.curves_file) as (checkpoint_path, curves_path):
            save_checkpoint(checkpoint_path, metadata, network)
            _write_curves(curves_path, trainer.state.curve)
        self.state_file.unlink(missing_ok=True)
        return metrics

    def _initialize_network(self, network: nn.Module) -> nn.Module | None:
        """Returns the teacher, if the recipe distills."""
        examples = select_evenly(self.samples, INITIALIZATION_PAIRS)
        if self.initial and self.config.distill:
            return initialize_student(network, self.config, self.initial, examples)
        if self.initial:
            network.load_state_dict(self.initial.network.state_dict())
        elif isinstance(network, CodeNetwork):
            dense = cast(DenseMatchNet, self._aligner.network)
            initialize_encoders(network, dense, [pair for _, pair, _ in read_samples(examples)])
        return None

    def _describe_training(self, step_count: int) -> dict:
        initial = self.initial
        if initial and not step_count:  # only the thresholds are new
            return initial.metadata.training
        return {
            "recipe": self.config.model_dump(mode="json"),
            "steps": step_count,
            "pairs": count_by_sequence(self.samples),
            "held_out_pairs": count_by_sequence(self.held_out),
            "from": initial and {"id": initial.id, "training": initial.metadata.training},
        }

    def _validate_alignment(self, samples: list[Sample]) -> None:
        """Reject pairs that are further apart than realignment corrects: their labels are wrong."""
        matcher = Matcher(weights=self._aligner, device=str(self.device))
        counts = []
        for _, pair, _ in read_samples(select_evenly(samples, ALIGNMENT_CHECK_PAIRS)):
            matches = matcher.match(pair, pair[..., 3])
            distance = np.linalg.norm(matches.thermal_xy - matches.visible_xy, axis=1)
            counts.append(np.count_nonzero(distance < MAX_DISPLACEMENT))
        if (aligned_count := sum(count >= 4 * MIN_MATCHES for count in counts)) < len(counts) / 3:
            raise CrossbandError(
                f"only {aligned_count} of {len(counts)} pairs checked in {samples[0].sequence!r} "
                f"match within {MAX_DISPLACEMENT} px: pass their --calibration or, if they are "
                "aligned, a --recipe file with `realign: false`"
            )

    def _validate_metrics(self, metrics: dict[str, float], step_count: int) -> None:
        if metrics["right"] < MIN_MATCHES or metrics["precision"] < MIN_PRECISION:
            self.state_file.unlink(missing_ok=True)
            raise CrossbandError(
                f"{self.output} was not written: after {step_count} steps, {metrics['right']} of "
                f"{metrics['matches']} matches on a held-out pair are right. Train for more "
                "--steps, start --from shipped, or check the pairs' --calibration"
            )

    def _compute_run_id(self) -> str:
        """Hash all that the result depends on. The pixels reflect calibration, crops and timing."""
        inputs = self.config, self.initial and self.initial.id, self._aligner.id
        digest = hashlib.sha256(repr(inputs).encode())
        for samples in (self.samples, self.held_out):
            digest.update(repr([(sample.sequence, sample.name) for sample in samples]).encode())
            for _, pair, _ in read_samples(select_evenly(samples, HASHED_PAIR_COUNT)):
                digest.update(pair.tobytes())
        return digest.hexdigest()


def _write_curves(path: Path, curve: list[dict[str, float]]) -> None:
    if curve:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, curve[0])
            writer.writeheader()
            writer.writerows(curve)
