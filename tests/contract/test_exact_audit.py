"""However a linear model is wrapped and its data stored, the audit gives the exact answer or refuses."""

import random
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from linear_problem import COMPOSE, EPS, LAYOUTS, MEAN, NAMES, SIDE, STD, build_preprocessing, build_problem
from torch import nn

import feint

HEADS = {
    "logits": lambda logits: logits,
    "softmax": lambda logits: logits.softmax(1),
    "log-softmax": lambda logits: logits.log_softmax(1),
    "sigmoid per class": lambda logits: logits.sigmoid(),
    "single logit": lambda logits: logits[:, 1:] - logits[:, :1],
    "single sigmoid": lambda logits: (logits[:, 1] - logits[:, 0]).sigmoid(),
    "single probability": lambda logits: 0.5 + 0.5 * ((logits[:, 1:] - logits[:, :1]) / 8).tanh(),
}
CONTAINERS = {
    "tensor": lambda scores, features: scores,
    "scores first": lambda scores, features: (scores, features),
    "features first": lambda scores, features: (features, scores),
    "mapping": lambda scores, features: {"features": features, "logits": scores},
}


def multiply_without_grad(features, weight):
    with torch.no_grad():
        return features @ weight.T


BRANCHES = {
    "differentiable": lambda features, weight: features @ weight.T,
    "no_grad": multiply_without_grad,
    "detach": lambda features, weight: features.detach() @ weight.T,
    "NumPy": lambda features, weight: torch.from_numpy(features.detach().numpy() @ weight.detach().numpy().T),
}


@dataclass(frozen=True)
class Case:
    seed: int
    head: str
    container: str
    branch: str
    form: str
    layout: str
    scale: float
    mask_value: float | None
    rounds_input: bool
    is_random: bool
    depends_on_batch: bool
    uses_compose: bool
    uses_names: bool
    declares_output: bool

    @property
    def may_be_constant(self):
        """Whether outputs saturate behind a hidden activation, so that no attack gets a signal."""
        is_hidden = self.form == "TorchScript" and self.head in ("softmax", "single sigmoid")
        return self.scale > 1 and (is_hidden or self.head == "single probability")

    @property
    def may_be_refused(self):
        """Whether the model is unsupported, or its outputs are ambiguous and not declared."""
        is_sigmoid_hidden = self.head == "single sigmoid" and self.form == "TorchScript"
        is_scale_ambiguous = self.head == "single probability" or is_sigmoid_hidden
        is_element_ambiguous = self.container == "features first" or (
            self.container == "scores first" and not self.uses_names
        )
        if self.depends_on_batch or (is_scale_ambiguous and is_element_ambiguous):  # output= settles only one
            return True
        is_ambiguous = is_scale_ambiguous or is_element_ambiguous or self.head == "sigmoid per class"
        return is_ambiguous and not self.declares_output


def sample_case(seed):
    """Hypothesis draws only the seed: mutating single fields would give near-duplicate, slow examples."""
    generator = random.Random(seed)

    def choose_rarely(default, *values, probability=0.25):
        return generator.choice(values) if generator.random() < probability else default

    head = generator.choice(list(HEADS))
    branch = choose_rarely(
        generator.choice(["differentiable", "no_grad", "detach"]), "NumPy", probability=0.05
    )
    return Case(
        seed=seed,
        head=head,
        container=generator.choice(list(CONTAINERS)),
        branch=branch,
        form=generator.choice(["module", "function", *([] if branch == "NumPy" else ["TorchScript"])]),
        layout=generator.choice(list(LAYOUTS)),
        # Saturated sigmoids tie, so that the model is no longer the linear one.
        scale=1.0 if head == "sigmoid per class" else choose_rarely(1.0, 1e-3, 1e3),
        mask_value=None if head.startswith("single") else choose_rarely(None, -1e9, -torch.inf),
        rounds_input=choose_rarely(False, True),
        is_random=choose_rarely(False, True),
        depends_on_batch=choose_rarely(False, True, probability=0.1),
        uses_compose=generator.random() < 0.5,
        uses_names=generator.random() < 0.5,
        declares_output=generator.random() < 0.5,
    )


class WrappedLinear(nn.Module):
    """Takes normalized pixels. On one image it predicts what `weight` does, except very near a boundary."""

    def __init__(self, weight, case):
        super().__init__()
        self.case = case
        # The gradient of either part alone points in a poor direction.
        part = 0.3 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1000))
        self.first, self.second = nn.Parameter(part), nn.Parameter(weight - part)

    def forward(self, inputs):
        case, features = self.case, inputs.flatten(1)
        if case.rounds_input:  # EPS is a whole number of levels, so the reachable range stays the same
            features = (((features * STD + MEAN) * 255).round() / 255 - MEAN) / STD
        logits = features @ self.first.T + BRANCHES[case.branch](features, self.second)
        if case.is_random:
            logits = logits + 0.02 * torch.rand_like(logits)
        if case.depends_on_batch:
            logits = (logits + logits.mean(0)) / 2
        logits = case.scale * logits
        if case.mask_value is not None:
            logits = nn.functional.pad(logits, (0, 1), value=case.mask_value)
        return CONTAINERS[case.container](HEADS[case.head](logits), features)


def build_model(weight, case):
    net = module = WrappedLinear(weight, case).eval()
    if case.form == "function":
        net = module.forward
    elif case.form == "TorchScript":
        with warnings.catch_warnings(action="ignore"):
            net = torch.jit.trace(module, torch.rand(2, 3, SIDE, SIDE), check_trace=False, strict=False)
    options = {"mean": MEAN, "std": STD, "preprocessing": build_preprocessing()}
    options = {"preprocessing": COMPOSE} if case.uses_compose else options
    if case.uses_names:
        options["classes"] = NAMES[: len(weight) + (case.mask_value is not None)]
    if case.declares_output:
        options["task"] = "binary" if case.head.startswith("single") else "multiclass"
        if case.container in ("scores first", "features first") and not (
            case.container == "scores first" and case.uses_names
        ):
            options["output"] = lambda outputs: outputs[int(case.container == "features first")]
        else:
            is_logits = case.head in ("logits", "log-softmax", "single logit")
            options["output"] = "logits" if is_logits else "probabilities"
    return feint.Classifier(net, **options)


@settings(max_examples=10)
@example(sample_case(73))  # random and batch-dependent
@example(sample_case(82))  # batch-dependent behind a saturated softmax
@example(sample_case(161))  # a single logit first in a TorchScript tuple, with two class names
@given(st.integers(0, 2**31).map(sample_case))
def test_audit_equals_the_closed_form_answer_or_refuses(case):
    problem = build_problem(2 if case.head.startswith("single") else 3, 6, case.seed, case.uses_names)
    with tempfile.TemporaryDirectory() as directory:
        try:
            model = build_model(problem.weight, case)
            result = feint.audit(model, LAYOUTS[case.layout](problem, model, Path(directory)), eps=EPS)
        except feint.InputError:
            if case.may_be_refused:
                return
            raise
    assert result.labels.tolist() == problem.labels.tolist()
    assert result.correct.all()
    is_decided = ~result.undecided if case.may_be_constant else torch.ones_like(result.undecided)
    assert result.robust.tolist() == (problem.is_robust & is_decided).tolist()
    assert result.broken.tolist() == (~problem.is_robust & is_decided).tolist()
    assert not (result.certified & (~problem.is_robust | case.is_random)).any()
    assert (result.images - problem.images).abs().max() <= EPS + 1e-6


@pytest.mark.parametrize("class_count", [2, 3])
def test_closed_form_answer_matches_the_worst_corner(class_count):
    problem = build_problem(class_count, 24)
    model, is_broken = problem.build_classifier(), torch.zeros(24, dtype=torch.bool)
    for row in problem.weight:
        direction = (row - problem.weight[problem.labels]).sign().view_as(problem.images)
        is_broken |= model(problem.images + EPS * direction).argmax(1) != problem.labels
    assert torch.equal(problem.is_robust, ~is_broken)
    assert 6 <= is_broken.sum() <= 18
