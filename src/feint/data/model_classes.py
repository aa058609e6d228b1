"""A model's classes, found with as few model calls as possible: each is a query in a black-box job."""

import weakref

import torch
from torch import Tensor, nn

from feint.errors import wrap_input_errors
from feint.execution.evaluator import open_evaluator
from feint.models.adapters import CallableAdapter
from feint.models.classifier import as_classifier

IMAGENET_CLASS_COUNT = 1000

_output_counts: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def get_declared_classes(model: nn.Module | None) -> list[str]:
    """Return the class names of `model`, which may have none."""
    return [] if model is None else as_classifier(model).classes or []


def get_model_classes(model: nn.Module | None, sample: Tensor) -> list[str]:
    """Return one name per output of `model`: its class names, or else the indices."""
    if model is None:
        return []
    classifier = as_classifier(model)
    names = classifier.classes
    if names and len(names) != IMAGENET_CLASS_COUNT:
        return names
    # 1,000 names may belong to 1,001 outputs, of which the first is a background class.
    sizes = {size for parameter in classifier.parameters() for size in parameter.shape}
    if names and IMAGENET_CLASS_COUNT in sizes and IMAGENET_CLASS_COUNT + 1 not in sizes:
        return names
    return classifier.get_class_names(count_outputs(classifier, sample))


def count_outputs(model: nn.Module, sample: Tensor) -> int:
    """Return the number of classes that `model` scores. A function is called once, on one image."""
    classifier = as_classifier(model)
    if not isinstance(classifier.net, CallableAdapter):
        with open_evaluator(classifier, sample) as evaluator:
            return len(evaluator.classes)
    if classifier.net not in _output_counts:
        with torch.no_grad(), wrap_input_errors("The model failed on an image of the dataset"):
            output = classifier.net(classifier.normalize(sample[:1]))
        is_scores = isinstance(output, Tensor) and output.is_floating_point()
        _output_counts[classifier.net] = output.numel() if is_scores else len(classifier.classes or ())
    return _output_counts[classifier.net]
