"""A bounded set of image pairs, held on the training device."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import cv2
import numpy as np
import torch
from torch import Tensor

from crossband.errors import CrossbandError
from crossband.models.matching.preprocessing import Image, to_grayscale
from crossband.training.data.datasets import Sample

log = logging.getLogger(__name__)

Detector = Callable[[Image], np.ndarray]
PREFETCH_COUNT = 32


def read_samples(
    samples: list[Sample], detect: Detector | None = None
) -> Iterator[tuple[Sample, Image, np.ndarray]]:
    """Each readable sample with its image and keypoints, decoded ahead on several threads."""

    def read_sample(sample: Sample) -> tuple[Sample, Image, np.ndarray] | None:
        try:
            image = sample.load()
        except CrossbandError as error:
            log.warning("skipping %s/%s: %s", sample.sequence, sample.name, error)
            return None
        return sample, image, detect(get_visible_gray(image)) if detect else np.empty((0, 2))

    with ThreadPoolExecutor(torch.get_num_threads()) as readers:
        pending: deque[Future] = deque()
        for index in range(len(samples) + PREFETCH_COUNT):
            pending += [readers.submit(read_sample, each) for each in samples[index : index + 1]]
            if index >= PREFETCH_COUNT and (result := pending.popleft().result()):
                yield result


def get_visible_gray(pair: Image) -> Image:
    return to_grayscale(pair)  # the thermal channel is ignored, as alpha is


class ImagePairCache:
    """Pairs of any size in one flat buffer, each pixel's B, G, R and thermal in one int32."""

    def __init__(self, megapixels: int, device: torch.device) -> None:
        self.device = device
        self.pixels = torch.empty(megapixels * 1_000_000, dtype=torch.int32, device=device)

    def load_samples(
        self, samples: list[Sample], realign: Callable[[Tensor], Tensor], detect: Detector | None
    ) -> None:
        """Load samples in order until full; with `detect`, only those that have keypoints."""
        layouts, sequences, keypoints, start = [], [], [], 0
        for sample, image, xy in read_samples(samples, detect):
            height, width, _ = image.shape
            if start + height * width > len(self.pixels):
                break
            if detect and len(xy) < 2:
                continue
            aligned = realign(torch.from_numpy(image).to(self.device))
            self.pixels[start : start + height * width] = aligned.view(torch.int32).flatten()
            layouts.append((start, width, height))
            sequences.append(sample.sequence)
            keypoints.append(xy)
            start += height * width
        if not layouts:
            raise CrossbandError(f"all {len(samples)} training pairs are unreadable or constant")
        table = torch.tensor(layouts, device=self.device)
        self.starts, self.sizes = table[:, 0], table[:, 1:]
        # A sequence's weight is the square root of its length, so that a long one cannot dominate.
        lengths = Counter(sequences)
        weights = torch.tensor([lengths[name] ** -0.5 for name in sequences], device=self.device)
        self._cumulative_weights = (weights.cumsum(0) / weights.sum())[:-1]
        last_indices = {name: index for index, name in enumerate(sequences)}
        previous_indices = []
        for index, name in enumerate(sequences):
            previous_indices.append(last_indices[name])
            last_indices[name] = index
        self._previous_in_sequence = torch.tensor(previous_indices, device=self.device)
        self._keypoints = torch.from_numpy(np.concatenate(keypoints)).float().to(self.device)
        self._keypoint_counts = torch.tensor([len(xy) for xy in keypoints], device=self.device)
        self._keypoint_starts = self._keypoint_counts.cumsum(0) - self._keypoint_counts

    def sample_indices(self, count: int) -> Tensor:
        return torch.searchsorted(self._cumulative_weights, torch.rand(count, device=self.device))

    def sample_similar_indices(self, indices: Tensor) -> Tensor:
        """Other pairs, half of them from the same sequence, whose scenes are hard negatives."""
        same_sequence = torch.rand_like(indices, dtype=torch.float32) < 0.5
        return torch.where(same_sequence, self._previous_in_sequence[indices], indices.roll(1))

    def sample_keypoints(self, indices: Tensor) -> Tensor:
        offsets = torch.randint(2**31, indices.shape, device=self.device)
        offsets %= self._keypoint_counts[indices]
        return self._keypoints[self._keypoint_starts[indices] + offsets]

    def interpolate(self, indices: Tensor, xy: Tensor) -> Tensor:
        """Bilinear samples (B, 4, h, w) in 0..1 at (B, h, w, 2), with reflected borders."""
        if self.device.type != "cpu":
            return self.interpolate_batched(indices, xy)
        # On a CPU, OpenCV one pair at a time is many times faster than a batched gather.
        result = torch.empty(len(indices), 4, *xy.shape[1:3], dtype=torch.uint8)
        layouts = zip(self.starts[indices].tolist(), self.sizes[indices].tolist(), strict=True)
        for (start, (width, height)), maps, planes in zip(layouts, xy.numpy(), result, strict=True):
            image = self.pixels[start : start + width * height].view(torch.uint8).numpy()
            image = cv2.remap(
                image.reshape(height, width, 4),
                maps[..., 0],
                maps[..., 1],
                cv2.INTER_LINEAR,
                borderMode=cv2.BORDER_REFLECT_101,
            )
            cv2.split(image, list(planes.numpy()))
        return result.float().div_(255)

    def interpolate_batched(self, indices: Tensor, xy: Tensor) -> Tensor:
        """`interpolate` as tensor operations, for any device."""
        last = (self.sizes[indices] - 1)[:, None, None]
        xy = last - (xy % (2 * last) - last).abs()
        corner = xy.long().minimum(last - 1)
        x_weight, y_weight = (xy - corner)[:, None].unbind(-1)
        width = last[..., 0] + 1
        first = self.starts[indices, None, None] + corner[..., 1] * width + corner[..., 0]
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=self.device)[:, None, None]

        def gather_pixels(offset: Tensor | int) -> Tensor:
            return ((self.pixels[first + offset][:, None] >> shifts) & 255).float()

        top = gather_pixels(0).lerp(gather_pixels(1), x_weight)
        bottom = gather_pixels(width).lerp(gather_pixels(width + 1), x_weight)
        return top.lerp(bottom, y_weight) / 255
