import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import feint


@pytest.fixture(scope="module")
def vit_directory(tmp_path_factory):
    """A ViT whose position embedding fixes its input at 160×160."""
    directory = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    save_for_hf(timm.create_model("test_vit2", num_classes=5), directory, safe_serialization=True)
    return directory


@pytest.mark.parametrize("size", [(48, 48), (32, 64), (160, 160)])
def test_fine_tuned_vit_needs_no_code_and_round_trips(size, vit_directory, cli, tmp_path):
    net = timm.create_model("test_vit2", num_classes=3, img_size=size).eval()
    torch.save(net.state_dict(), tmp_path / "tuned.pt")
    Image.new("RGB", (90, 70), (51, 102, 204)).save(tmp_path / "image.png")
    pixels = torch.tensor([0.2, 0.4, 0.8]).view(1, 3, 1, 1).expand(1, 3, *size)
    expected = net((pixels - 0.25) / 0.5)

    source = "--model", vit_directory, "--weights", tmp_path / "tuned.pt"
    options = "--size", f"{size[0]}x{size[1]}", "--classes", "a,b,c", "--mean", 0.25, "--std", 0.5
    code, _, error = cli("classify", tmp_path / "image.png", *source, *options, "--out", tmp_path / "out")
    assert code == 0, error
    result = feint.load(tmp_path / "out")
    assert result.classes == ["a", "b", "c"]
    torch.testing.assert_close(result.top.probabilities, expected.softmax(1).sort(descending=True).values)

    model = feint.load_model(vit_directory)
    feint.configure_model(model, weights=tmp_path / "tuned.pt", size=size, mean=0.25, std=0.5)
    feint.save_model(model, tmp_path / "saved")
    torch.testing.assert_close(feint.load_model(tmp_path / "saved")(pixels), expected)


@pytest.mark.parametrize("has_weights", [False, True])
def test_size_resamples_a_position_embedding_of_the_source_size(has_weights, vit_directory):
    weights = vit_directory / "model.safetensors" if has_weights else None
    model = feint.configure_model(feint.load_model(vit_directory), weights=weights, size=48)
    expected = timm.create_model(f"local-dir:{vit_directory}", pretrained=True, img_size=48).eval()
    images = torch.rand(2, 3, 48, 48)
    torch.testing.assert_close(model.net(images), expected(images))


def test_vit_with_a_dynamic_input_size_loads_weights_of_another_size(tmp_path):
    save_for_hf(timm.create_model("test_vit"), tmp_path / "source", safe_serialization=True)
    net, images = timm.create_model("test_vit", img_size=48).eval(), torch.rand(2, 3, 48, 48)
    torch.save(net.state_dict(), tmp_path / "tuned.pt")
    model = feint.configure_model(
        feint.load_model(tmp_path / "source"), weights=tmp_path / "tuned.pt", size=48
    )
    torch.testing.assert_close(model.net(images), net(images))


@pytest.mark.parametrize(("size", "message"), [(64, "pos_embed"), (None, "pass size")])
def test_weights_of_a_third_size_are_refused(size, message, vit_directory, tmp_path):
    torch.save(timm.create_model("test_vit2", img_size=48).state_dict(), tmp_path / "tuned.pt")
    with pytest.raises(feint.InputError, match=message):
        feint.configure_model(feint.load_model(vit_directory), weights=tmp_path / "tuned.pt", size=size)
