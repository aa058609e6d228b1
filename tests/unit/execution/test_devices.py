"""The paths for a GPU, as far as a CPU can stand in for one."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import feint
from feint import progress
from feint.attacks.ensemble import create_ensemble
from feint.attacks.universal.objective import UniversalObjective, UniversalProblem
from feint.attacks.universal.presets import create_default_attack
from feint.devices import call_with_mps_fallback
from feint.distributed import DistributedContext
from feint.execution import evaluator as evaluators
from feint.execution.backends import selection
from feint.optimizers import APGD, StepInput, StepOutput
from feint.threat_models import Linf
from feint.training.adversarial_training import AdversarialTraining
from feint.training.methods import Batch
from feint.training.trainable_models import TrainableModel

META = torch.device("meta")


def move_to_meta(evaluator):
    """Meta tensors have no values, so whatever would wait for a GPU's answer raises an error."""
    evaluator.prepare_gradients()
    assert evaluator.logit_scale > 0
    evaluator.classifier = copy.deepcopy(evaluator.classifier).to(META)
    evaluator.device, evaluator.network = META, evaluator.classifier.net
    evaluator.backend = selection.Backend(evaluator.network)
    evaluator.profile = replace(evaluator.profile, probe_images=evaluator.profile.probe_images.to(META))
    evaluator.has_non_finite_gradient = evaluator.has_non_finite_gradient.to(META)
    return evaluator


def test_universal_step_does_not_synchronize(tiny_net, digits):
    with evaluators.open_evaluator(
        feint.Classifier(tiny_net, mean=0.1, std=0.3), digits.get_sample()
    ) as evaluator:
        attack = create_default_attack(Linf(), 0.3)
        attack = attack.apply_options(9, 4, None)
        problem = UniversalProblem(digits, torch.tensor([3, -1]), (1, 28, 28), Linf(), 0.3, "random", 0)
        ensemble = create_ensemble([move_to_meta(evaluator)], digits.get_sample())
        search = UniversalObjective(attack, problem, ensemble, DistributedContext()).create_loop()
        for _ in range(8):
            search.run_step()
        assert search.state.delta.is_meta
        with pytest.raises(NotImplementedError, match="meta"):
            search.run_step()  # the last one hands the patterns over


def test_adversarial_training_step_does_not_synchronize(tiny_net, digits):
    images, labels = digits[:12].create_batch_reader(META)(torch.arange(12)), digits.labels[:12].to(META)
    with evaluators.open_evaluator(tiny_net, digits.get_sample()) as evaluator:
        model, batch = TrainableModel(move_to_meta(evaluator)), Batch(images, labels)
        for name in ("universal", "trades"):
            loss = feint.AdversarialLoss(0.3, method=name, steps=2, secant_gradients=True)
            method = AdversarialTraining(threat_model=Linf(), eps=0.3, loss=loss)
            assert all(method.compute_loss(model, batch, progress)[0].is_meta for progress in (0.1, 0.5, 1))


class FakeMpsTensor(torch.Tensor):
    is_mps = True

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_mps_fallback_computes_on_cpu_and_keeps_the_gradient():
    def sample(images, grid, **options):
        assert not images.is_mps
        assert not grid.is_mps
        return F.grid_sample(images, grid, **options)

    images, grid = torch.rand(2, 1, 5, 5, requires_grad=True), torch.rand(2, 5, 5, 2)
    on_mps = [tensor.as_subclass(FakeMpsTensor) for tensor in (images, grid)]
    outputs = (
        call_with_mps_fallback(sample, *on_mps, align_corners=True),
        sample(images, grid, align_corners=True),
    )
    assert torch.equal(*(torch.autograd.grad(output.square().sum(), images)[0] for output in outputs))


def test_apgd_step_does_not_synchronize():
    rule, delta = APGD(10), torch.zeros(3, 4, device=META)
    reading = StepOutput(delta[:, 0], delta[:, 0], delta, delta[:, 0])
    step = StepInput(delta, rule.initialize_state(delta, Linf()), delta[:, 0].long(), Linf(), lambda x: x)
    moved = rule.update_perturbation(step, reading)[0]
    assert moved.shape == delta.shape


class MemoryLimitedModel(nn.Module):
    def __init__(self, net, max_batch_size):
        super().__init__()
        self.net, self.max_batch_size = net, max_batch_size

    def forward(self, x):
        if len(x) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.net(x)


def test_out_of_memory_halves_the_batch_size(tiny_net, test_digits):
    data, limited = test_digits[:60], MemoryLimitedModel(tiny_net, 9)
    assert torch.equal(*(feint.attack(model, data, eps=0.1).success for model in (limited, tiny_net)))
    assert torch.equal(*(feint.evaluate(model, data).predictions for model in (limited, tiny_net)))
    with (
        evaluators.open_evaluator(limited, data.get_sample()) as evaluator,
        pytest.raises(feint.InputError, match="One image"),
    ):
        limited.max_batch_size = 0
        evaluator.compute_logits(data.images)


def test_a_long_search_warns_before_its_first_step(tiny_net, digits, monkeypatch):
    monkeypatch.setattr(UniversalObjective, "evaluate_batch", lambda *_: pytest.fail("it began"))
    with pytest.raises(UserWarning, match=r"roughly [\d,]+ days"), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        feint.universal(tiny_net, digits, eps=0.3, target="all", steps=10**9)


def test_a_slow_run_warns_once(monkeypatch):
    clock = iter(range(0, 10**6, 20))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    with (
        pytest.warns(UserWarning, match="Testing will take roughly") as caught,
        progress.track_progress("Testing", 10**4, False) as show,
    ):
        for done in range(5):
            show(done)
    assert len(caught) == 1
