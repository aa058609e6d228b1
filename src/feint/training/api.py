"""`train` and `harden`."""

from typing import Any, TypeVar, cast

from torch import nn

from feint.data.dataset import as_data
from feint.errors import check_choice, check_counts, check_positive
from feint.io.directories import PathLike
from feint.threat_models import ThreatModel, get_threat_model
from feint.training.augmentation import Augment
from feint.training.config import TrainingConfig
from feint.training.format_1 import build_format_1_configs
from feint.training.hardening_plan import HardeningArguments
from feint.training.methods import TrainingMethod
from feint.training.procedure import check_training_data, train_copy
from feint.training.recipes import Recipe, select_recipe
from feint.training.schedule import Schedule
from feint.training.weight_updates import OptimizerFactory

Model = TypeVar("Model", bound=nn.Module)

TRAIN_RECIPE, TRAIN_LR = Recipe(epochs=3, min_steps=300), 3e-3


def train(
    model: Model,
    data: Any,
    *,
    epochs: float | None = None,
    steps: int | None = None,
    lr: float | None = None,
    batch_size: int = 64,
    schedule: str = "cosine",
    checkpoints: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Model:
    """Train a copy of `model` with Adam. `feint.evaluate` measures its accuracy.

    Args:
        model: A module or a `Classifier`. It is not modified.
        data: Labeled images, of which up to 500 are held out for validation. The random augmentation of a
            `Dataset` or `DataLoader` is applied in every epoch.
        epochs: Passes over the data: by default three, and at least 300 steps.
        steps: Take exactly this many steps instead.
        lr: The peak learning rate: by default 0.003, or less if trials show that it harms a trained model.
        batch_size: Images per step.
        schedule: "cosine" (after a short warmup) or "constant".
        checkpoints: A directory for a checkpoint. The same call resumes from it.
        seed: Seeds the batch order, dropout and augmentation.
        progress: Whether to show a progress bar.

    Returns:
        The trained copy, in eval mode, with the device and dtype of `model`.

    Raises:
        InputError: If an argument is invalid, or if training diverges or lowers validation accuracy.
    """
    check_counts(steps=steps, batch_size=batch_size)
    check_positive(epochs=epochs, lr=lr)
    check_choice("schedule", schedule, ("cosine", "constant"))
    dataset, peak_lr = as_data(data, model), lr or TRAIN_LR
    steps = steps or TRAIN_RECIPE.compute_step_count(epochs, len(dataset), batch_size)
    settings = {"steps": steps, "lr": peak_lr, "batch_size": batch_size, "schedule": schedule, "seed": seed}
    lr_schedule = Schedule(steps, batch_size, peak_lr, schedule)
    config = TrainingConfig(TrainingMethod(), lr_schedule, lr is None, settings, seed, checkpoints, progress)
    return cast(Model, train_copy(model, data, dataset, config))


def harden(
    model: Model,
    data: Any,
    *,
    eps: float,
    against: str,
    norm: str | ThreatModel = "linf",
    method: str | None = None,
    attack_steps: int | None = None,
    beta: float | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    time_budget: float | None = None,
    optimizer: str | OptimizerFactory | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    weight_average: float | None = None,
    batch_size: int | None = None,
    augment: Augment | None = None,
    validation: Any = None,
    checkpoints: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Model:
    """Run adversarial or certified training on a copy of `model`. `feint.compare` measures the outcome.

    Args:
        model: A module or a `Classifier`. It is not modified.
        data: Labeled images. A `Dataset`'s or `DataLoader`'s own augmentation is applied in every epoch.
        eps: The perturbation budget, in [0, 1] pixel units.
        against: "per-image" for adversarial training (Madry et al. 2018); "universal" for universal
            adversarial training (Shafahi et al. 2020), which is no defense against per-image attacks; or
            "certified" for interval bound propagation (Gowal et al. 2018), so that `feint.certify` succeeds.
        norm: "linf" or "l2", in any case; or a `ThreatModel`, unless `against` is "certified".
        method: For "per-image": "pgd", "trades", "mart" or "one-step", as in `AdversarialLoss`. By default
            "one-step" if `eps` is small relative to the images' contrast, and otherwise "pgd".
        attack_steps: For "per-image": the inner attack's steps, by default 4, or 1 for "one-step". They
            double if validation shows that the model overfits to the attack.
        beta: The weight of the KL divergence, for a `method` that has one; by default 3 for "trades". For
            "universal", it is 3 if `eps` is large relative to the contrast, and otherwise 0.
        epochs: Passes over the data: by default 10, 6 for "universal" or 38 for "certified", and at least
            1,000 steps.
        steps: Take exactly this many steps instead.
        time_budget: Seconds, set-up and validation included. The schedules follow the clock, so the weights
            depend on the machine. With `epochs` or `steps`, the run ends at the earlier limit.
        optimizer: "muon" (the default), "adam" (the default for "certified") or "sgd"; or a function that
            takes the parameters and returns a `torch.optim.Optimizer`, whose learning rate is the peak.
        lr: The peak learning rate. The default depends on `optimizer` and the model's size, and is lowered if
            trials show that it harms a trained model.
        weight_decay: By default 0.1, as in AdamW; 0.0005 for "sgd"; and 0 for "certified".
        weight_average: The time constant of the weights' moving average, as a fraction of the run: by default
            0.05, or 0 for "certified". At 0, the last weights are used.
        batch_size: Images per step: by default 64, or 128 for "certified".
        augment: "auto" (the default, except for "certified") uses the flips and shifts that `data` shows to
            keep its labels; "none" or False; "flip", "shift" or "flip,shift"; or a `Transform` or a function
            of a batch in [0, 1].
        validation: Labeled images, of which up to 2,000 are used. They count as training images in later
            rates. By default, up to 500 images of `data` are held out.
        checkpoints: A directory for a checkpoint. The same call resumes from it, and ends with the same
            weights as an uninterrupted run.
        seed: Seeds the batch order, attacks, dropout and augmentation.
        progress: Whether to show a progress bar.

    Returns:
        The hardened copy, in eval mode, with the device and dtype of `model`.

    Raises:
        InputError: If an argument is invalid, if the attack gets no input gradients, or if training diverges
            or lowers clean validation accuracy without raising robust accuracy.
    """
    arguments = HardeningArguments(
        threat_model=get_threat_model(norm),
        eps=eps,
        against=against,
        method=method,
        attack_steps=attack_steps,
        beta=beta,
        epochs=epochs,
        steps=steps,
        time_budget=time_budget,
        optimizer=optimizer,
        lr=lr,
        weight_decay=weight_decay,
        weight_average=weight_average,
        batch_size=batch_size,
        augment=augment,
        validation=validation,
        checkpoints=checkpoints,
        seed=seed,
        progress=progress,
    )
    check_training_data(dataset := as_data(data, model))
    recipe = select_recipe(against, dataset, arguments.threat_model, eps)
    config = arguments.build_config(recipe, model, len(dataset))
    return cast(
        Model,
        train_copy(model, data, dataset, config, build_format_1_configs(arguments, model, len(dataset))),
    )
