import os
import subprocess
import sys
import types

import pytest
from torch import nn

from feint.jobs.fingerprint import fingerprint_component
from feint.training.record import RECORD_ATTRIBUTE

SOURCE = """
import dataclasses, enum, functools, logging, re, threading
import numpy as np
import torch

SCALE = 2

class Mode(enum.Enum):
    FAST = "fast"
    SLOW = "slow"

@functools.cache
def compute_offset():
    return 10

def create_loss(weight):
    @torch.no_grad()
    def loss(outputs, power=3):
        return [SCALE * weight * output**power for output in outputs] if outputs else loss([0])
    return loss

class Base:
    @staticmethod
    def reduce(values):
        return max(values)

    @property
    def bias(self):
        return compute_offset()

@dataclasses.dataclass(frozen=True)
class Component(Base):
    loss: object
    state: dict = dataclasses.field(default_factory=dict)

    def __call__(self, outputs):
        return self.reduce(self.loss(outputs)) + self.bias if "a" in {"a", "b", "c"} else None

layer = torch.nn.Linear(1, 1)
for parameter in layer.parameters():
    torch.nn.init.constant_(parameter, 0.25)
state = {
    "tensor": torch.tensor([4.0]), "array": np.array([5.0]), "names": {"x", "y", "z"}, "layer": layer,
    "mode": Mode.FAST, "pattern": re.compile("p+"), "function": torch.sin, "dtype": torch.float16,
    "partial": functools.partial(pow, 6), "lock": threading.Lock(), "logger": logging.getLogger("loss"),
    "object": object(), "ufunc": np.tanh,
    "named partial": functools.update_wrapper(functools.partial(round, ndigits=7), round),
}
create_loss.temperature = 8
state["function with an attribute"] = create_loss
component = Component(create_loss(0.5), state)
"""


def fingerprint_source(source):
    namespace = {"__name__": __name__}
    exec(source, namespace)
    return fingerprint_component(namespace["component"])


def test_fingerprint_is_the_same_in_another_process():
    program = "import test_fingerprint as tests; print(tests.fingerprint_source(tests.SOURCE).hex())"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    actual = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert actual.strip() == fingerprint_source(SOURCE).hex()


def test_fingerprint_ignores_comments_line_numbers_and_earlier_calls():
    edited = "# A comment.\n" + SOURCE + "component([1.0]); import copy; copy.copy(component)"
    assert fingerprint_source(edited) == fingerprint_source(SOURCE)


def test_fingerprint_covers_a_constant_in_another_module_of_the_user():
    config = types.ModuleType("config")
    config.__file__ = "config.py"
    function, fingerprints = eval("lambda outputs: config.WEIGHT * outputs", {"config": config}), set()
    for weight in (1, 2, 1):
        config.WEIGHT = weight
        fingerprints.add(fingerprint_component(function))
    assert len(fingerprints) == 2


def test_fingerprint_ignores_the_training_record():
    network = nn.Linear(1, 1)
    expected = fingerprint_component(network)
    setattr(network, RECORD_ATTRIBUTE, {"seconds": 1.5})
    assert fingerprint_component(network) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "SCALE = 3"),
        ("return 10", "return 11"),
        ("power=3", "power=2"),
        ("SCALE * weight", "SCALE + weight"),
        ("create_loss(0.5)", "create_loss(0.6)"),
        ("max(values)", "min(values)"),
        ("+ self.bias", "- self.bias"),
        ("[4.0]", "[4.5]"),
        ("[5.0]", "[5.5]"),
        ('"z"', '"w"'),
        ("0.25", "0.75"),
        ("Mode.FAST", "Mode.SLOW"),
        ("p+", "q+"),
        ("torch.sin", "torch.cos"),
        ("np.tanh", "np.sinh"),
        ("float16", "float32"),
        ("pow, 6", "pow, 7"),
        ("ndigits=7", "ndigits=8"),
        ("temperature = 8", "temperature = 9"),
    ],
)
def test_fingerprint_changes_with_code_or_values(old, new):
    assert fingerprint_source(SOURCE.replace(old, new)) != fingerprint_source(SOURCE)
