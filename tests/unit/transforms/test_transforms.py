"""The built-in transformations against Pillow, a user's transforms, and attacks under both."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageChops, ImageEnhance, ImageFilter

import feint
from feint.io.pixels import convert_to_tensor
from feint.rng import create_generator
from feint.transforms.augmentation import InputDiversity, RandomFlipShift
from feint.transforms.compose import Compose, ComposeParams, parse_transform
from feint.transforms.patch_placement import PatchPlacement, parse_patch_transform
from feint.transforms.ranges import PARAM_SPECS


class RandomMirror:
    """A user's `Transform`, which records the parameters that it samples."""

    def __init__(self):
        self.sampled = []

    def sample_params(self, sample_count, generator):
        self.sampled.append(torch.rand(sample_count, generator=generator, dtype=torch.float64))
        return {"is_mirrored": self.sampled[-1] < 0.5}

    def transform_batch(self, images, params):
        return torch.where(params["is_mirrored"][:, None, None, None], images.flip(3), images)


def mirror_randomly(images):
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images)


def compute_mean_error(first, second):
    return float((first.float() - second.float()).abs().mean())


def compress_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=10)
    return Image.open(file)


def halve_image(image):
    frame = Image.new("RGB", image.size)
    frame.paste(image.resize((60, 40), Image.Resampling.BILINEAR), (30, 20))
    return frame


@pytest.mark.parametrize(
    ("name", "value", "reference"),
    [
        ("rotate", [30], lambda image: image.rotate(30, Image.Resampling.BILINEAR)),
        ("scale", [0.5], halve_image),
        ("translate", [0.1, -0.2], lambda image: image.rotate(0, translate=(12, -16))),
        ("blur", [2], lambda image: image.filter(ImageFilter.GaussianBlur(2))),
        ("brightness", [1.5], lambda image: ImageEnhance.Brightness(image).enhance(1.5)),
        ("contrast", [0.5], lambda image: ImageEnhance.Contrast(image).enhance(0.5)),
        ("gamut", [0.3], lambda image: Image.blend(image.convert("L").convert("RGB"), image, 0.3)),
        ("tone", [2], lambda image: ImageChops.multiply(image, image)),
        ("ink", [0.2], lambda image: ImageChops.screen(image, Image.new("RGB", image.size, (51,) * 3))),
        (
            "paper",
            [1, 0.8, 0.6],
            lambda image: ImageChops.multiply(image, Image.new("RGB", image.size, "#fc9")),
        ),
        ("jpeg", [10], compress_jpeg),
    ],
)
def test_both_implementations_match_a_reference(name, value, reference, cat):
    values, generator = {name: torch.tensor([value]).float()}, create_generator(0)
    original, expected = convert_to_tensor(cat), convert_to_tensor(reference(cat))
    differentiable = Compose().transform_batch(original[None] / 255, ComposeParams(values, [], generator))
    with_pillow = convert_to_tensor(Compose().transform_with_pillow(cat, generator, values))
    tolerance = compute_mean_error(expected, original) / 5
    assert compute_mean_error(255 * differentiable[0], expected) < tolerance
    assert compute_mean_error(with_pillow, expected) < tolerance


@given(
    st.sets(st.sampled_from([name for name in PARAM_SPECS if name != "noise"]), min_size=1),
    st.integers(0, 999),
)
def test_fused_transformations_match_pillow(cat, names, seed):
    cat = cat.resize((300, 200))
    transform, generator = parse_transform(",".join(names)), create_generator(seed)
    params = transform.sample_params(1, generator)
    images = (convert_to_tensor(cat)[None] / 255).requires_grad_()
    actual = transform.transform_batch(images, params)
    expected = convert_to_tensor(transform.transform_with_pillow(cat, generator, params.values))
    assert compute_mean_error(255 * actual[0].detach(), expected) < 8
    assert torch.autograd.grad(actual.sum(), images)[0].mean() > 0.3


@pytest.mark.parametrize(
    "transform",
    [
        parse_transform(["print", RandomMirror()]),
        InputDiversity(3),
        RandomFlipShift(),
        PatchPlacement(torch.full((6, 3, 5, 5), 0.5), "round", parse_patch_transform(None), copy_count=2),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_built_in_transforms_follow_the_protocol(transform):
    images = torch.rand(1, 3, 30, 40, generator=create_generator(0)).repeat(6, 1, 1, 1).requires_grad_()
    first, second = (
        transform.transform_batch(images, transform.sample_params(6, create_generator(1))) for _ in range(2)
    )
    assert isinstance(transform, feint.Transform)
    assert first.shape == images.shape
    assert torch.equal(first, second)
    assert len(first.detach().unique(dim=0)) == 6
    assert (first - 0.5).abs().max() <= 0.5 + 1e-6
    assert torch.autograd.grad(first.sum(), images)[0].flatten(1).any(1).all()


def test_preset_ranges():
    assert parse_transform("scale,rotate").ranges == {"scale": (200 / 224, 223 / 224), "rotate": (-45, 45)}
    assert parse_transform("camera").ranges == {
        "scale": (0.8, 1.2),
        "rotate": (-22.5, 22.5),
        "translate": (-0.05, 0.05),
        "blur": (0, 1),
        "brightness": (0.8, 1.2),
        "noise": (0, 0.03),
        "jpeg": (60, 95),
    }
    assert parse_transform(" Camera, rotate=10 ,") == parse_transform(["camera", {"rotate": (-10, 10)}])


def test_eot_example_survives_independent_rotations(net, test_digits):
    image, angles = test_digits.images[:1], np.random.default_rng(0).uniform(-25, 25, 60)

    def compute_survival_rate(result):
        example = Image.fromarray((result.images[0, 0] * 255).round().byte().numpy())
        rotated = [convert_to_tensor(example.rotate(angle, Image.Resampling.BILINEAR)) for angle in angles]
        return float((net(torch.stack(rotated) / 255).argmax(1) == 3).float().mean())

    robust = feint.attack(net, image, eps=0.5, target=3, survive="rotate=25")
    plain = feint.attack(net, image, eps=0.1, target=3)
    assert robust.success
    assert compute_survival_rate(robust) > 0.95
    assert compute_survival_rate(plain) < 0.6
    assert robust.score(net).rates[0].count == 300
    assert robust.scores.rate[0] > 0.95
    assert plain.score(net, survive="rotate=25").rate[0] == pytest.approx(
        compute_survival_rate(plain), abs=0.2
    )


def test_eot_example_is_adversarial_untransformed(tiny_net, test_digits):
    result = feint.attack(tiny_net, test_digits.images[:3], eps=0.4, target=3, survive="rotate=85:95")
    assert result.success.all()
    assert (tiny_net(result.images).argmax(1) == 3).all()


def test_example_that_fails_under_transformations_is_no_success(tiny_net, test_digits):
    result = feint.attack(tiny_net, test_digits.images[:1], eps=2 / 255, target=3, survive="rotate", steps=20)
    assert not result.success
    assert "does not show that the model is robust" in result.finding()


@pytest.mark.parametrize("survive", [mirror_randomly, RandomMirror(), ["brightness", RandomMirror()]])
def test_user_transform_in_attack(survive, tiny_net, test_digits):
    result = feint.attack(tiny_net, test_digits.images[:1], eps=0.5, target=3, survive=survive)
    assert result.success
    assert tiny_net(result.images.flip(3)).argmax() == 3
    assert result.score(tiny_net, views=20).rate == 1


def test_loaded_result_requires_the_user_transform_again(tiny_net, test_digits, tmp_path, monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")  # plots take most of the time
    feint.attack(tiny_net, test_digits.images[:1], eps=0.5, survive=RandomMirror(), steps=2, out=tmp_path)
    with pytest.raises(feint.InputError, match=r"RandomMirror.*pass survive= again"):
        feint.load(tmp_path).score(tiny_net)
    assert feint.load(tmp_path).score(tiny_net, survive=RandomMirror(), views=4).survive == "RandomMirror()"


@pytest.mark.parametrize("form", ["function", "Transform"])
@pytest.mark.parametrize("job", ["attack", "patch"])
def test_scoring_samples_fresh_user_parameters(job, form, tiny_net, digits):
    transform = RandomMirror()

    def sample_from_global_generator(images):
        return transform.transform_batch(images, transform.sample_params(len(images), None))

    survive = transform if form == "Transform" else sample_from_global_generator
    if job == "attack":
        result, options = feint.attack(tiny_net, digits[:1], eps=0.3, survive=survive, steps=5), {"views": 40}
    else:
        result, options = (
            feint.patch(tiny_net, digits[:20], survive=survive, steps=3),
            {"data": digits[20:60]},
        )
    optimized, transform.sampled = torch.cat(transform.sampled), []
    result.score(tiny_net, **options)
    scored = torch.cat(transform.sampled)
    assert len(scored.unique()) == len(scored) >= 40
    assert not torch.isin(scored, optimized).any()


def test_function_leaves_the_global_generator_unchanged(tiny_net, digits):
    result = feint.patch(tiny_net, digits[:8], survive=mirror_randomly, steps=1)
    state = torch.get_rng_state()
    assert torch.equal(result.apply(digits.images[:20]), result.apply(digits.images[:20]))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("method", "implementation", "message"),
    [
        ("sample_params", lambda *_: 1 / 0, "failed"),
        ("transform_batch", lambda *_: 1 / 0, "failed"),
        ("transform_batch", lambda _, images, params: images[..., 1:], "returned shape"),
        ("transform_batch", lambda _, images, params: (images, params), "returned tuple"),
        ("transform_batch", lambda _, images, params: images.detach(), "detached"),
        ("transform_batch", lambda _, images, params: images * torch.nan, "returned NaN"),
    ],
)
def test_broken_transform_is_named(method, implementation, message, tiny_net, digits):
    transform = type("Broken", (RandomMirror,), {method: implementation})()
    with pytest.raises(feint.InputError, match=rf"Broken\.{method} {message}"):
        feint.attack(tiny_net, digits[:1], eps=0.3, survive=transform)
    with pytest.raises(feint.InputError, match=rf"Broken\.{method} {message}"):
        feint.patch(tiny_net, digits[:4], survive=["blur", transform])


@pytest.mark.parametrize(
    ("survive", "message"),
    [
        (RandomMirror, "pass an instance"),
        (type("Partial", (), {"transform_batch": None})(), "Partial.*no sample_params"),
        (3, "cannot be 3"),
        ("rotate=10:5", "lower bound first"),
        ("camera=2", "takes no range"),
    ],
)
def test_invalid_survive_is_refused(survive, message):
    with pytest.raises(feint.InputError, match=message):
        parse_transform(survive)
