"""`Classifier`: a network with its normalization, preprocessing and class names."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from feint.devices import get_accelerator, move_to_device
from feint.errors import InputError, check_choice, check_counts
from feint.limits import check_class_count
from feint.models.adapters import CallableAdapter
from feint.models.outputs import select_scores
from feint.models.preprocessing import Preprocessing
from feint.models.torchvision_transforms import convert_transform

Channels = float | Sequence[float] | Tensor

OUTPUTS = ("logits", "probabilities")
TASKS = ("multiclass", "binary", "multi-label", "embedding")
MAX_STD = 2.0
# These attributes are set on the network, outside its state dict, so that a bare module keeps them.
_DECLARATIONS_ATTRIBUTE = "feint_declarations"  # the `output` and `task` that `load_model` found
_FINGERPRINTS_ATTRIBUTE = "feint_training_fingerprints"
_DIGEST_ATTRIBUTE = "feint_trained_on"


class Classifier(nn.Module):
    """A model that maps images in [0, 1] to class scores.

    Attacks perturb the pixels before normalization, so `eps` is always in [0, 1] pixel units. `net` is not
    copied. If it is a `Classifier` itself, its settings are the defaults.

    Args:
        net: A module or function that takes `[N, C, H, W]` images. It may return logits, probabilities, one
            logit or probability, a tuple that starts with those, or an object with `.logits`.
        mean: One value, or one per channel, to subtract from the pixels. Omit it if `net` normalizes.
        std: One value, or one per channel, to divide the pixels by.
        classes: The class names, in the order of the scores.
        preprocessing: How image files are resized and cropped: a `Preprocessing`, or a torchvision
            `Compose`, whose `Normalize` becomes `mean` and `std`. Tensors are never resized.
        output: "logits", "probabilities", or a function that selects the scores from what `net` returns.
            Only needed if a job refuses the outputs as ambiguous.
        task: "multiclass" or "binary": the largest score is the prediction. Only needed if a job infers
            "multi-label" or "embedding", which are not supported yet.
        max_batch_size: The maximum number of images in one call of `net`.
        name: The model's name in reports.
        device: Where jobs run. By default, the device of `net`; if that is the CPU and CUDA or MPS is
            available, a copy runs there.

    Raises:
        InputError: An argument is invalid, or `preprocessing` cannot be reproduced.
    """

    net: nn.Module
    mean: Tensor | None
    std: Tensor | None

    def __init__(
        self,
        net: nn.Module | Callable[[Tensor], Any],
        *,
        mean: Channels | None = None,
        std: Channels | None = None,
        classes: Sequence[str] | None = None,
        preprocessing: Preprocessing | Callable[[Any], Any] | None = None,
        output: str | Callable[[Any], Tensor] | None = None,
        task: str | None = None,
        max_batch_size: int | None = None,
        name: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        if not callable(net):
            raise InputError(
                f"net must be a torch.nn.Module or a function; got {type(net).__name__}. "
                "For a name or a directory, call feint.load_model first."
            )
        if output is not None and not callable(output):
            check_choice("output", output, OUTPUTS)
        if task is not None:
            check_choice("task", task, TASKS)
        check_counts(max_batch_size=max_batch_size)
        is_index_map = isinstance(classes, Mapping) and list(classes.values()) == list(range(len(classes)))
        if isinstance(classes, set | frozenset | Mapping) and not is_index_map:
            raise InputError(f"classes must be a list in the order of the scores; got {type(classes)}.")
        self.net = net if isinstance(net, nn.Module) else CallableAdapter(net, returns_scores=bool(output))
        if not (preprocessing is None or isinstance(preprocessing, Preprocessing)):
            preprocessing, transform_mean, transform_std = convert_transform(preprocessing, self.net)
            if transform_mean is not None:
                if mean is not None or std is not None:
                    raise InputError("preprocessing already contains a Normalize; leave out mean and std.")
                mean, std = transform_mean, transform_std
        declared = vars(self.net).get(_DECLARATIONS_ATTRIBUTE, {})
        if isinstance(net, Classifier):
            declared, classes = net._get_declarations(), net.classes if classes is None else classes
            preprocessing, name = preprocessing or net.preprocessing, name or net.name
            max_batch_size, device = max_batch_size or net.max_batch_size, device or net.device
        self.output: str | Callable[[Any], Tensor] | None = output or declared.get("output")
        self.task: str | None = task or declared.get("task")
        self.max_batch_size: int | None = max_batch_size
        self.training = self.net.training
        self.register_buffer("mean", _to_channel_tensor(mean), persistent=False)
        self.register_buffer("std", _to_channel_tensor(std), persistent=False)
        if self.std is not None and not (self.std > 0).all():
            raise InputError(f"std must be positive; got {std}.")
        self.classes: list[str] | None = None if classes is None else [str(name) for name in classes]
        self.preprocessing: Preprocessing | None = preprocessing
        self.name: str = name or str(getattr(net, "__name__", type(net).__name__))
        self.device: str | torch.device | None = device
        self.architecture: dict[str, Any] | None = None  # how `load_model` built `net`

    @property
    def training_fingerprints(self) -> Tensor:
        """Sorted fingerprints of the images that feint trained the network, or any submodule of it, on."""
        parts = [torch.empty(0, dtype=torch.long), *self._list_stored(_FINGERPRINTS_ATTRIBUTE)]
        fingerprints: Tensor = torch.cat(parts).unique()
        return fingerprints

    @training_fingerprints.setter
    def training_fingerprints(self, fingerprints: Tensor) -> None:
        self._store_on_network(_FINGERPRINTS_ATTRIBUTE, fingerprints.cpu())

    @property
    def trained_on(self) -> str | None:
        """The digest of the training set, which older model directories store in place of fingerprints."""
        return next(iter(self._list_stored(_DIGEST_ATTRIBUTE)), None)

    @trained_on.setter
    def trained_on(self, digest: str | None) -> None:
        self._store_on_network(_DIGEST_ATTRIBUTE, digest)

    def store_declarations(self) -> None:
        """Make `output` and `task` the defaults of any `Classifier` of this network."""
        self._store_on_network(_DECLARATIONS_ATTRIBUTE, self._get_declarations())

    def forward(self, images: Tensor) -> Tensor:
        return select_scores(self.build_scoring_network()(self.normalize(images)))

    def train(self, mode: bool = True) -> Self:
        for root in (self.net, *self._list_referenced_modules()):
            with suppress(NotImplementedError):  # `torch.export` fixes the mode of its modules
                root.train(mode)
        if not mode:
            for module in self.list_modules():
                module.training = False
        self.training = mode
        return self

    def list_modules(self) -> list[nn.Module]:
        """Return all submodules, and those that a function given as `net` refers to."""
        modules, pending = dict[int, nn.Module](), [*reversed(self._list_referenced_modules()), self]
        while pending:  # `modules()` builds every name, and takes several times as long
            if (module := pending.pop()) is not None and id(module) not in modules:
                modules[id(module)] = module
                pending += reversed(list(module._modules.values()))  # type: ignore[arg-type]
        return list(modules.values())

    def build_scoring_network(self) -> nn.Module:
        """Return `net`, followed by the `output` function if there is one."""
        return _ScoreSelector(self.net, self.output) if callable(self.output) else self.net

    def normalize(self, images: Tensor) -> Tensor:
        """Normalize `images`, and convert them to the device and dtype of `net`."""
        weight = self.get_first_weight()
        images = images.to(weight.device)
        if self.mean is not None:
            images = images - move_to_device(self.mean, images.device).to(images.dtype)
        if self.std is not None:
            images = images / move_to_device(self.std, images.device).to(images.dtype)
        return images.to(weight.dtype)

    def get_first_weight(self) -> Tensor:
        """Return a tensor with the network's device and dtype."""
        for root in (self.net, *self._list_referenced_modules()):
            for tensor in itertools.chain(root.parameters(), root.buffers()):
                if tensor.is_floating_point():
                    return tensor
        return torch.empty(0)

    def get_rounding_error(self) -> float:
        """Return how much a logit can vary between batches, as a fraction of the largest logit."""
        weight = self.get_first_weight()
        return max(4 * torch.finfo(weight.dtype).eps, 1e-5 if weight.is_cpu else 4e-3)  # GPUs use TF32

    def get_job_device(self) -> torch.device:
        weight = self.get_first_weight()
        if self._list_referenced_modules():  # a copy of them would not be the one that the function calls
            return weight.device
        if self.device is not None:
            return torch.device(self.device)
        accelerator = get_accelerator()
        can_move = weight.is_cpu and weight.numel() and weight.dtype != torch.float64
        return accelerator if accelerator and can_move else weight.device

    def check_normalization(self) -> None:
        """Refuse `mean` and `std` that cannot be what `net` was trained with."""
        mean, std = (None if stat is None else stat.flatten().tolist() for stat in (self.mean, self.std))
        if max(map(abs, mean or [0])) > 1 or max(std or [1]) > MAX_STD:
            raise InputError(f"mean={mean} and std={std} must be in [0, 1] pixel units. Divide both by 255.")
        if _is_normalization(self) and sum(map(_is_normalization, self.list_modules())) > 1:
            raise InputError(
                "The model would be normalized twice: net already contains a Normalize layer or a Classifier "
                "with mean and std. Leave out mean and std."
            )

    def find_normalization(self) -> nn.Module | None:
        """Return the first `Classifier` (possibly this one) or `Normalize` with a `mean` or `std`."""
        return next(filter(_is_normalization, self.list_modules()), None)

    def get_class_names(self, count: int) -> list[str]:
        """Return the names of `count` outputs, or their indices if the model has none."""
        check_class_count(count)
        if self.classes is None:
            return [str(index) for index in range(count)]
        if len(self.classes) == count - 1 == 1000:  # TensorFlow's ImageNet models
            return ["background", *self.classes]
        if len(self.classes) != count:
            raise InputError(f"The model gives {count} scores but has {len(self.classes)} class names.")
        return self.classes

    def _get_declarations(self) -> dict[str, str | None]:
        return {"output": self.output if isinstance(self.output, str) else None, "task": self.task}

    def _list_stored(self, attribute: str) -> list[Any]:
        values = (vars(module).get(attribute) for module in self.list_modules())
        return [value for value in values if value is not None]

    def _store_on_network(self, attribute: str, value: object) -> None:
        for module in self.net.modules():
            vars(module).pop(attribute, None)
        innermost = next(module for module in self.net.modules() if type(module) is not Classifier)
        vars(innermost)[attribute] = value

    def _list_referenced_modules(self) -> list[nn.Module]:
        return self.net.referenced_modules if isinstance(self.net, CallableAdapter) else []


class _ScoreSelector(nn.Module):
    def __init__(self, net: nn.Module, select_scores: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.net, self.select_scores = net, select_scores

    def forward(self, inputs: Tensor) -> Tensor:
        return self.select_scores(self.net(inputs))


def as_classifier(model: nn.Module | Callable[[Tensor], Any]) -> Classifier:
    return model if isinstance(model, Classifier) else Classifier(model)


def _is_normalization(module: nn.Module) -> bool:
    if isinstance(module, Classifier):
        return module.mean is not None or module.std is not None
    return type(module).__name__ == "Normalize" and hasattr(module, "mean")


def _to_channel_tensor(values: Channels | None) -> Tensor | None:
    return None if values is None else torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1, 1)
