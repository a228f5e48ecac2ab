"""Records the kernels of a decoding step once, and replays them for later steps of the same shape.

With few rows, Python takes longer to call the kernels than they take to run. A recording calls them on the addresses
that it saw, so each step's inputs are first copied there. On a GPU it is a CUDA graph. On a CPU it is a list of calls.
A recording is trusted only after one further step has given the same result with it as without it.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from lora_ops.engine.nested import put_tensors, take_tensors
from lora_ops.engine.private_apis import Effect, OperatorObserver, copy_each
from lora_ops.inference.fused.step import StepInputs
from lora_ops.inference.runner import CacheSpoiled
from lora_ops.kernels.cpu.library import recording_calls
from mlkit_core.errors import first_line

Forward = Callable[[StepInputs], Tensor]

STEPS_BEFORE_RECORDING = 8
"""A recording costs about what this many replays save, so it is made only for a shape that has come as often."""
MAX_CUDA_GRAPHS = 16
"""A graph holds about one layer's activations. A CPU's recording holds those of every layer, so only one is kept."""
TOLERANCE = 1e-3


class _Recording(Protocol):
    output: Tensor
    nbytes: int
    """The recording holds this much memory, as far as PyTorch's own statistics do not count it."""

    def replay(self) -> None: ...


class _CudaGraph:
    nbytes = 0

    def __init__(self, run: Callable[[], Tensor]) -> None:
        # Triton compiles its kernels and cuBLAS takes its workspace at the first call, which a capture does not allow.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self.output = run()

    def replay(self) -> None:
        self._graph.replay()


class _CallList:
    """Records the calls of the native kernels, and the few of PyTorch's operators that come between them."""

    def __init__(self, run: Callable[[], Tensor]) -> None:
        self._calls: list[Callable[[], object]] = []
        self._allocations: list[Tensor] = []
        """The kernels know these tensors only by their addresses, so none may be freed."""
        with recording_calls(self._note_kernel), OperatorObserver(self._note_operator):
            self.output = run()
        self.nbytes = sum(tensor.nbytes for tensor in self._allocations)

    def replay(self) -> None:
        for call in self._calls:
            call()

    def _note_kernel(self, kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._calls.append(partial(kernel, *arguments))

    def _note_operator(self, call: Callable[[], Any], effect: Effect, result: Any) -> None:
        if effect in ("allocates", "computes"):
            self._allocations.append(result)
        if effect == "computes":
            self._calls.append(lambda: result.copy_(call()))
        elif effect == "writes":
            self._calls.append(call)


class _StaticStep:
    """Holds a recording, with the copy of a step's inputs that it reads."""

    def __init__(self, forward: Forward, inputs: StepInputs) -> None:
        tensors, emptied = take_tensors(inputs)
        self._inputs = [tensor.clone() for tensor in tensors]
        run = partial(forward, put_tensors(self._inputs, emptied))
        self.recording: _Recording = _CudaGraph(run) if inputs.x.is_cuda else _CallList(run)
        self.is_checked = False

    def __call__(self, inputs: StepInputs) -> Tensor:
        copy_each(self._inputs, take_tensors(inputs)[0])
        self.recording.replay()
        return self.recording.output


class Replayer:
    """Runs decoding steps, through a recording wherever it has a checked one."""

    def __init__(self, device: torch.device, warn: Callable[[str], None]) -> None:
        self.is_enabled = True
        self._warn = warn
        self._max_recordings = 1 if device.type == "cpu" else MAX_CUDA_GRAPHS
        self._steps: OrderedDict[Hashable, _StaticStep] = OrderedDict()
        self._plain_steps: Counter[Hashable] = Counter()

    @property
    def nbytes(self) -> int:
        return sum(step.recording.nbytes for step in self._steps.values())

    def forget(self) -> None:
        """Drop the recordings, because a tensor that they read has moved."""
        self._steps.clear()

    def run(self, shape: Hashable, forward: Forward, inputs: StepInputs) -> Tensor:
        """Return `forward(inputs)`, which is valid until the next call. `shape` stands for all else that decides it.

        `forward` may run more than once, which only writes the same keys and values again.
        """
        static = self._steps.get(shape)
        if static is None:
            self._plain_steps[shape] += 1
            if self._plain_steps[shape] >= STEPS_BEFORE_RECORDING:
                self._record(shape, forward, inputs)
            return forward(inputs)
        self._steps.move_to_end(shape)
        replayed = static(inputs)
        if static.is_checked:
            return replayed

        expected = forward(inputs)
        static.is_checked = torch.allclose(replayed, expected, TOLERANCE, TOLERANCE, equal_nan=True)
        if not static.is_checked:
            self._disable("a replayed step gave another result than the plain one")
            raise CacheSpoiled
        return expected

    def _record(self, shape: Hashable, forward: Forward, inputs: StepInputs) -> None:
        self._plain_steps.clear()
        if len(self._steps) == self._max_recordings:
            self._steps.popitem(last=False)
        try:
            self._steps[shape] = _StaticStep(forward, inputs)
        except RuntimeError as error:
            self._disable(f"a step could not be recorded ({first_line(error)})")

    def _disable(self, reason: str) -> None:
        self.is_enabled = False
        self.forget()
        self._warn(f"mlkit calls each kernel of a decoding step on its own, which is slower, because {reason}.")
