from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import feint
from feint.reporting import components, page

STORED = Path(__file__).parents[2].joinpath("stored") / "format-1"


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    monkeypatch.setattr(page, "_encode_plot", lambda _: ("", 1))


def build_linear_model(class_count, *activations):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), *activations, nn.Linear(4, class_count))


@pytest.mark.parametrize("job", ["classify", "certify", "attack"])
def test_report_size_does_not_grow_with_images_and_classes(job, monkeypatch):
    monkeypatch.setattr(components, "MAX_TABLE_ROWS", 10)
    sizes = []
    for count in (20, 400):
        model, images, labels = build_linear_model(count), torch.rand(count, 1, 2, 2), torch.arange(count)
        if job == "classify":
            result = feint.classify(model, images)
        elif job == "certify":
            result = feint.certify(model, (images, labels), eps=0.1)
        else:
            result = feint.attack(model, images, labels, eps=0.1, steps=1)
        html = page.render(result)
        sizes.append(len(html))
        assert f"The first 10 of {count * (5 if job == 'classify' else 1):,} rows" in html
    assert sizes[1] < 1.1 * sizes[0]


def test_audit_without_proofs_shows_no_certified_rate():
    model, images = build_linear_model(2, nn.GELU()), torch.rand(8, 1, 2, 2)
    result = feint.audit(model, (images, model(images).argmax(1)), eps=[0.01, 0.02])
    report = components.build_report(result)
    tables = {section.name: section.table for section in report.sections}
    assert report.headlines[-1] == components.Headline(
        "Certified accuracy", "n/a", "Certification was not attempted."
    )
    assert result.certification_skip_reason in result.finding()
    assert [row[-1] for row in tables["curve"].rows] == ["not attempted"] * 2
    assert "Certified" not in tables["classes"].header
    assert [line.get_label() for line in result.plot("curve").axes[0].lines] == ["Robust"]


def test_class_table_has_the_rates_of_each_class():
    outcomes = torch.tensor([True, False, True, True])
    result = replace(
        feint.load(STORED / "certify"),
        labels=torch.tensor([0, 0, 0, 1]),
        correct=outcomes,
        certified=~outcomes,
    )
    rows = components.build_report(result).sections[0].table.rows
    assert [[cell.split()[0] for cell in row[1:]] for row in rows] == [
        ["1", "100.0%", "0.0%"],
        ["3", "66.7%", "33.3%"],
    ]


@pytest.mark.parametrize(
    ("against", "expected_lead"),
    [
        ("per-image", "robust accuracy"),
        (None, "robust accuracy"),
        ("universal", "universal"),
        ("certified", "certified"),
    ],
)
def test_comparison_leads_with_the_training_threat_model(against, expected_lead):
    result = feint.load(STORED / "compare")
    result.settings["training: against"] = against
    result.before = replace(result.before, robust=torch.zeros(8, dtype=torch.bool), certified=None)
    result.after = replace(result.after, robust=torch.arange(8) < 5, certified=torch.arange(20) < 4)
    assert expected_lead in result.finding().split("%")[0]
    assert "8 images) goes from 0.0% to 62.5%" in result.finding()
    assert expected_lead in components.build_report(result).headlines[0].label.lower()


def test_score_keeps_its_finding_after_another_score():
    model, images = build_linear_model(3), torch.rand(40, 1, 2, 2)
    noise = feint.universal(model, images[:10], eps=0.3, steps=1)
    score = noise.score(model, images[10:20])
    noise.score(model, images[20:])
    noise.add_notes(["A note."])
    assert "10 held-out images" in score.finding()
    assert "A note." in score.notes


def build_threshold_model():
    """It predicts class 1 if the first pixel is above 0.5."""
    model = build_linear_model(2)
    model[1].weight.data, model[1].bias.data = (
        torch.tensor([[0.0] * 4, [20, 0, 0, 0]]),
        torch.tensor([10.0, 0]),
    )
    return model


def get_table_column(result, title):
    table = next(
        section.table for section in components.build_report(result).sections if section.name == "images"
    )
    return [row[table.header.index(title)] for row in table.rows]


def test_attack_report_has_per_image_eps_and_mask(tmp_path):
    images, mask = torch.full((3, 1, 2, 2), 0.4), torch.tensor([[True, False], [False, False]])
    eps = torch.tensor([0.05, 0.2, 0.2])
    feint.attack(build_threshold_model(), images, [0, 0, 1], eps=eps, mask=mask, steps=5, out=tmp_path)
    result = feint.load(tmp_path)
    assert result.finding().startswith(
        "Within per-image budgets of up to ±0.2 per pixel, inside the mask, the model misclassifies 1 of 2 "
        "perturbed images. Without a perturbation, the model misclassifies 1 more."
    )
    assert get_table_column(result, "Outcome") == ["failure", "success", "already adversarial"]
    assert get_table_column(result, "eps") == ["0.05", "0.2", "0.2"]


def test_verification_report_names_the_cause_of_each_rejection():
    images = torch.full((4, 1, 2, 2), 0.4)
    examples = images + torch.tensor([0.15, 0.3, torch.nan, 0.05]).view(-1, 1, 1, 1)
    result = feint.verify_examples(build_threshold_model(), images, examples, [0] * 4, eps=0.2)
    assert "misclassifies 1 of 4 supplied examples" in result.finding()
    assert get_table_column(result, "Outcome") == ["success", "beyond eps", "outside [0, 1]", "failure"]


class CloseLogits:
    def compute_margin(self, outputs):
        return 1 - (outputs[:, 0] - outputs[:, 1])

    def __getitem__(self, indices):
        return self


def test_custom_criterion_is_not_reported_as_misclassification(tmp_path):
    model, images = (
        build_threshold_model(),
        torch.tensor([102, 122]).view(2, 1, 1, 1).expand(2, 1, 2, 2) / 255,
    )
    feint.attack(model, images, eps=0.08, criterion=CloseLogits(), steps=5, out=tmp_path)
    result = feint.load(tmp_path)
    assert "the criterion CloseLogits is met for 1 of 1 perturbed images" in result.finding()
    assert get_table_column(result, "Outcome") == ["success", "already adversarial"]
    for measure in (result.score, result.transfer_to):
        with pytest.raises(feint.InputError, match="criterion=CloseLogits"):
            measure(model)
