"""Calls of a black-box model, and the interpretation of its outputs from counted queries alone."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.blackbox.responses import Responses
from feint.class_names import find_class_index
from feint.data.images import get_preprocessing
from feint.devices import disable_tf32
from feint.distributed import get_distributed_context
from feint.errors import InputError
from feint.execution.output_inference import check_task_supported, check_tuple_output, infer_output_kind
from feint.execution.profile import wrap_shape_errors
from feint.execution.tracing import ForwardTrace
from feint.io.pixels import to_uint8
from feint.limits import MAX_CLASS_COUNT
from feint.models.classifier import Classifier
from feint.models.outputs import ActivationRecorder, OutputKind, convert_scores, flatten_scores, select_scores
from feint.rng import watch_generators


@dataclass(frozen=True)
class _Output:
    values: Tensor  # `[N, outputs]` scores, or `[N]` class indices
    activation_input: Tensor | None = None
    origin: str | None = None  # see `ForwardTrace.get_origin`


class ModelClient:
    """Queries a model that is in eval mode.

    Attributes:
        output_kind: What the scores are, once `query_originals` has run; None if the model returns labels.
        is_random: Whether the model drew from a generator of this process in `query_originals`.
        batch_size: The maximum number of images in one call, which `query_originals` sets.
        setup_query_count: The queries of the first image that `build_label_proxy` caused.
    """

    def __init__(self, model: Classifier, sees: str) -> None:
        check_task_supported(model)
        model.check_normalization()
        self.model, self.sees = model, sees
        self.output_kind: OutputKind | None = None
        self.is_random, self.batch_size, self.setup_query_count = False, 1, 0
        self._network, self._device = model.build_scoring_network(), model.get_first_weight().device
        self._example_output: Tensor | None = None

    def query_originals(self, batches: Iterable[Tensor], batch_size: int) -> Responses:
        """Query the unperturbed images in the main process, and infer what the model returns."""
        self.batch_size = batch_size
        responses, self.output_kind, self.is_random, self._example_output = (
            get_distributed_context().run_and_broadcast(
                lambda: (
                    self._inspect_outputs(batches),
                    self.output_kind,
                    self.is_random,
                    self._example_output,
                )
            )
        )
        return responses

    def _inspect_outputs(self, batches: Iterable[Tensor]) -> Responses:
        outputs = []
        generators = watch_generators(self.model.list_modules(), self._device)
        for batch in batches:
            with wrap_shape_errors(batch):
                outputs.append(self._run_model(batch, inspect=True))
        self.is_random |= generators.were_used
        if not outputs:
            return Responses(torch.empty(0, dtype=torch.long), None)
        if scored := [output for output in outputs if output.values.is_floating_point()]:
            scores = torch.cat([output.values for output in scored])
            self.output_kind = infer_output_kind(self.model, scores, scored[0].origin)
        elif self.sees == "scores":
            raise InputError('The model returned labels, not scores; choose sees="label".')
        self._example_output = (scored or outputs)[0].values[:1].cpu()
        return Responses.concatenate([self._convert_output(output) for output in outputs])

    def query_batch(self, images: Tensor) -> Responses:
        return self._convert_output(self._run_model(images))

    def build_label_proxy(self) -> Classifier:
        """Return a stand-in for the label resolver, which may call a model to count its outputs."""

        def get_example_output(images: Tensor) -> Tensor:
            if self._example_output is None:
                self.setup_query_count += 1
                self._example_output = self._run_model(to_uint8(images[:1]) / 255).values
            if not self._example_output.is_floating_point():
                return self._example_output
            return torch.zeros(1, max(2, self._example_output.shape[1]))

        model = self.model
        return Classifier(
            get_example_output, classes=model.classes, preprocessing=get_preprocessing(model), name=model.name
        )

    def list_classes(self, responses: Responses, *mentioned: Any) -> list[str]:
        """Without scores or names, the classes run up to the highest index in `responses` or `mentioned`."""
        if responses.logits is not None:
            return self.model.get_class_names(responses.logits.shape[1])
        texts = {str(item) for values in (responses.labels, *mentioned) for item in np.ravel(values).tolist()}
        highest = max([1, *(int(text) for text in texts if text.isdecimal())])
        return self.model.classes or [str(index) for index in range(min(highest + 1, MAX_CLASS_COUNT))]

    @torch.no_grad()
    def _run_model(self, images: Tensor, inspect: bool = False) -> _Output:
        inputs, count = self.model.normalize(images), len(images)
        has_activation = self.output_kind not in (None, OutputKind.LOGITS)
        recorder = ForwardTrace(inputs) if inspect else ActivationRecorder() if has_activation else None
        with disable_tf32(self._device), recorder or nullcontext():
            output = self._network(inputs)
        if isinstance(recorder, ForwardTrace):
            self.is_random |= recorder.uses_generator
            if recorder.uses_batch_statistics and self.model.max_batch_size != 1:
                raise InputError(
                    "The model's output for an image depends on the other images in its batch. If it is "
                    "deployed on single images, pass Classifier(net, max_batch_size=1) (--max-batch-size 1)."
                )
        are_names = isinstance(output, list) and isinstance(output[0], str)
        if are_names or (isinstance(output, Tensor) and not output.is_floating_point()):
            return _Output(self._convert_labels(output, count))
        scores, origin = select_scores(output), None
        if isinstance(recorder, ForwardTrace):
            check_tuple_output(self.model, output, count, recorder)
            origin = recorder.get_origin(scores)
        activation_input = recorder.find_input(scores) if recorder else None
        return _Output(flatten_scores(scores, count), activation_input, origin)

    def _convert_output(self, output: _Output) -> Responses:
        if self.output_kind is None:
            if output.values.is_floating_point():
                raise InputError(
                    "The model returned whole numbers for the originals, which were read as labels, and now "
                    'returns scores. Pass Classifier(predict, output="probabilities") or output="logits".'
                )
            return Responses(output.values, None)
        # Saturated single scores are whole numbers, which arrive as labels and become scores again here.
        scores = output.values
        logits = convert_scores(scores, len(scores), self.output_kind, output.activation_input).cpu()
        if logits.isnan().any():
            raise InputError("The model returned NaN scores, so it has no prediction.")
        return Responses(logits.argmax(1), logits, self.model.get_rounding_error())

    def _convert_labels(self, labels: Tensor | list[str], count: int) -> Tensor:
        names = self.model.classes
        if isinstance(labels, list):
            if names is None:
                raise InputError(
                    "The model returned names; list them: feint.Classifier(predict, classes=NAMES)."
                )
            known = {name: find_class_index(name, names) for name in set(labels)}
            labels = torch.tensor([known[name] for name in labels])
        if labels.numel() != count:
            raise InputError(
                f"The model returned {labels.numel()} labels for {count} images; return one each."
            )
        labels = labels.long().cpu().reshape(count)
        if len(invalid := labels[(labels < 0) | (labels >= (len(names) if names else MAX_CLASS_COUNT))]):
            raise InputError(f"The model returned {int(invalid[0])}, which is not the index of a class.")
        return labels
