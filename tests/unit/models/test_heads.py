import pytest
import torch

import feint
from feint.models.architectures import match_head_to_weights
from feint.models.pretrained import build_untrained


@pytest.mark.parametrize(("library", "name"), [("timm", "test_resnet"), ("torchvision", "squeezenet1_1")])
@pytest.mark.parametrize(("class_count", "expected_classes"), [(3, None), (2, ["a", "b"])])
def test_head_follows_the_checkpoint(library, name, class_count, expected_classes):
    def describe(count):
        return {"library": library, "name": name, "arguments": {"num_classes": count}}

    model = feint.Classifier(build_untrained(describe(2)), classes=["a", "b"])
    model.architecture = describe(2)
    state = build_untrained(describe(class_count)).state_dict()
    match_head_to_weights(model, {f"state_dict/module.{key}": value for key, value in state.items()})
    model.net.load_state_dict(state)
    assert model.eval()(torch.rand(1, 3, 32, 32)).shape == (1, class_count)
    assert model.classes == expected_classes
    assert model.architecture == describe(class_count)
