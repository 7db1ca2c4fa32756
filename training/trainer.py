"""The optimization loop: seeded, resumable, and constant in memory."""

import io
import math
import pickle
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from crossband.documents import write_atomic
from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.models.dense import DenseMatchNet
from crossband.models.inference.backend import retain_freed_memory
from crossband.models.inference.cuda import GraphedFunction
from crossband.models.inference.optimization import optimize_network, supports_bfloat16
from crossband.models.matching.keypoints import detect_grid_keypoints, detect_sift_keypoints
from crossband.training import dense_task, patch_tasks
from crossband.training.config import TrainingConfig
from crossband.training.data.cache import ImagePairCache
from crossband.training.data.datasets import Sample
from crossband.training.data.realignment import realign_pair
from crossband.training.distillation import compute_distillation_losses

SAVE_INTERVAL_SECONDS = 20
CURVE_INTERVAL_STEPS = 50
TYPICAL_PAIR_MEGAPIXELS = 0.33
MIN_STEPS_PER_ROUND = 300
MIN_CACHED_PAIRS = 32
WARM_UP_STEPS = 300
MAX_GRADIENT_NORM = 2.0
REUSED_BATCH_COUNT = 48

_TASKS: dict[str, tuple[Callable, Callable]] = {
    "dense": (dense_task.sample_crops, dense_task.compute_dense_losses),
    "cae": (patch_tasks.sample_patch_batch, patch_tasks.compute_patch_losses),
    "2chnet": (patch_tasks.sample_patch_batch, patch_tasks.compute_patch_losses),
}


@dataclass
class TrainingState:
    step: int = 0
    seconds: float = 0.0
    round: int = 0  # each round reloads and realigns the cached pairs
    curve: list[dict[str, float]] = field(default_factory=list)


class Trainer:
    """Optimizes `network` in place.

    Args:
        network: Moved to `device`.
        config: The recipe.
        samples: The pairs to train on.
        aligner: Realigns the pairs. A dense network in training replaces it after one round.
        device: The device to train on.
        compiled: Use torch.compile and, on a GPU, compute each gradient as one CUDA graph.
        teacher: A network whose outputs replace the task's labels.
    """

    def __init__(
        self,
        network: nn.Module,
        config: TrainingConfig,
        samples: list[Sample],
        aligner: DenseMatchNet | None,
        device: torch.device,
        compiled: bool = False,
        teacher: nn.Module | None = None,
    ) -> None:
        retain_freed_memory()
        self.network, self.config, self.samples = network.to(device), config, samples
        self.aligner, self.device = aligner and deepcopy(aligner).to(device), device
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.state = TrainingState()
        self._step_network = _freeze_modules(self.network.train(), config.frozen, device)
        if config.fixed_batch_norm:
            self._step_network.get_submodule("encoder").eval()
        self._batches: deque = deque(maxlen=REUSED_BATCH_COUNT if config.reuse > 1 else 1)
        self._uses_graph = compiled and device.type == "cuda" and config.reuse == 1
        self.optimizer = _create_optimizer(self.network, config, device)
        sample_batch, compute_losses = _TASKS[config.architecture.kind]
        if teacher:
            sample_batch = dense_task.sample_crops
            compute_losses = partial(compute_distillation_losses, optimize_network(teacher, device))
        self._sample_batch, self._compute_losses = (
            torch.compile(function, dynamic=False) if compiled else function
            for function in (sample_batch, compute_losses)
        )

    @property
    def progress(self) -> float:
        if self.config.minutes:
            return min(self.state.seconds / (60 * self.config.minutes), 1)
        return self.state.step / self.config.steps if self.config.steps else 1

    def run(self, state_file: Path, run_id: str) -> Iterator[float]:
        """Yield the progress, 0..1, after each step. Resumes from `state_file` if it exists."""
        if state_file.exists():
            self._load_state(state_file, run_id)
        cache = ImagePairCache(self.config.pool_megapixels, self.device)
        while self.progress < 1:
            self._fill_cache(cache)
            compute_gradients: Callable = partial(self._compute_gradients, cache)
            if self._uses_graph:
                compute_gradients = GraphedFunction(compute_gradients)
            last_save_time = time.monotonic()
            while self.progress < min((self.state.round + 1) / self._count_rounds(), 1):
                self._run_step(compute_gradients)
                if time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                    self._save_state(state_file, run_id)
                    last_save_time = time.monotonic()
                yield self.progress
            self.state.round += 1
            if isinstance(self.network, DenseMatchNet):
                self.aligner = deepcopy(self.network).eval()
            self._save_state(state_file, run_id)
        self.network.eval()

    def _count_rounds(self) -> int:
        """More than the recipe's, if the data fills the cache several times."""
        config = self.config
        fill_count = math.ceil(len(self.samples) * TYPICAL_PAIR_MEGAPIXELS / config.pool_megapixels)
        return max(config.rounds, min(fill_count, config.steps // MIN_STEPS_PER_ROUND))

    def _fill_cache(self, cache: ImagePairCache) -> None:
        config = self.config
        aligner = self.aligner if config.realign else None
        realign = partial(realign_pair, network=aligner and optimize_network(aligner, self.device))
        detect = _detect_training_keypoints if config.augment else detect_sift_keypoints
        rng = random.Random(f"{config.seed} {self.state.round}")
        samples = rng.sample(self.samples, len(self.samples))
        if not config.minutes:  # a short run needs no more pairs than it samples
            sample_count = config.batch * config.steps // self._count_rounds()
            samples = samples[: MIN_CACHED_PAIRS + sample_count]
        uses_keypoints = config.architecture.kind != "dense" and not config.distill
        cache.load_samples(samples, realign, detect if uses_keypoints else None)

    def _run_step(self, compute_gradients: Callable[[], dict[str, Tensor]]) -> None:
        start, config, state = time.monotonic(), self.config, self.state
        torch.manual_seed(config.seed * 1_000_003 + state.step)  # a resumed run samples the same
        rate = config.learning_rate
        if config.schedule == "cosine":
            warm_up = (state.step + 1) / min(WARM_UP_STEPS, 1 + config.steps / 10)
            rate *= min(warm_up, 0.5 + 0.5 * math.cos(math.pi * self.progress))
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        losses = compute_gradients()
        self.optimizer.step()
        if state.step % CURVE_INTERVAL_STEPS == 0:
            values = {name: round(loss.item(), 5) for name, loss in losses.items()}
            if not math.isfinite(sum(values.values())):
                raise CrossbandError(
                    f"training diverged at step {state.step}: "
                    f"lower the recipe's learning_rate from {config.learning_rate}"
                )
            state.curve.append({"step": state.step, "learning_rate": rate, **values})
        state.seconds += time.monotonic() - start if state.step else 0  # step 0 compiles
        state.step += 1

    def _compute_gradients(self, cache: ImagePairCache) -> dict[str, Tensor]:
        if self.state.step % self.config.reuse and self._batches:
            batch = random.Random(self.state.step).choice(self._batches)
        else:
            self._batches.append(batch := self._sample_batch(cache, self.config))
        is_mixed = supports_bfloat16(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, is_mixed, cache_enabled=False):
            losses: dict[str, Tensor] = self._compute_losses(self._step_network, batch, self.config)
        self.optimizer.zero_grad(set_to_none=False)  # a graph writes to fixed tensors
        torch.stack(list(losses.values())).sum().backward()
        if self.config.optimizer in ("adamw", "soap"):  # the papers do not clip
            nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        return {name: loss.detach() for name, loss in losses.items()}

    def _save_state(self, state_file: Path, run_id: str) -> None:
        contents = {
            "run": run_id,
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "aligner": self.aligner and self.aligner.state_dict(),
            "state": asdict(self.state),
        }
        torch.save(contents, buffer := io.BytesIO())
        write_atomic(state_file, buffer.getvalue())

    def _load_state(self, state_file: Path, run_id: str) -> None:
        try:
            contents = torch.load(state_file, "cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            raise CrossbandError(f"{state_file} is corrupt: delete it to start again") from None
        if contents.get("run") != run_id:
            raise CrossbandError(
                f"{state_file} holds an unfinished run with other data or settings: "
                "repeat that command, delete the file, or choose another --output"
            )
        self.network.load_state_dict(contents["network"])
        self.optimizer.load_state_dict(
            self.optimizer.state_dict() | {"state": contents["optimizer"]}
        )
        self.state = TrainingState(**contents["state"])
        for group in self.optimizer.param_groups:
            group["step"] = self.state.step  # where SOAP counts
        if self.state.round and isinstance(self.network, DenseMatchNet):
            self.aligner = deepcopy(self.network).eval()
            self.aligner.load_state_dict(contents["aligner"])


def _detect_training_keypoints(gray: Image) -> np.ndarray:
    return np.concatenate([detect_sift_keypoints(gray), detect_grid_keypoints(gray)])


def _freeze_modules(network: nn.Module, names: tuple[str, ...], device: torch.device) -> nn.Module:
    """A copy that shares `network`'s tensors, with the named modules in their inference form."""
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    frozen = {
        id(each): optimize_network(each, device) for each in map(network.get_submodule, names)
    }
    return deepcopy(network, shared | frozen)


def _create_optimizer(
    network: nn.Module, config: TrainingConfig, device: torch.device
) -> torch.optim.Optimizer:
    groups: list[dict] = [
        {
            "params": [each for each in network.parameters() if (each.ndim > 1) == is_kernel],
            "lr": 0.0,
            "weight_decay": config.weight_decay if is_kernel else 0.0,
        }
        for is_kernel in (True, False)
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9)
    if config.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, alpha=0.9)
    is_cuda = device.type == "cuda"
    if config.optimizer == "soap":
        from pytorch_optimizer import SOAP  # slow to import

        # Its many small QR decompositions are slow on a GPU.
        return SOAP(groups, betas=(0.95, 0.99), precondition_frequency=40 if is_cuda else 10)
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=is_cuda)
