"""How the stages of the forward pass are scheduled and timed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from torch import Tensor

Result = TypeVar("Result")


class Executor:
    """Runs each job at once, untimed. Inference backends subclass it to add concurrency."""

    def submit_job(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Returns a function that gives the result of `job`, which may run in the meantime."""
        result = job()
        return lambda: result

    def run_parallel(self, *jobs: Callable[[], Any]) -> list[Any]:
        """The results of independent jobs."""
        others = [self.submit_job(job) for job in jobs[1:]]
        return [jobs[0](), *(get_result() for get_result in others)]

    def map_chunks(
        self, function: Callable[..., Tensor], chunk_size: int, *tensors: Tensor
    ) -> Tensor:
        """`function(*tensors)`, for a function that treats each index of dimension 1 alone.

        `chunk_size` is the most indices whose intermediate values fit a processor's cache.
        """
        return function(*tensors)

    def map_points(
        self, function: Callable[..., Tensor], chunk_size: int, is_needed: Tensor, *tensors: Tensor
    ) -> Tensor:
        """As `map_chunks`, with zeros for the points that the (B, N) `is_needed` does not mark."""
        result = function(*tensors)  # for all points, so that the shapes are fixed
        return result.where(is_needed.view(is_needed.shape + (1,) * (result.ndim - 2)), 0)

    def measure(self, stage: str) -> AbstractContextManager[None]:
        return nullcontext()


SERIAL = Executor()
