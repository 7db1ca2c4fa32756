"""The one interface behind which devices differ, and the host threads that all of them use."""

import ctypes
import platform
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Barrier
from time import perf_counter
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from crossband.errors import CrossbandError
from crossband.models.executor import Executor, Result

Item = TypeVar("Item")

# Fixed-shape tensor code, called as program(executor, **inputs). Equal programs share CUDA graphs.
Program = Callable[..., Sequence[Tensor]]
Inputs = dict[str, list[np.ndarray]]  # for each of a program's arguments, one array a batch item


class _SharedJob(Generic[Result]):
    """A job that its caller runs if no other thread has started it, so nesting cannot deadlock."""

    def __init__(self, pool: ThreadPoolExecutor, job: Callable[[], Result]) -> None:
        # A cancelled future stays in the pool's queue, so it must not refer to the job's tensors.
        self._pending = pending = [job]
        self._future = pool.submit(lambda: _run_inference(pending.pop()))

    def run_if_pending(self) -> None:
        if self._future.cancel():
            self._future = Future()
            self._future.set_result(self._pending.pop()())

    def get_result(self) -> Result:
        self.run_if_pending()
        return self._future.result()


class HostExecutor(Executor):
    """Runs one call's stages on a backend's threads, and sums their times in `stage_seconds`."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self.stage_seconds: dict[str, float] = defaultdict(float)

    def submit_job(self, job: Callable[[], Result]) -> Callable[[], Result]:
        return _SharedJob(self._pool, job).get_result

    def run_parallel(self, *jobs: Callable[[], Any]) -> list[Any]:
        others = [_SharedJob(self._pool, job) for job in jobs[1:]]
        first = jobs[0]()
        for other in reversed(others):
            other.run_if_pending()
        return [first, *(other.get_result() for other in others)]

    def map_chunks(
        self, function: Callable[..., Tensor], chunk_size: int, *tensors: Tensor
    ) -> Tensor:
        chunk_count = -(-tensors[0].shape[1] // chunk_size)
        chunks = zip(*(tensor.chunk(chunk_count, dim=1) for tensor in tensors), strict=True)
        return torch.cat(self.run_parallel(*(partial(function, *each) for each in chunks)), dim=1)

    def map_points(
        self, function: Callable[..., Tensor], chunk_size: int, is_needed: Tensor, *tensors: Tensor
    ) -> Tensor:
        indices = is_needed.any(0).nonzero()[:, 0]
        indices = indices if len(indices) else indices.new_zeros(1)  # no layer takes an empty batch
        is_selected, *selected = (each[:, indices] for each in (is_needed, *tensors))
        map_selected = partial(self.map_chunks, function, chunk_size)
        values = super().map_points(map_selected, chunk_size, is_selected, *selected)
        return values.new_zeros(is_needed.shape + values.shape[2:]).index_copy_(1, indices, values)

    @contextmanager
    def measure(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.stage_seconds[stage] += perf_counter() - start


class Backend(ABC):
    """A device, and host threads on each of which torch is single-threaded.

    The networks are too small for splitting single operations to pay, and OpenMP's threads spin
    while they wait. The calling program's own torch settings are unchanged.
    """

    batch_size: int  # the pair count at which `run_program` is most efficient

    def __init__(self, device: torch.device, thread_count: int) -> None:
        retain_freed_memory()
        self.device, self.thread_count = device, thread_count
        self._pool = ThreadPoolExecutor(thread_count, "crossband-match")
        caller_thread_count, barrier = torch.get_num_threads(), Barrier(thread_count)

        def initialize_thread(_: int) -> None:
            torch.get_num_threads()  # a thread's first call copies the process-wide setting
            torch.set_num_threads(1)
            barrier.wait()

        try:
            list(self._pool.map(initialize_thread, range(thread_count)))
        finally:
            barrier.abort()  # if one thread could not start, the others would wait forever
            torch.set_num_threads(caller_thread_count)

    def map_items(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply `function` on the backend's threads. Call it from any other thread."""
        return list(self._pool.map(partial(_run_inference, function), items))

    def create_executor(self) -> HostExecutor:
        return HostExecutor(self._pool)

    @abstractmethod
    def run_program(
        self, program: Program, inputs: Inputs, executor: HostExecutor
    ) -> list[np.ndarray]:
        """Stack the inputs on the device, run `program`, and return its outputs on the host."""


class CpuBackend(Backend):
    batch_size = 1  # one pair's activations already exceed the cache

    def run_program(
        self, program: Program, inputs: Inputs, executor: HostExecutor
    ) -> list[np.ndarray]:
        tensors = {name: torch.from_numpy(np.stack(arrays)) for name, arrays in inputs.items()}
        return [output.numpy() for output in program(executor, **tensors)]


def select_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise CrossbandError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise CrossbandError(
            f"there is no device {name}: torch {torch.__version__} finds "
            f"{torch.cuda.device_count()} CUDA GPUs"
        )
    return torch.device("cuda", int(index or 0))


def retain_freed_memory() -> None:
    """By default glibc returns each pair's temporaries to the kernel, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for parameter, megabytes in ((trim_threshold, 128), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(parameter, megabytes << 20)


def _run_inference(function: Callable[..., Result], *arguments: object) -> Result:
    with torch.inference_mode():  # it is thread-local
        return function(*arguments)
