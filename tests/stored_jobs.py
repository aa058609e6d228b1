"""The calls whose interrupted checkpoints are in `stored/format-1/checkpoints`.

The run hash covers the weights, the data and every argument below, so none of them may change.
"""

from functools import partial
from pathlib import Path

from PIL import Image
from safetensors.torch import load_file
from torch import nn

import feint

CHECKPOINTS = Path(__file__).with_name("stored") / "format-1" / "checkpoints"


class StoredNetwork(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))

    def __repr__(self):
        """The run hash includes the repr, and that of torch's layers differs between torch versions."""
        return "StoredNetwork()"


def load_inputs():
    """Return the classifier and the `(images, labels)` pair of every stored run."""
    net = StoredNetwork()
    net.load_state_dict(load_file(CHECKPOINTS / "weights.safetensors"))
    preprocessing = feint.Preprocessing((6, 6), channels=1)
    model = feint.Classifier(net, mean=0.5, std=0.25, classes=["a", "b", "c"], preprocessing=preprocessing)
    data = load_file(CHECKPOINTS / "data.safetensors")
    return model.eval(), (data["images"], data["labels"])


def attack_photos(model, data, checkpoints):
    photos = [Image.fromarray(image[0].numpy()) for image in data[0]]
    return feint.attack(model, photos, data[1], eps=0.3, init="random", checkpoints=checkpoints)


# Each takes the model, the data and `checkpoints=`.
JOBS = {
    "attack": partial(feint.attack, eps=0.3, init="random"),
    "attack-photos": attack_photos,
    "audit": lambda model, data, checkpoints: feint.audit(model, data, eps=0.4, out=checkpoints),
    "universal": partial(feint.universal, eps=0.3, target=[1, None], steps=8),
    "patch": partial(feint.patch, size=3, target=1, steps=8),
    "train": partial(feint.train, steps=8),
    "harden-universal": partial(feint.harden, eps=0.05, against="universal", steps=8),
    "harden-per-image": partial(feint.harden, eps=0.05, against="per-image", steps=8),
    "harden-certified": partial(feint.harden, eps=0.05, against="certified", steps=8),
}
