"""CUDA-graph replay of a whole step of a search: transformation, model, loss, update and projection."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from feint.execution.backends.cuda import recording
from feint.rng import watch_generators

Values = dict[str, Any]

MAX_GRAPH_COUNT = 32
# A relative L2 error. cuDNN's backward pass is not deterministic, and a step takes signs of the gradient.
MAX_STEP_ERROR = 0.5


class StepGraphs:
    """Calls `step`, and replays it as a graph from the second call with the same shapes on.

    Args:
        step: Maps named values to named values. It must not modify its arguments, and may write to other
            tensors only if a repeat changes nothing. Under a graph, CPU tensors arrive on the device.
            Arguments that are not tensors select the graph, and such results are the same in each replay.
        recorder: Records the graphs.

    Attributes:
        has_failed: Whether a capture has failed. All later calls are then eager.
    """

    def __init__(self, step: Callable[[Values], Values], recorder: recording.GraphRecorder) -> None:
        self.step, self.recorder, self.has_failed = step, recorder, False
        self._seen_keys: set[Hashable] = set()
        self._graphs: dict[Hashable, _CapturedStep] = {}

    def __call__(self, values: Values) -> Values:
        key = tuple(
            (name, value.shape, value.dtype) if isinstance(value, Tensor) else (name, value)
            for name, value in values.items()
        )
        is_due = key in self._seen_keys and key not in self._graphs and len(self._graphs) < MAX_GRAPH_COUNT
        self._seen_keys.add(key)
        if is_due and not self.has_failed:
            capture = functools.partial(_CapturedStep, self.step, values, self.recorder)
            if graph := self.recorder.try_capture(capture):
                self._graphs[key] = graph
            self.has_failed = graph is None
        return self._graphs[key].replay_step(values) if key in self._graphs else self.step(values)


class _CapturedStep:
    def __init__(
        self, step: Callable[[Values], Values], values: Values, recorder: recording.GraphRecorder
    ) -> None:
        self.inputs = {
            name: value.to(recorder.device, copy=True)
            for name, value in values.items()
            if isinstance(value, Tensor)
        }
        # Each of the calls here makes the same random draws, and leaves them to the real step.
        generators = watch_generators(device=recorder.device)
        try:
            expected = recorder.warm_up(lambda: step(values | self.inputs))
            generators.restore_states()
            self._replay, self.outputs = recorder.record_graph(lambda: step(values | self.inputs))
            input_names = {id(tensor): name for name, tensor in self.inputs.items()}
            self._unchanged = {
                name: input_names[id(value)]
                for name, value in self.outputs.items()
                if id(value) in input_names
            }
            self._computed = {
                name: value
                for name, value in self.outputs.items()
                if isinstance(value, Tensor) and name not in self._unchanged
            }
            actual = self.replay_step(values)
        finally:
            generators.restore_states()
        for name, value in self._computed.items():
            if value.is_floating_point() and value.ndim > 2:  # a threshold can flip a per-row value
                recording.check_replay(name, actual[name], expected[name], MAX_STEP_ERROR)

    def replay_step(self, values: Values) -> Values:
        for name, tensor in self.inputs.items():
            tensor.copy_(values[name], non_blocking=True)
        self._replay()
        unchanged = {name: values[source] for name, source in self._unchanged.items()}
        return self.outputs | unchanged | {name: tensor.clone() for name, tensor in self._computed.items()}
