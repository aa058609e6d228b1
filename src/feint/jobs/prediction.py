"""Batched predictions for a dataset."""

from collections.abc import Callable, Sized

import torch
from torch import Tensor

from feint.data.dataset import Data
from feint.execution.evaluator import Evaluator
from feint.metrics import DEFAULT_TOP_COUNT, TopClasses
from feint.progress import track_progress


def predict_dataset(
    evaluator: Evaluator,
    data: Sized,
    predict_batch: Callable[[slice], Tensor],
    progress: bool = False,
    description: str = "Scoring",
) -> Tensor:
    """Concatenate `predict_batch` over slices of `data` that fit the evaluator's batch size.

    `predict_batch` returns one entry per image of its slice. For an empty `data` it gets one empty slice.
    """
    outputs = torch.empty(0)
    with track_progress(description, len(data), progress) as report_progress:
        for batch in evaluator.split_batches(len(data)) or [slice(0, 0)]:
            batch_outputs = predict_batch(batch)
            if batch.start == 0:  # preallocated: a list of small tensors would fragment the heap
                outputs = batch_outputs.new_empty(len(data), *batch_outputs.shape[1:])
            outputs[batch] = batch_outputs
            report_progress(batch.stop)
    return outputs


def predict_top_classes(
    evaluator: Evaluator, data: Data, top: int = DEFAULT_TOP_COUNT, progress: bool = False
) -> TopClasses:
    """Return the `top` most probable classes of each image."""
    indices = torch.empty(len(data), min(top, len(evaluator.classes)), dtype=torch.long)

    def predict_batch(batch: slice) -> Tensor:
        top_classes = TopClasses.from_probabilities(evaluator.compute_probabilities(data.take(batch)), top)
        indices[batch] = top_classes.indices
        return top_classes.probabilities

    return TopClasses(indices, predict_dataset(evaluator, data, predict_batch, progress, "Classifying"))
