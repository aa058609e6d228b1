import copy
import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from custom_components import L1
from torch import nn

import feint
from feint.distributed import DistributedContext
from feint.execution.evaluator import open_evaluator
from feint.io.checkpoints import Checkpoint
from feint.jobs.lifecycle import Job
from feint.threat_models import Linf
from feint.training.adversarial_training import AdversarialTraining
from feint.training.monitoring import ValidationMonitor
from feint.training.record import get_training_record
from feint.training.schedule import Schedule
from feint.training.trainable_models import TrainableModel
from feint.training.weight_updates import WeightAverage

METHODS = {
    "universal": {"against": "universal"},
    "pgd": {"against": "per-image", "attack_steps": 2},
    "trades": {"against": "per-image", "attack_steps": 2, "method": "trades"},
    "certified": {"against": "certified"},
}
SHORT_COMPARISON = {"restarts": 2, "steps": 20, "per_image": 20}


@pytest.fixture(scope="module")
def hardened_net(tiny_net, digits):
    return feint.harden(tiny_net, digits, eps=0.25, against="universal", steps=280, lr=0.01)


@pytest.fixture(scope="module")
def comparison(tiny_net, hardened_net, test_digits):
    return feint.compare(tiny_net, hardened_net, test_digits[:1000], eps=0.25, **SHORT_COMPARISON)


def have_equal_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_universal_training_resists_every_target(comparison):
    before, after = comparison.before, comparison.after
    assert before.best_target > 0.7
    assert before.worst_accuracy < 0.3
    assert after.best_target < 0.2
    assert after.worst_accuracy > 0.7
    assert after.clean_accuracy > 0.9
    assert after.per_image_accuracy < after.worst_accuracy


def test_comparison_equals_a_recount_on_held_out_images(comparison, hardened_net, test_digits):
    scored, optimized = test_digits[:1000].split(0)
    result, accuracy = comparison.after.noise, comparison.after.worst_accuracy
    correct_counts = [
        (hardened_net((scored.images + delta).clamp(0, 1)).argmax(1) == scored.labels).sum()
        for delta in result.delta
    ]
    assert (accuracy.hits, accuracy.count) == (min(correct_counts), 800)
    assert result.delta.abs().max() <= 0.25
    assert torch.equal(result.used_fingerprints, optimized.compute_fingerprints())


def test_comparison_round_trips(comparison, tmp_path):
    assert "per-image attack" in comparison.save(tmp_path).read_text()
    assert feint.load(tmp_path).as_json() == comparison.as_json()


def test_gradient_masking_does_not_increase_robust_accuracy(tiny_net, test_digits):
    class DetachedInput(nn.Sequential):
        def forward(self, images):
            return super().forward(images.detach())

    result = feint.compare(tiny_net, DetachedInput(tiny_net), test_digits[:200], eps=0.25, **SHORT_COMPARISON)
    assert result.after.worst_accuracy < 0.3
    assert result.after.per_image_accuracy < 0.1
    assert result.notes


@pytest.mark.parametrize("method", ["pgd", "trades"])
def test_adversarial_training_resists_per_image_attacks(method, tiny_net, digits, test_digits):
    hardened = feint.harden(
        tiny_net, digits[:1000], eps=0.15, steps=100, batch_size=32, lr=0.01, **METHODS[method]
    )
    before, after = (
        feint.attack(model, test_digits[:50], eps=0.15).success for model in (tiny_net, hardened)
    )
    assert before.float().mean() > 0.8
    assert after.float().mean() < 0.55


@pytest.mark.parametrize("name", ["certified-cnn", "pretrained"])
def test_certified_training_increases_certified_accuracy(name, tiny_net, digits, test_digits, tmp_path):
    model, test = feint.load_model(name) if name == "certified-cnn" else tiny_net, test_digits[:60]
    hardened = feint.harden(model, digits[:2000], eps=0.1, against="certified", steps=120, batch_size=32)
    feint.save_model(hardened, tmp_path)
    before, after = (feint.certify(version, test, eps=0.1) for version in (model, feint.load_model(tmp_path)))
    assert before.certified_accuracy < 0.2
    assert after.certified_accuracy > 0.5
    assert after.clean_accuracy > 0.85
    assert not feint.attack(hardened, test[after.certified][:12], eps=0.1, quantize=False).success.any()


def test_certified_training_refuses_an_unsupported_layer(tiny_net, digits):
    with pytest.raises(feint.InputError, match="GELU"):
        feint.harden(nn.Sequential(nn.GELU(), tiny_net), digits[:100], eps=0.1, against="certified")


@pytest.mark.parametrize("method", METHODS)
def test_batch_norm_statistics_update_once_per_step(method, tiny_net, digits):
    hardened = feint.harden(tiny_net, digits[:100], eps=0.2, steps=7, lr=1e-6, **METHODS[method])
    assert hardened[1].num_batches_tracked - tiny_net[1].num_batches_tracked == 7


def test_universal_training_cost_is_independent_of_the_class_count(digits):
    def count_model_inputs(class_count):
        model, batch_sizes = nn.Sequential(nn.Flatten(), nn.Linear(784, class_count)), []
        model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
        feint.harden(model, digits[:1000], eps=0.2, against="universal", steps=10)
        return sum(batch_sizes)

    assert count_model_inputs(10) == count_model_inputs(1000) > 640


def test_refreshed_backend_has_the_current_weights(tiny_net):
    model, images = copy.deepcopy(tiny_net), torch.rand(4, 1, 28, 28)
    with open_evaluator(model, images, training=True) as evaluator:
        evaluator.prepare_gradients()
        for tensor in (*model.parameters(), model[1].running_mean, model[1].running_var):
            tensor.data.mul_(1 + torch.rand_like(tensor))
        evaluator.refresh_backend()
        _, actual = evaluator.compute_input_gradient(images, lambda logits, _: logits[:, 0])
    assert evaluator.get_metadata()["gradient path"] == "tuned"
    (expected,) = torch.autograd.grad(model(images.requires_grad_())[:, 0].sum(), images)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("robust_accuracy", "attack_gap"), [(0.1, 0), (0.65, 0.3)])
def test_catastrophic_overfitting_restores_the_best_weights_and_doubles_the_attack_steps(
    robust_accuracy, attack_gap, tiny_net, digits
):
    net, measurements = copy.deepcopy(tiny_net), [(1, 0.8, 0, 0), (1, robust_accuracy, attack_gap, 0)]
    method = AdversarialTraining(threat_model=Linf(), eps=0.2, loss=feint.AdversarialLoss(0.2, steps=3))
    with open_evaluator(net, digits.get_sample(), training=True) as evaluator:
        monitor = ValidationMonitor(TrainableModel(evaluator), method, digits[:100], DistributedContext())
        monitor._measure_accuracies = lambda checks_attack: measurements.pop(0)
        average = WeightAverage(net, 0.1)
        monitor.validate_weights(25, 0.25, average)
        net[0].weight.data += 1
        average.update_average(0.25)
        monitor.validate_weights(50, 0.5, average)
        average.apply_average()
        assert have_equal_weights(net, tiny_net)
    assert method.get_metadata() | monitor.get_metadata() == {"attack steps": 6, "weights from step": 25}


def interrupt_step(monkeypatch, step_index):
    """Checkpoint after every step, and interrupt one. Return the list that records the started steps."""
    compute_lr, started_steps = Schedule.compute_lr, []

    def compute_lr_or_interrupt(self, start, end):
        started_steps.append(round(start * self.steps))
        if len(started_steps) == step_index + 1:
            raise KeyboardInterrupt
        return compute_lr(self, start, end)

    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    monkeypatch.setattr(Schedule, "compute_lr", compute_lr_or_interrupt)
    return started_steps


@pytest.mark.parametrize(
    "options", [*METHODS.values(), {"against": "per-image", "method": "mart", "optimizer": torch.optim.NAdam}]
)
def test_resumed_run_with_dropout_and_batch_norm_is_exact(options, tiny_net, digits, tmp_path, monkeypatch):
    harden = partial(feint.harden, tiny_net, digits[:50], eps=0.1, steps=12, batch_size=16, lr=1e-4)
    expected = harden(**options)
    started_steps = interrupt_step(monkeypatch, 7)
    with pytest.raises(KeyboardInterrupt):
        harden(checkpoints=tmp_path, **options)
    assert have_equal_weights(harden(checkpoints=tmp_path, **options), expected)
    assert started_steps == [*range(8), *range(7, 12)]


KILL_SCRIPT = """
import os, signal, sys
import feint
from feint.io.checkpoints import Checkpoint

Checkpoint.is_due = lambda _: True
replace, replaced_paths = os.replace, []
def replace_or_kill(*paths):
    replaced_paths.append(paths)
    if len(replaced_paths) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(*paths)
os.replace = replace_or_kill
model, digits = feint.load_model("small-cnn"), feint.load_data("mnist-sample")[:20]
feint.harden(model, digits, eps=0.2, against="universal", steps=9, checkpoints=sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGKILL")
def test_run_resumes_after_a_kill_during_a_checkpoint_write(digits, tmp_path, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILL_SCRIPT, tmp_path], check=False).returncode == -9
    model = feint.load_model("small-cnn")
    harden = partial(feint.harden, model, digits[:20], eps=0.2, against="universal", steps=9)
    expected = harden()
    started_steps = interrupt_step(monkeypatch, 99)
    assert have_equal_weights(harden(checkpoints=tmp_path), expected)
    assert started_steps == [*range(4, 9)]


@pytest.mark.filterwarnings("ignore:.*is from a run with")
def test_run_hash_covers_the_weights_data_eps_and_threat_model(digits, tmp_path):
    model, other_model = (nn.Sequential(nn.Flatten(), nn.Linear(784, 10)) for _ in range(2))
    arguments = {"model": model, "data": digits[:4], "eps": 0.2, "steps": 1, "lr": 1e-4}
    modified_norm = L1()
    modified_norm.version = 2
    variants = [{}, {"model": other_model}, {"data": digits[1:5]}, {"eps": 0.1}]
    variants += [{"norm": L1()}, {"norm": modified_norm}]
    for variant in [*variants, {"norm": "LInf"}, {"norm": L1()}]:  # the last two repeat earlier runs
        feint.harden(against="universal", checkpoints=tmp_path, **arguments | variant)
    assert len(list(tmp_path.iterdir())) == len(variants)


def test_command_resumes_and_removes_its_checkpoint(cli, tiny_net, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")
    monkeypatch.setattr(feint, "compare", partial(feint.compare, restarts=1, steps=2, per_image=2), False)
    feint.save_model(tiny_net, "original")
    np.savez("data.npz", images=digits.pixels[:200], labels=digits.labels[:200])
    command = "harden --model original --data data.npz --eps 0.2 --norm LInf --against universal --steps 9"
    arguments = f"{command} --lr 0.001 --out out --json".split()
    started_steps = interrupt_step(monkeypatch, 5)
    assert cli(*arguments)[0] == 130
    code, stdout, _ = cli(*arguments)
    assert (code, len(started_steps)) == (0, 10)
    assert json.loads(stdout)["figures"]["after"]["clean_accuracy"]["count"] == 40
    assert not list(tmp_path.glob("out/checkpoint*"))
    assert not have_equal_weights(feint.load_model("out").net, tiny_net)


def get_record(model):
    return get_training_record(feint.Classifier(model))


@pytest.mark.parametrize(("eps", "expected"), [(0.03, "one-step"), (0.3, "pgd")])
def test_default_method_follows_the_budget_relative_to_the_contrast(eps, expected, digits):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    for contrast in (1, 0.1):
        data = contrast * digits[:20].images, digits.labels[:20]
        hardened = feint.harden(model, data, eps=contrast * eps, against="per-image", steps=1)
        assert get_record(hardened).settings["method"] == expected


def test_validation_is_not_fooled_by_a_threshold():
    threshold, head = nn.Conv2d(1, 1, 1), nn.Linear(64, 2)
    threshold.load_state_dict({"weight": torch.ones(1, 1, 1, 1), "bias": torch.tensor([-0.29])})
    head.load_state_dict({"weight": torch.arange(2.0)[:, None].expand(2, 64), "bias": torch.tensor([0.5, 0])})
    model, labels = nn.Sequential(threshold, nn.ReLU(), nn.Flatten(), head), torch.arange(200) % 2
    images = torch.zeros(200, 1, 8, 8)
    images[labels == 1, :, :4] = 1  # class 1 is robust; 64 × (0.3 − 0.29) > 0.5 breaks class 0
    hardened = feint.harden(model, (images, labels), eps=0.3, against="per-image", steps=1, lr=1e-6)
    expected = labels[feint.Data(images, labels).split_indices(0)[1]].float().mean()
    assert get_record(hardened).validation.robust_accuracy[0] == expected


def test_time_budget_follows_the_clock_and_ends_the_schedules(digits, monkeypatch):
    model, learning_rates = nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), []

    class RecordingSGD(torch.optim.SGD):
        def step(self):
            learning_rates.append(self.param_groups[0]["lr"])
            super().step()

    monkeypatch.setattr(Job, "seconds", property(lambda _: 100.0 * (1 + len(learning_rates))))
    harden = partial(feint.harden, model, digits[:100], eps=0.03, against="per-image", time_budget=5100)
    assert get_record(harden(optimizer=partial(RecordingSGD, lr=0.1))).settings["steps"] == 50
    assert max(learning_rates) == pytest.approx(0.1, rel=0.1)
    assert learning_rates[-1] < 0.003
    learning_rates.clear()
    assert get_record(harden(steps=3)).settings["steps"] == 3
    with pytest.raises(feint.InputError, match="time_budget=50 leaves no time"):
        harden(time_budget=50)


def test_given_validation_images_are_measured_and_count_as_seen(tiny_net, digits, tmp_path):
    train, validation = digits[:100], digits[90:160]
    options = {"eps": 0.1, "against": "per-image", "steps": 2, "lr": 1e-4}
    hardened = feint.harden(tiny_net, train, validation=validation, **options)
    record, held_out = get_record(hardened), digits[100:160]
    expected = [
        (net(held_out.images).argmax(1) == held_out.labels).float().mean() for net in (tiny_net, hardened)
    ]
    assert (record.settings["training images"], record.validation.image_count) == (100, 60)
    torch.testing.assert_close(record.validation.clean_accuracy, torch.stack(expected))
    result = feint.evaluate(hardened, digits[150:200])
    assert result.accuracy.count == 40
    assert "Validation during training" in result.save(tmp_path).read_text()
    assert feint.load(tmp_path).validation.steps.tolist() == [0, 2]
    with pytest.raises(feint.InputError, match="also in data"):
        feint.harden(tiny_net, train, validation=train[:20], **options)


def test_own_augmentation_reaches_every_training_batch(digits):
    model, minima = nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), []
    model.register_forward_pre_hook(
        lambda module, inputs: minima.append(inputs[0].min()) if module.training else None
    )
    feint.harden(
        model, digits[:20], eps=0.01, against="universal", steps=3, augment=lambda x: x.clamp_min(0.5)
    )
    assert [float(minimum) for minimum in minima] == pytest.approx([0.49] * 3, abs=0.011)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": "lion"}, "muon, adam, sgd"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "harden trains a copy"),
        ({"optimizer": lambda _: torch.optim.SGD(nn.Linear(1, 1).parameters())}, "that it is given"),
        ({"optimizer": torch.optim.SGD, "weight_decay": 0.1}, "your own optimizer"),
        ({"augment": "crop"}, "flip,shift"),
        ({"augment": lambda images: (images - 0.13) / 0.31}, "Move normalization"),
        ({"augment": lambda images: images[..., :20]}, "in augment returned shape"),
        ({"beta": 3}, 'method="trades"'),
        ({"weight_average": 1}, "below 1"),
        ({"validation": torch.zeros(4, 1, 28, 28)}, "validation must be labeled"),
    ],
)
def test_invalid_argument_is_refused(arguments, message, tiny_net, digits):
    with pytest.raises(feint.InputError, match=message):
        feint.harden(tiny_net, digits[:20], eps=0.1, against="per-image", steps=1, **arguments)


def test_preact_resnet18_has_the_published_size_and_reopens(tmp_path):
    model, images = feint.load_model("preact-resnet18").eval(), torch.rand(1, 3, 32, 32)
    assert sum(weight.numel() for weight in model.parameters()) == 11_172_170
    feint.save_model(model, tmp_path)
    torch.testing.assert_close(feint.load_model(tmp_path).eval()(images), model(images))
