"""Black-box attacks: query counts, quantization, strength against a linear model's optimum, and failures."""

import itertools

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from custom_components import L1, WeightedLinf
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import feint
from feint.attacks.blackbox.significance import confirm_candidates

CONFIGURATIONS = [
    (sees, norm, eps) for sees in ("label", "scores") for norm, eps in (("linf", 0.15), ("l2", 2.5))
]


class CountingModel:
    """A black-box model that counts and checks its queries, and overwrites its input."""

    def __init__(self, net, labels_only=False, fails_after=None, error=RuntimeError):
        self.net, self.labels_only, self.fails_after, self.error = net, labels_only, fails_after, error
        self.batches = []

    def __call__(self, images):
        self.batches.append(len(images))
        assert torch.equal((images * 255).round() / 255, images)
        assert 0 <= images.min() <= images.max() <= 1
        if self.fails_after and len(self.batches) > self.fails_after:
            raise self.error("quota exceeded")
        logits = self.net(images)
        images.zero_()
        return logits.argmax(1).numpy() if self.labels_only else logits.softmax(1).numpy()


@pytest.fixture
def skip_report(monkeypatch):
    """Drawing the plots costs more than these searches."""
    monkeypatch.setattr("feint.reporting.page.render", lambda result: "")


def compute_distances(result, images, norm):
    return (result.images - images).flatten(1).norm(2 if norm == "l2" else torch.inf, dim=1)


@given(
    st.sampled_from(CONFIGURATIONS),
    st.booleans(),
    st.booleans(),
    st.integers(3, 60),
    st.integers(1, 5),
    st.booleans(),
)
def test_queries_are_valid_counted_and_within_budget(
    tiny_net, test_digits, configuration, targeted, has_eps, budget, batch_size, unquantized
):
    (sees, norm, eps), images = configuration, test_digits.images[:6] * (0.97 if unquantized else 1)
    model = CountingModel(tiny_net, sees == "label")
    result = feint.query(
        model,
        images,
        sees=sees,
        norm=norm,
        eps=eps if has_eps else None,
        budget=budget,
        target=int(tiny_net(images[:1]).argmax()) if targeted else None,
        batch_size=batch_size,
    )
    assert sum(model.batches) == result.queries.sum()
    assert result.queries.max() <= budget
    assert max(model.batches) <= batch_size
    assert not any("stopped" in note for note in result.notes)
    assert torch.equal(result.criterion.is_adversarial(tiny_net(result.images).argmax(1)), result.success)
    changed, distances = result.success & ~result.already, compute_distances(result, images, norm)
    torch.testing.assert_close(distances[changed], result.distance[changed])
    assert not has_eps or (distances <= eps + 1e-6).all()


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_decision_based_attack_approaches_linear_optimum(norm, targeted):
    torch.manual_seed(0)
    weight = torch.nn.functional.interpolate(torch.randn(1, 1, 4, 4), 12, mode="bilinear").flatten()
    images = 0.4 + 0.2 * torch.rand(6, 1, 12, 12)
    dual = weight.norm(2 if norm == "l2" else 1)
    gap = images.flatten(1) @ weight
    bias = gap.max() + dual * (0.5 if norm == "l2" else 0.05)
    start = (0.5 + 0.5 * weight.sign() * torch.rand(144)).view(1, 1, 12, 12)
    result = feint.query(
        lambda x: (x.flatten(1) @ weight > bias).long(),
        images,
        norm=norm,
        budget=800,
        quantize=False,
        **({"target": 1, "starts": start} if targeted else {}),
    )
    ratio = result.distance / ((bias - gap) / dual)
    assert result.success.all()
    assert ratio.min() > 0.9999
    assert ratio.median() < 1.25


@pytest.mark.parametrize(("sees", "norm", "eps"), CONFIGURATIONS)
def test_surrogate_saves_queries(sees, norm, eps, net, tiny_net, test_digits):
    options = {"sees": sees, "norm": norm, "eps": eps * 1.6, "budget": 150}
    unguided, guided = (feint.query(tiny_net, test_digits[:16], surrogate=s, **options) for s in (None, net))
    assert guided.queries.sum() < unguided.queries.sum()
    assert guided.queries.median() < unguided.queries.median() / 2


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.3), ("l2", 5)])
def test_scores_reach_a_target_without_a_starting_image(norm, eps, tiny_net, test_digits):
    others = test_digits[:30][test_digits.labels[:30] != 8][:8]
    assert feint.query(tiny_net, others, target=8, sees="scores", norm=norm, eps=eps, budget=400).rate >= 0.75
    decision_based = feint.query(tiny_net, others[:2], target=8, norm=norm, eps=eps)
    assert not decision_based.success.any()
    assert "no starting image" in decision_based.notes[0]
    assert decision_based.queries.max() == 1


@pytest.mark.parametrize(("fraction", "fooled"), [(1.01, True), (0.99, False)])
def test_tiles_reach_a_linear_models_exact_optimum(fraction, fooled):
    weights = torch.randn(9 * 14, generator=torch.Generator().manual_seed(0))

    def predict(images):
        return torch.stack([torch.ones(len(images)), (images.flatten(1) - 0.5) @ weights], 1) * 10

    eps, gray = fraction / float(weights.abs().sum()), torch.full((3, 1, 9, 14), 0.5)
    result = feint.query(predict, gray, eps=eps, sees="scores", budget=300, quantize=False)
    assert result.success.tolist() == [fooled] * 3


def test_decision_based_attack_ignores_scores(tiny_net, test_digits):
    with_scores, without = (
        feint.query(CountingModel(tiny_net, labels_only), test_digits[:4], norm="l2", budget=80)
        for labels_only in (False, True)
    )
    assert torch.equal(with_scores.images, without.images)


@pytest.mark.parametrize(("error", "note"), [(OSError, "quota exceeded"), (KeyboardInterrupt, "interrupted")])
def test_failure_or_interruption_returns_best_examples(error, note, tiny_net, test_digits, tmp_path, request):
    if error is KeyboardInterrupt:  # the other case draws the report
        request.getfixturevalue("skip_report")
    model = CountingModel(tiny_net, True, 50, error)
    with pytest.warns(UserWarning, match=note):
        result = feint.query(model, test_digits[:5], norm="l2")
    assert result.success.all()
    assert (tiny_net(result.images).argmax(1) != result.labels).all()
    assert result.queries.sum() == sum(model.batches)
    result.save(tmp_path)
    assert note in feint.load(tmp_path).notes[0]
    assert "queries" in result.plots()


class NoisyLinear:
    """P(class 1) = Φ((mean pixel − 0.5) / sigma). A remote model has a private generator."""

    def __init__(self, sigma, output, is_remote):
        self.sigma, self.output, self.query_count = sigma, output, 0
        draw_hidden = np.random.default_rng(0).standard_normal
        self.draw_noise = (
            (lambda count: torch.tensor(draw_hidden(count)).float()) if is_remote else torch.randn
        )

    def __call__(self, images):
        self.query_count += len(images)
        margin = images.mean((1, 2, 3)) - 0.5 + self.sigma * self.draw_noise(len(images))
        logits = torch.stack([-margin, margin], 1) * 10
        outputs = {"scores": logits, "labels": logits.argmax(1), "one-hot": torch.eye(2)[logits.argmax(1)]}
        return outputs[self.output]

    def compute_success_probability(self, images):
        return torch.special.ndtr((images.mean((1, 2, 3)) - 0.5) / self.sigma)


def build_gray_images(levels):
    return (torch.tensor(levels) / 255).view(-1, 1, 1, 1).repeat(1, 1, 3, 3)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("output", "sees", "eps"),
    [
        ("labels", "label", 0.1),
        ("scores", "scores", 0.1),
        ("one-hot", "label", 0.1),
        ("labels", "label", None),
    ],
)
def test_success_on_random_model_holds_in_most_draws(output, sees, eps, is_remote):
    model = NoisyLinear(0.02, output, is_remote)
    # Within 25 levels, the first 12 images reach a success probability of 0.11 to 0.46, the others over 0.99.
    images = build_gray_images([96, 98, 100, 102] * 3 + [116, 118, 120, 122] * 3)
    result = feint.query(model, images, [0] * 24, eps=eps, sees=sees, budget=100)
    assert (model.compute_success_probability(result.images[result.success]) > 0.5).all()
    assert result.success[12:].sum() >= 10
    assert result.queries.sum() == model.query_count
    assert result.queries.max() <= 100
    assert any("random" in note for note in result.notes)


def test_original_that_random_model_misclassifies_once_is_not_a_success():
    model, images = NoisyLinear(0.2, "labels", False), build_gray_images([100] * 30)  # 30% are class 1
    result = feint.query(model, images, [0] * 30, eps=1 / 255, budget=30)
    assert not result.success.any()
    assert not result.already.any()


def test_success_on_batch_dependent_function_holds_alone():
    def predict(images):
        logits = compute_mean_logits(images)
        return logits + 3 * (logits.mean(0) - logits) / 4

    result = feint.query(
        predict, build_gray_images([90, 95, 100, 122, 124, 126]), [0] * 6, eps=0.1, budget=200
    )
    assert result.success.tolist() == [False] * 3 + [True] * 3
    assert compute_mean_logits(result.images[3:]).argmax(1).all()


def test_success_that_holds_only_in_a_batch_is_rejected():
    def predict(images):
        return (images.mean((1, 2, 3)) > (0.5 if len(images) == 1 else 0.45)).long()

    result = feint.query(predict, build_gray_images([95] * 4 + [110] * 4), [0] * 8, eps=0.1, budget=100)
    assert result.success.tolist() == [False] * 4 + [True] * 4
    assert (result.images[4:].mean((1, 2, 3)) > 0.5).all()


def test_successes_are_repeated_after_an_interruption():
    model, call_counter = NoisyLinear(0.02, "labels", True), itertools.count()

    def predict(images):
        if next(call_counter) == 20:
            raise KeyboardInterrupt
        return model(images)

    with pytest.warns(UserWarning, match="interrupted"):  # the success probability is at most 0.31
        result = feint.query(predict, build_gray_images([100] * 20), [0] * 20, eps=0.1)
    assert not result.success.any()
    assert result.queries.sum() > model.query_count


@pytest.mark.parametrize("sees", ["label", "scores"])
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(
    "threat_model", [L1(), WeightedLinf(torch.linspace(0.5, 2, 36).view(1, 6, 6))], ids=["l1", "weighted"]
)
def test_user_threat_model_succeeds_only_beyond_linear_optimum(threat_model, targeted, sees):
    weight = torch.linspace(1, 2, 36).view(1, 1, 6, 6)
    dual_norm = float((weight * threat_model.compute_steepest_direction(weight)).sum())
    images, optimum = torch.full((4, 1, 6, 6), 100 / 255), 0.5 if isinstance(threat_model, L1) else 0.06

    def predict(inputs):
        margin = ((inputs - 100 / 255) * weight).sum((1, 2, 3)) - optimum * dual_norm
        return torch.stack([-margin, margin], 1)

    options = {"target": 1} if targeted else {}
    options |= {"starts": torch.ones(1, 1, 6, 6)} if sees == "label" else {}
    for factor in (0.99, 2.5):
        result = feint.query(
            predict, images, eps=factor * optimum, norm=threat_model, sees=sees, budget=120, **options
        )
        assert result.success.tolist() == [factor > 1] * 4
    assert predict(result.images).argmax(1).all()
    assert (threat_model.compute_norm(result.images - images) <= 2.5 * optimum + 1e-5).all()
    assert type(threat_model).__name__ in result.finding()


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(("sees", "factor"), [("scores", 1.5), ("label", 2.5)])
def test_weighted_linf_search_uses_each_pixels_own_bound(sees, factor, quantize):
    generator, images = torch.Generator().manual_seed(0), torch.full((4, 3, 4, 4), 128 / 255)
    bounds = (0.1 + 2 * torch.rand(3, 4, 4, generator=generator)) * 16 / 255
    weight = torch.randn(3, 4, 4, generator=generator)

    def predict(inputs):
        margin = ((inputs - 128 / 255) * weight).sum((1, 2, 3)) - (weight.abs() * bounds).sum() / factor
        return torch.stack([-margin, margin], 1)

    options = {"eps": 1, "norm": WeightedLinf(bounds), "budget": 300}
    result = feint.query(predict, images, sees=sees, quantize=quantize, **options)
    assert predict(result.images).argmax(1).all()
    assert ((result.images - images).abs() <= bounds + 1e-6).all()


def test_user_threat_model_is_measured_on_the_whole_file(photo_model, cat, tmp_path, skip_report):
    feint.query(photo_model, [cat], eps=4000, norm=L1(), budget=60).save(tmp_path)
    result = feint.load(tmp_path)
    assert result.success.all()
    distance = np.abs(np.asarray(Image.open(tmp_path / result.files[0]), float) - np.asarray(cat)).sum() / 255
    assert result.distance.item() == pytest.approx(distance, rel=1e-5)
    assert distance <= 4000
    with pytest.raises(feint.InputError, match=r"WeightedLinf\.compute_norm failed on an image"):
        feint.query(photo_model, [cat], eps=0.1, norm=WeightedLinf(torch.ones(3, 48, 48)))


def test_budget_too_small_to_confirm_success_on_random_model_is_refused():
    with pytest.raises(feint.InputError, match="budget of at least 12"):
        feint.query(NoisyLinear(0.02, "labels", False), build_gray_images([100]), eps=0.1, budget=11)


@pytest.mark.parametrize(("probability", "low", "high"), [(0.5, 0, 0.01), (0.9, 0.95, 1)])
def test_significance_test_bounds_its_error_over_repeated_attempts(probability, low, high):
    generator, passed = torch.Generator().manual_seed(0), torch.zeros(5000, dtype=torch.bool)
    for attempt in range(1, 21):
        passed |= confirm_candidates(
            lambda indices: torch.rand(len(indices), generator=generator) < probability,
            torch.full((5000,), attempt),
            torch.full((5000,), 100),
        )
    assert low <= passed.float().mean() <= high


@pytest.mark.parametrize(("output", "repeat_count"), [("scores", 1), ("labels", 7)])
def test_deterministic_success_costs_a_fixed_number_of_repeats(output, repeat_count):
    result = feint.query(NoisyLinear(0, output, True), build_gray_images([120] * 8), [0] * 8, eps=0.1)
    success_query_counts = {int(row): int(query_count) for row, query_count, _ in result.improvements}
    assert result.queries.tolist() == [success_query_counts[row] + repeat_count for row in range(8)]
    assert not result.notes


def compute_mean_logits(images):
    """Class 1 wins where the mean pixel exceeds 0.5."""
    return (images.mean((1, 2, 3))[:, None] - 0.5) * torch.tensor([-10.0, 10.0])


def compute_probability(images):
    return (compute_mean_logits(images)[:, 1] + 0.5).clamp(0, 1).numpy()


@pytest.mark.parametrize("sees", ["label", "scores"])
@pytest.mark.parametrize(
    ("predict", "options"),
    [
        (lambda x: compute_mean_logits(x)[:, 1].sigmoid(), {}),
        (lambda x: (500 * compute_mean_logits(x)[:, 1] + 1).sigmoid(), {"output": "probabilities"}),
        (compute_probability, {"output": "probabilities"}),
        (lambda x: compute_mean_logits(x).softmax(1).tolist(), {}),
        (lambda x: (compute_mean_logits(x) + 1).sigmoid(), {"task": "multiclass"}),
        (lambda x: F.pad(compute_mean_logits(x), (0, 1), value=-1e9), {}),
        (lambda x: (x.flatten(1), compute_mean_logits(x)), {"output": lambda outputs: outputs[1]}),
        (lambda x: compute_mean_logits(x.view(1, 1, 3, 3)), {"max_batch_size": 1}),
    ],
)
def test_every_output_form_gives_the_exact_result(predict, options, sees):
    images = build_gray_images([90, 120, 135, 165])
    result = feint.query(feint.Classifier(predict, **options), images, eps=0.1, sees=sees, budget=30)
    assert result.labels.tolist() == [0, 0, 1, 1]
    assert result.success.tolist() == [False, True, True, False]
    assert compute_mean_logits(result.images).argmax(1).tolist() == [0, 1, 0, 1]


def test_tie_of_saturated_sigmoids_is_not_a_success():
    model = feint.Classifier(lambda x: (compute_mean_logits(x) + 40).sigmoid(), task="multiclass")
    assert not feint.query(model, build_gray_images([120]), [0], eps=0.1, budget=30).success.any()


@pytest.mark.parametrize(
    ("predict", "options", "message"),
    [
        (lambda x: (compute_mean_logits(x) + 1).sigmoid(), {}, "multi-label"),
        (compute_mean_logits, {"task": "multi-label"}, "multi-label"),
        (lambda x: F.normalize(x.flatten(1)), {}, "embedding"),
        (lambda x: (x.flatten(1), compute_mean_logits(x)), {}, "either could be the class scores"),
        (lambda x: F.batch_norm(x, None, None, training=True).flatten(1), {}, "other images in its batch"),
    ],
)
def test_ambiguous_or_unsupported_output_is_refused(predict, options, message):
    with pytest.raises(feint.InputError, match=message):
        feint.query(feint.Classifier(predict, **options), build_gray_images([90, 150]), eps=0.1)


@pytest.mark.parametrize("output", ["scores", "labels"])
@pytest.mark.parametrize("form", ["strings", "pair", "source classes"])
def test_resolving_labels_spends_no_uncounted_query(form, output):
    model, images = NoisyLinear(0, output, True), build_gray_images([120, 140])
    arguments = {
        "strings": (images, ["0", "1"]),
        "pair": ((images, ["0", "1"]),),
        "source classes": (feint.Data(images, torch.tensor([0, 1]), ["0", "1"]),),
    }
    result = feint.query(model, *arguments[form], eps=0.1, budget=4)
    assert result.labels.tolist() == [0, 1]
    assert result.queries.sum() == model.query_count
    assert result.queries.max() <= 4


def test_model_may_return_class_names(tiny_net, test_digits):
    names = [f"digit {index}" for index in range(10)]
    named = feint.Classifier(lambda x: [names[index] for index in tiny_net(x).argmax(1)], classes=names)
    labels = [names[index] for index in test_digits.labels[:3]]
    result = feint.query(named, test_digits.images[:3], labels, eps=0.4)
    assert result.success.all()
    assert torch.equal(result.labels, test_digits.labels[:3])


def test_label_only_result_can_be_scored_on_a_model_with_more_classes(tiny_net, test_digits):
    result = feint.query(lambda x: tiny_net(x).argmax(1).clamp_max(5), test_digits.images[:3], eps=0.4)
    assert len(result.classes) <= 6
    assert result.transfer_to(tiny_net)[0].images == 3


@pytest.mark.parametrize(
    ("predict", "options", "message"),
    [
        (lambda x: torch.zeros(len(x), dtype=torch.long), {"sees": "scores"}, "labels, not scores"),
        (lambda x: x.mean((1, 2, 3)), {}, "logit or a probability"),
        (lambda x: ["cat"] * len(x), {}, "classes=NAMES"),
        (lambda x: [0], {}, "1 labels for 2 images"),
        (lambda x: [-1, 0], {}, "not the index of a class"),
        (lambda x: 1 / 0, {}, "division by zero"),
        (lambda x: [0, 0], {"budget": 2}, "at least 3"),
        (lambda x: [0, 0], {"starts": torch.rand(3, 1, 4, 4)}, "one each"),
        (lambda x: [0, 0], {"surrogate": lambda x: 1 + x.flatten(1).numpy()}, "gradient"),
    ],
)
def test_bad_input_is_refused(predict, options, message):
    with pytest.raises(feint.InputError, match=message):
        feint.query(predict, torch.rand(2, 1, 4, 4), **options)


@pytest.mark.parametrize(
    ("sees", "norm", "eps"), [("label", "linf", 0.3), ("scores", "l2", 25), ("label", "l2", None)]
)
def test_photos_of_any_size_fool_the_model_as_files(sees, norm, eps, photo_model, cat, tmp_path, skip_report):
    originals = [cat, cat.resize((40, 50)).convert("L")]
    feint.query(photo_model, originals, sees=sees, norm=norm, eps=eps, budget=120 if eps else 50).save(
        tmp_path
    )
    result = feint.load(tmp_path)
    files = [tmp_path / file for file in result.files]
    assert result.success.all()
    assert (feint.classify(photo_model, files).top.indices[:, 0] != result.labels).all()
    for file, original, distance in zip(files, originals, result.distance.tolist(), strict=True):
        change = (np.asarray(Image.open(file), float) - np.asarray(original.convert("RGB"))).ravel() / 255
        assert np.linalg.norm(change, 2 if norm == "l2" else np.inf) == pytest.approx(distance, rel=1e-5)
        assert distance <= (eps or np.inf)


@pytest.mark.parametrize(
    ("shape", "kind"), [(["n", 1, 28, 28], TensorProto.FLOAT), ([4, 28, 28, 1], TensorProto.UINT8)]
)
def test_onnx_file_is_attacked_from_the_command_line(shape, kind, cli, test_digits, tmp_path, skip_report):
    means = torch.stack(
        [test_digits.images[test_digits.labels == index].mean(0).flatten() for index in range(10)]
    )
    weight = (means / means.norm(dim=1, keepdim=True)).T.contiguous().numpy()
    nodes = [
        ("Cast", ["x"], {"to": TensorProto.FLOAT}),
        ("Flatten", ["Cast"], {}),
        ("MatMul", ["Flatten", "w"], {}),
    ]
    graph = helper.make_graph(
        [helper.make_node(name, inputs, [name], **options) for name, inputs, options in nodes],
        "means",
        [helper.make_tensor_value_info("x", kind, shape)],
        [helper.make_tensor_value_info("MatMul", TensorProto.FLOAT, [shape[0], 10])],
        [numpy_helper.from_array(weight, "w")],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        tmp_path / "m.onnx",
    )
    Image.fromarray(test_digits.pixels[0, 0].numpy()).save(tmp_path / "digit.png")
    command = [
        "attack",
        tmp_path / "digit.png",
        "--model",
        tmp_path / "m.onnx",
        "--eps",
        0.4,
        "--out",
        tmp_path / "out",
    ]

    code, _, error = cli(*command)
    assert code == 2
    assert "--sees" in error
    assert "--sees" in cli(*command, "--budget", 9)[2]
    code, out, _ = cli(*command, "--sees", "scores", "--budget", 300)
    before, after = (
        np.asarray(Image.open(directory / "digit.png")).ravel() @ weight
        for directory in (tmp_path, tmp_path / "out")
    )
    assert code == 0
    assert "queries" in out
    assert before.argmax() != after.argmax()
