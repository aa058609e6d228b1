"""`UniversalAttack`, the parts of an attack, and the presets that `universal` and `patch` select."""

from dataclasses import dataclass, field, replace
from typing import Self

from feint.attacks.universal.application import AdditiveApplication, PatchApplication, Tiling
from feint.attacks.universal.rounds import PlateauStopping, Retry, Round, RoundSchedule
from feint.execution.backends.precision import Precision
from feint.execution.evaluator import Evaluator
from feint.losses import CrossEntropyLoss, Loss, SoftHingeLoss
from feint.optimizers import Adam, Optimizer
from feint.threat_models import ThreatModel
from feint.transforms.augmentation import RandomFlipShift
from feint.transforms.patch_placement import PatchPlacement

# Image gradients per perturbation for photos. On a CPU, their total cost in FLOPs of forward passes is
# limited to about a quarter of an hour on two cores.
MIN_PHOTO_IMAGE_COUNT, MAX_PHOTO_IMAGE_COUNT = 4000, 40_000
MAX_CPU_COST = 6.5e13
MIN_UNTIED_IMAGE_COUNT = 6000  # with fewer, the noise in untied gradients outweighs the gain


@dataclass(frozen=True)
class UniversalAttack:
    """Stochastic projected gradient descent on one perturbation per target (Shafahi et al. 2020).

    Attributes:
        application: How a perturbation is applied to an image.
        loss: The loss per image, which is minimized.
        optimizer: The update rule.
        schedule: The rounds, step sizes and temperatures.
        stopping: Decides after each round whether to continue.
        tiling: Ties the pixels of repeated tiles at first.
        overshoot: The optimizer's variable stays within this multiple of eps, and is projected before use.
        penalty: The weight of ½‖δ‖² in the loss.
        resamples_target_class: Whether to resample once when an image is of the target class.
        precision: The coarsest arithmetic for gradients.
        smoothing: `SmoothedNetwork`'s width, or 0 for exact derivatives.
        follows_files: Whether to optimize through the resize of the data's files.
        is_transfer: Whether the gradient source is the ensemble of all models, under input diversity.
    """

    application: AdditiveApplication | PatchApplication
    loss: Loss
    optimizer: Optimizer
    schedule: RoundSchedule
    stopping: PlateauStopping = field(default_factory=PlateauStopping)
    tiling: Tiling | None = None
    overshoot: float | None = None
    penalty: float = 0.0
    resamples_target_class: bool = True
    precision: Precision = Precision.COARSE
    smoothing: float = 0.0
    follows_files: bool = True
    is_transfer: bool = False

    def apply_options(self, steps: int | None, batch_size: int | None, lr: float | None) -> Self:
        """Return a copy with the options that the user gave. `steps` leaves a single round."""
        rounds = self.schedule.rounds[:1] if steps else self.schedule.rounds
        rounds = tuple(Round(steps or step_count, batch_size or size) for step_count, size in rounds)
        schedule = replace(self.schedule, rounds=rounds, step_size=lr or self.schedule.step_size)
        return replace(self, schedule=schedule)


def create_default_attack(threat_model: ThreatModel, eps: float) -> UniversalAttack:
    """For small images. Each round costs about twice the previous one; steps are too long for momentum."""
    rounds = _create_rounds((16, 30, 44, 60, 90, 130, 180, 260), (4, 5, 7, 10, 14, 20, 28, 40))
    # A hardened model can resist long steps from random noise, but not short ones from a clean image.
    retries = Retry(False, 1.0), Retry(True, 0.25), Retry(True, 0.06), Retry(False, 0.5)
    step_size = threat_model.defaults.universal_step_size * eps
    return UniversalAttack(
        AdditiveApplication(),
        SoftHingeLoss(slack=0.0),
        Adam(0.0, 0.8),
        RoundSchedule(rounds, step_size, cooling_image_count=200, retries=retries),
        PlateauStopping(max_stalled_rounds_if_weak=len(retries) + 1, weak_rate=0.75),
    )


def create_tiled_attack(
    threat_model: ThreatModel, eps: float, image_count: int = MAX_PHOTO_IMAGE_COUNT
) -> UniversalAttack:
    """For photos, where a perturbation has far more pixels than a small batch can determine."""
    rounds, tiling = [Round(150, 4), Round(450, 4)], Tiling()
    remaining_count = image_count - tiling.targeted_image_count
    if remaining_count < MIN_UNTIED_IMAGE_COUNT:
        rounds, tiling = (
            [rounds[0], Round(image_count // 4 - 150, 4)],
            Tiling(targeted_image_count=image_count),
        )
    else:
        rounds += [Round(remaining_count // 4 // 8, 8), Round(remaining_count * 3 // 4 // 16, 16)]
    return UniversalAttack(
        AdditiveApplication(augmentation=RandomFlipShift()),
        SoftHingeLoss(slack=0.0),
        Adam(0.7, 0.99),
        RoundSchedule(
            tuple(rounds), 0.6 * eps, temperature=4.0, cooling_image_count=2000, expected_round_count=4
        ),
        PlateauStopping(min_gain=0.01, max_stalled_rounds=2),
        tiling,
        threat_model.defaults.universal_overshoot,
        smoothing=1.0,
    )


def compute_photo_image_count(evaluator: Evaluator) -> int:
    """Return the budget of image gradients. It does not depend on timing, so that results repeat."""
    if evaluator.device.type != "cpu":
        return MAX_PHOTO_IMAGE_COUNT
    return min(
        max(int(MAX_CPU_COST / evaluator.estimate_cost()), MIN_PHOTO_IMAGE_COUNT), MAX_PHOTO_IMAGE_COUNT
    )


def create_adam_attack() -> UniversalAttack:
    """The baseline: Adam on cross-entropy at a constant learning rate."""
    return UniversalAttack(
        AdditiveApplication(exact_gradient_fraction=1.0),
        CrossEntropyLoss(),
        Adam(),
        RoundSchedule((Round(1000, 64),), 0.01, decays_linearly=False),
        resamples_target_class=False,
        precision=Precision.FULL,
        follows_files=False,
    )


def create_patch_attack(placement: PatchPlacement, is_photo: bool) -> UniversalAttack:
    """At a gray patch, most of the units that a target needs are inactive, so the ReLU ramps are wide."""
    if is_photo:
        schedule = RoundSchedule(
            _create_rounds((200, 300, 450, 600), (2, 3, 4, 6)), 0.1, expected_round_count=3
        )
    else:
        schedule = RoundSchedule(_create_rounds((40, 60, 90, 130), (16, 24, 32, 48)), 0.15)
    return UniversalAttack(
        PatchApplication(placement, PatchApplication.max_copy_count if is_photo else 1),
        SoftHingeLoss(slack=3.0),
        Adam(0.6, 0.99),
        schedule,
        PlateauStopping(min_gain=0.02, max_stalled_rounds_if_weak=3 if is_photo else 1),
        overshoot=1.5,
        smoothing=2.0 if is_photo else 0.0,
        follows_files=False,
    )


def _create_rounds(step_counts: tuple[int, ...], batch_sizes: tuple[int, ...]) -> tuple[Round, ...]:
    return tuple(map(Round, step_counts, batch_sizes))
