"""Runs programs as CUDA graphs, since launching their kernels costs more than running them."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from threading import Lock
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from crossband.models.executor import Executor, Result
from crossband.models.inference.backend import Backend, HostExecutor, Inputs, Program

MAX_CACHED_GRAPHS = 12
EAGER_CALLS = 3  # libraries select kernels in them; and a shape used once repays no capture
_CAPTURE_LOCK = Lock()  # torch allows one capture at a time in a process


class GraphedFunction(Generic[Result]):
    """Calls `function` a few times, then replays a CUDA graph of it on the same tensors."""

    _graph: torch.cuda.CUDAGraph
    _graph_result: Result

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function, self._call_count = function, 0

    def __call__(self) -> Result:
        self._call_count += 1
        if self._call_count > EAGER_CALLS:
            self._graph.replay()
            return self._graph_result
        result = self._function()
        # In the same call, since this thread's cuBLAS and cuDNN handles must exist already.
        if self._call_count == EAGER_CALLS:
            self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            capture = torch.cuda.graph(
                self._graph, stream=stream, capture_error_mode="thread_local"
            )
            with _CAPTURE_LOCK, capture:
                self._graph_result = self._function()
        return result


class CudaBackend(Backend):
    """One upload, one graph and one download for each batch."""

    batch_size = 16

    def __init__(self, device: torch.device, thread_count: int) -> None:
        super().__init__(device, thread_count)
        self._stream, self._lock = torch.cuda.Stream(device), Lock()
        self._executor = _StreamExecutor(torch.cuda.Stream(device))
        self._get_graph = lru_cache(MAX_CACHED_GRAPHS)(self._create_graph)

    def run_program(
        self, program: Program, inputs: Inputs, executor: HostExecutor
    ) -> list[np.ndarray]:
        with executor.measure("upload"):
            staged = {name: _stack_pinned(arrays) for name, arrays in inputs.items()}
        signature = tuple((name, tensor.shape, tensor.dtype) for name, tensor in staged.items())
        with executor.measure("locate"):
            # The lock covers only the enqueueing, so one batch's host work overlaps another's.
            # A capture in inference mode would leave the process's RNG state read-only.
            with (
                self._lock,
                torch.cuda.stream(self._stream),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                buffers, run_graph = self._get_graph(program, signature)
                for name, tensor in staged.items():
                    buffers[name].copy_(tensor, non_blocking=True)
                outputs = [output.to("cpu", non_blocking=True) for output in run_graph()]
                finished = self._stream.record_event()
            finished.synchronize()
        count = len(next(iter(inputs.values())))
        return [output.numpy()[:count] for output in outputs]

    def _create_graph(
        self, program: Program, signature: tuple[tuple[str, torch.Size, torch.dtype], ...]
    ) -> tuple[dict[str, Tensor], GraphedFunction[Sequence[Tensor]]]:
        self._stream.wait_stream(torch.cuda.default_stream(self.device))  # for the weights
        buffers = {
            name: torch.empty(shape, dtype=dtype, device=self.device)
            for name, shape, dtype in signature
        }
        return buffers, GraphedFunction(partial(program, self._executor, **buffers))


class _StreamExecutor(Executor):
    """Runs submitted jobs on a second stream: one pair's kernels are too small to fill a GPU."""

    def __init__(self, side_stream: torch.cuda.Stream) -> None:
        self._side_stream = side_stream

    def submit_job(self, job: Callable[[], Result]) -> Callable[[], Result]:
        self._side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side_stream):
            result = job()
        # `job` stays referenced, or the main stream could reuse its inputs' memory too early.
        return partial(_wait_for_result, self._side_stream.record_event(), result, job)


def _wait_for_result(finished: torch.cuda.Event, result: Result, _job: object) -> Result:
    torch.cuda.current_stream().wait_event(finished)
    return result


def _stack_pinned(arrays: list[np.ndarray]) -> Tensor:
    """Pad the batch to a power of two, so that few graphs serve all batch sizes."""
    arrays = arrays + arrays[-1:] * ((1 << (len(arrays) - 1).bit_length()) - len(arrays))
    dtype = getattr(torch, np.result_type(*arrays).name)
    staged = torch.empty((len(arrays), *arrays[0].shape), dtype=dtype, pin_memory=True)
    np.stack(arrays, out=staged.numpy())
    return staged
