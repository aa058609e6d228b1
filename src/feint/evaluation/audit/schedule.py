"""The audit's stages for each norm, and those of the standard AutoAttack."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from feint.evaluation.audit.fab_stage import FabStage
from feint.evaluation.audit.gradient_stage import GradientStage, Update
from feint.evaluation.audit.score_stages import FiniteDifferenceStage, SquareStage
from feint.evaluation.audit.search_record import StageAttack
from feint.evaluation.audit.targeted_stage import RankedTargetsStage

_TARGETED_BPDA = GradientStage(25, restarts=4, targeted=True, uses_surrogate=True)


@dataclass(frozen=True)
class Stage:
    """An attack, and the images that it gets.

    It starts with `fraction` of the unbroken images, highest margin first. It skips those whose margin is
    below -`gain_factor` times the largest gain of an attack of its class since the first stage. With a
    finite `reach`, a pilot sample goes first, and the others only if their margin is above -`reach` times the
    sample's largest gain.
    """

    name: str  # of its row in `AuditResult.work`
    attack: StageAttack
    fraction: float = 1.0
    gain_factor: float = math.inf
    reach: float = math.inf


@dataclass(frozen=True)
class AuditSchedule:
    """The stages of an audit, in order."""

    # For all images within reach.
    initial: tuple[Stage, ...] = (
        Stage("PGD", GradientStage(10, "zero")),
        Stage("MultiTargeted PGD", RankedTargetsStage(GradientStage(6, targeted=True))),
        Stage("PGD with BPDA", GradientStage(16, "odi", 2, uses_surrogate=True), reach=4),
    )
    # A short score-based attack, which detects gradient masking.
    probe: Stage = Stage("Square Attack", SquareStage(60), reach=10)
    # For the images with the highest margins, and for all with unreliable gradients.
    near_miss: tuple[Stage, ...] = (
        Stage("PGD with ODI", GradientStage(20, "odi", 6), 0.25, reach=4),
        Stage("PGD with BPDA", replace(_TARGETED_BPDA, leak_scale=0.3, min_initial_radius=1.4), 0.15, 10),
        Stage(
            "APGD", replace(_TARGETED_BPDA, steps=50, restarts=2, update=Update.APGD, leak_scale=0.4), 0.1, 4
        ),
        Stage("Square Attack", SquareStage(600), 0.18, gain_factor=10),
        Stage("APGD", GradientStage(100, restarts=2, targeted=True, update=Update.APGD), 0.06, 10),
        Stage("PGD with ODI", GradientStage(20, "odi", 16), 0.05, gain_factor=10),
        Stage("PGD with BPDA", replace(_TARGETED_BPDA, steps=40, restarts=6), 0.02, 10),
        Stage("Square Attack", SquareStage(4000), 0.03, gain_factor=5),
    )
    # After stages in fp16 or TF32, for the near misses. All later stages run in full precision too.
    refinement: Stage = Stage("Full-precision PGD", GradientStage(20, "best", step_scale=0.25), 0.1)
    # For a deterministic model with unreliable gradients.
    gradient_free: Stage = Stage("Finite differences", FiniteDifferenceStage())
    # For images with unreliable gradients: AutoAttack without FAB, on margin losses.
    exhaustive: tuple[Stage, ...] = (
        Stage("APGD", GradientStage(100, update=Update.APGD)),
        Stage("APGD", GradientStage(100, restarts=9, targeted=True, update=Update.APGD)),
        Stage("Square Attack", SquareStage(5000, warm_start=False)),
    )
    custom: tuple[Stage, ...] = ()  # the user's attacks, for all images that remain
    fixed: tuple[Stage, ...] = ()  # if given, these replace all built-in stages, and nothing adapts

    def generalize_norm(self) -> "AuditSchedule":
        """Return the schedule for a norm without `has_standard_geometry`.

        Each gradient stage runs twice, since neither update is strong under every norm and projection. It
        also gets more images, since the fractions were tuned for L∞ and L2.
        """

        def replace_updates(stages: tuple[Stage, ...]) -> Iterator[Stage]:
            for stage in stages:
                attack = stage.attack
                if isinstance(attack, RankedTargetsStage):
                    attack = replace(attack.attack, restarts=9)
                if not isinstance(attack, GradientStage):
                    yield stage
                    continue
                for update in (Update.FRANK_WOLFE, Update.EUCLIDEAN):
                    yield Stage(update.value, replace(attack, update=update), min(1, 4 * stage.fraction))

        # One Frank-Wolfe step per class is exact on a linear model.
        linear = GradientStage(1, "zero", 100, targeted=True, update=Update.FRANK_WOLFE)
        initial = (*self.initial, Stage("PGD", GradientStage(100, "zero")))
        return replace(
            self,
            initial=(*replace_updates(initial), Stage(linear.update.value, linear), self.initial[0]),
            probe=replace(self.probe, reach=math.inf),
            near_miss=tuple(replace_updates(self.near_miss)),
            exhaustive=tuple(replace_updates(self.exhaustive)),
        )

    def adapt_to_sparse_norm(self) -> "AuditSchedule":
        """Return the schedule for L1 and L0."""

        def create_stage(fraction: float, steps: int, init: Any, restarts: int = 1, **options: Any) -> Stage:
            return Stage(
                Update.SPARSE.value,
                GradientStage(steps, init, restarts, update=Update.SPARSE, **options),
                fraction,
            )

        def create_search(fraction: float, query_count: int) -> Stage:
            return Stage("Sparse random search", SquareStage(query_count), fraction)

        linear = GradientStage(1, "zero", 20, targeted=True, update=Update.FRANK_WOLFE)
        return replace(
            self,
            initial=(
                create_stage(1, 30, "zero"),
                create_stage(1, 50, "zero", uses_surrogate=True),
                Stage(linear.update.value, linear),  # exact on a linear model
                create_stage(1, 25, "zero", 4, targeted=True, uses_surrogate=True),
            ),
            probe=create_search(1, 60),
            near_miss=(
                create_stage(0.4, 60, "random", 5, targeted=True, uses_surrogate=True),
                create_stage(0.25, 100, "random", 2, targeted=True, step_scale=0.4),
                create_search(0.2, 1500),
            ),
            refinement=replace(create_stage(0.1, 20, "best", step_scale=0.25), name=self.refinement.name),
            exhaustive=(
                create_stage(1, 100, "random", 9, targeted=True, uses_surrogate=True),
                create_search(1, 5000),
            ),
        )


# AutoAttack's standard version (Croce and Hein 2020). Each stage gets every unbroken image.
STANDARD_STAGES = (
    Stage("APGD-CE", GradientStage(100, update=Update.APGD, is_standard=True)),
    Stage("APGD-T", GradientStage(100, restarts=9, targeted=True, update=Update.APGD, is_standard=True)),
    Stage("FAB-T", FabStage()),
    Stage("Square Attack", SquareStage(5000, warm_start=False, is_standard=True)),
)
