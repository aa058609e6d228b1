"""For each job: feint's call and command, its fastest known baseline, and an independent score."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torchattacks

import feint
from benchmarks.baselines import art_attacks, plain_loops
from benchmarks.baselines.autoattack import run_autoattack
from benchmarks.baselines.minimum_norm import ddn
from benchmarks.baselines.pgd import run_in_batches, run_targeted_pgd
from benchmarks.common.scoring import compute_distances, predict_classes
from feint.attacks.per_image.eot import SuccessUnderTransform

TARGET, PATCH_SIZE = 3, 12


@dataclass(frozen=True)
class Job:
    """The baseline gets the first of `efforts` whose score is within `tolerance` of feint's, or higher."""

    run_feint: Callable
    score: Callable
    command: list
    baseline_name: str
    run_baseline: Callable
    efforts: tuple = (1,)
    tolerance: float = 0.005


def create_per_image_jobs(model, data, eps, batch_size):
    """With `batch_size=1`, every image is a call of its own, with its own set-up."""
    images, labels, targets = data.images, data.labels, (data.labels + 1) % 10
    predict = partial(predict_classes, model, batch_size=batch_size)

    def call_feint(function):
        parts = torch.arange(len(data)).split(1 if batch_size == 1 else len(data))
        return lambda: torch.cat([function(data[indices], targets[indices]) for indices in parts])

    def verify(adversarial):
        """The baselines are charged the final check that feint makes."""
        predict(adversarial)
        return adversarial

    def score_targeted(adversarial):
        return float((predict(adversarial) == targets).float().mean())

    def score_untargeted(adversarial):
        return float((predict(adversarial) != labels).float().mean())

    def score_distance(adversarial):
        return -math.log(
            compute_distances(adversarial, images, "l2")
            .where(predict(adversarial) != labels, math.inf)
            .median()
        )

    def score_rotated(adversarial):
        return (
            sum(score_targeted(plain_loops.rotate_images(adversarial, angle)) for angle in range(-20, 21, 2))
            / 21
        )

    def run_pgd(steps):
        step_size = eps * max(0.25, min(1, 2.5 / steps))
        return verify(run_targeted_pgd(model, images, targets, eps, steps, step_size, batch_size))

    def run_ddn(steps):
        attack = partial(ddn, model, steps=steps, init_norm=0.3 + 4 * eps, levels=None)
        return verify(run_in_batches(attack, images, labels, batch_size))

    def run_square(query_count):
        attack = torchattacks.Square(
            model, eps=2 * eps, n_queries=query_count, p_init=0.05 if images.shape[2] > 100 else 0.8
        )
        return verify(run_in_batches(attack, images, labels, batch_size))

    def run_eot(steps):
        def attack_batch(batch, batch_targets):
            adversarial = plain_loops.run_tuned_eot(model, batch, batch_targets, 2 * eps, steps)
            angles = range(SuccessUnderTransform.check_sample_count)  # feint's check on fresh transformations
            predict_classes(
                model, torch.cat([plain_loops.rotate_images(adversarial, angle) for angle in angles]), 4
            )
            return adversarial

        return verify(run_in_batches(attack_batch, images, targets, batch_size))

    target_option = ["--target", int(targets[0])]
    jobs = {
        "classify": Job(
            call_feint(lambda part, _: feint.classify(model, part).top.indices[:, 0]),
            lambda predictions: float((predictions == labels).float().mean()),
            ["classify", "FILES"],
            "The model alone",
            lambda _: predict(images),
        ),
        "attack": Job(
            call_feint(lambda part, target: feint.attack(model, part, eps=eps, target=target).images),
            score_targeted,
            ["attack", "FILES", "--eps", eps, *target_option],
            "torchattacks' PGD",
            run_pgd,
            (1, 2, 3, 5, 7, 10, 20, 40, 100),
        ),
        "minimum-norm": Job(
            call_feint(lambda part, _: feint.attack(model, part, norm="l2", quantize=False).images),
            score_distance,
            ["attack", "FILES", "--norm", "l2"],
            "adversarial-library's DDN",
            run_ddn,
            (30, 100, 300),
        ),
        "query": Job(
            call_feint(
                lambda part, _: feint.query(model, part, eps=2 * eps, sees="scores", budget=200).images
            ),
            score_untargeted,
            ["attack", "FILES", "--eps", 2 * eps, "--sees", "scores", "--budget", 200],
            "torchattacks' Square",
            run_square,
            (200, 500),
        ),
        "audit": Job(
            call_feint(lambda part, _: feint.audit(model, part, eps=2 * eps).images),
            score_untargeted,
            ["audit", "--data", "FILES", "--eps", 2 * eps],
            "AutoAttack",
            lambda _: run_autoattack(model, data, 2 * eps, batch_size=batch_size),
        ),
    }
    if batch_size == 1:
        jobs["eot"] = Job(
            call_feint(
                lambda part, target: (
                    feint.attack(model, part, eps=2 * eps, target=target, survive="rotate=20").images
                )
            ),
            score_rotated,
            ["attack", "FILES", "--eps", 2 * eps, *target_option, "--survive", "rotate=20"],
            "A tuned PyTorch loop",
            run_eot,
            (10, 20, 40, 80),
        )
    return jobs


def create_dataset_jobs(model, train, test, eps):
    """The jobs that learn from a data set of digits."""
    images, labels, others = train.images, train.labels, test.images[test.labels != TARGET]

    def score_targeted(adversarial):
        return float((predict_classes(model, adversarial) == TARGET).float().mean())

    def score_patch(patch):
        patched = others.clone()
        corners = torch.randint(
            28 - PATCH_SIZE + 1, (len(patched), 2), generator=torch.Generator().manual_seed(0)
        )
        for image, (top, left) in zip(patched, corners.tolist(), strict=True):
            image[:, top : top + PATCH_SIZE, left : left + PATCH_SIZE] = patch
        return score_targeted(patched)

    def score_accuracy(net, test_images=test.images):
        return float((predict_classes(net, test_images) == test.labels).float().mean())

    def run_art_patch(pass_count):
        attack = art_attacks.create_patch_attack(model, images.shape[1:], 10, PATCH_SIZE, 16, pass_count)
        return torch.from_numpy(
            attack.generate(images[:800].numpy(), art_attacks.encode_targets(TARGET, 800, 10))[0]
        )

    train_network = partial(plain_loops.train_network, model, images, labels)
    return {
        "universal": Job(
            lambda: feint.universal(model, train, eps=2 * eps, target=TARGET).delta[0],
            lambda delta: score_targeted((others + delta).clamp(0, 1)),
            ["universal", "--data", "FILES", "--eps", 2 * eps, "--target", TARGET],
            "A tuned PyTorch loop",
            partial(plain_loops.run_tuned_universal, model, images, TARGET, 2 * eps),
            (20, 50, 100, 300, 1000),
            0.01,
        ),
        "patch": Job(
            lambda: feint.patch(model, train, size=PATCH_SIZE, target=TARGET).delta[0],
            score_patch,
            ["patch", "--data", "FILES", "--size", PATCH_SIZE, "--target", TARGET],
            "ART",
            run_art_patch,
            (1, 3, 10),
            0.02,
        ),
        "train": Job(
            lambda: feint.train(model, train, steps=200),
            score_accuracy,
            ["train", "--data", "FILES", "--steps", 200],
            "A PyTorch loop",
            train_network,
            (200, 300),
        ),
        "harden": Job(
            lambda: feint.harden(model, train, eps=eps, against="per-image", steps=200, lr=3e-3),
            lambda net: score_accuracy(
                net, torchattacks.PGD(net, eps, eps / 4, 10)(test.images, test.labels)
            ),
            [],
            "A loop on torchattacks",
            partial(train_network, create_attack=lambda net: torchattacks.PGD(net, eps, 0.6 * eps, 4)),
            (200, 300),
            0.01,
        ),
    }
