"""Which of 30 architectures from three libraries get the tuned backend, and what a gradient then costs.

The weights are random, so it needs no network. Times exclude set-up, which has its own column.
"""

import time
from functools import partial

import timm
import torch
import torchvision
import transformers
from torch import nn
from torchvision.transforms import Normalize

from benchmarks.common.measurement import time_call
from feint.execution.evaluator import open_evaluator
from feint.models.outputs import select_scores

IMAGE_COUNT = 4
TORCHVISION_NAMES = (
    *("alexnet", "densenet121", "efficientnet_b0", "googlenet", "maxvit_t", "regnet_y_400mf"),
    *("shufflenet_v2_x1_0", "squeezenet1_1", "swin_t", "vit_b_32"),
)
TIMM_NAMES = (
    *("convnext_atto", "deit_tiny_distilled_patch16_224", "ghostnet_100", "levit_128s", "mixer_s32_224"),
    *("mobilevit_xxs", "nf_regnet_b0", "resnest14d", "tf_efficientnetv2_b0", "xcit_nano_12_p16_224"),
)
TRANSFORMERS_SIZES = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
TRANSFORMERS_CONFIGS = {
    "beit": TRANSFORMERS_SIZES | {"use_relative_position_bias": True},
    "bit": {"depths": [1, 1, 1, 1]},
    "convnextv2": {"depths": [1, 1, 3, 1]},
    "cvt": {},
    "dinov2": TRANSFORMERS_SIZES,
    "mobilenet_v2": {},
    "poolformer": {},
    "resnet": {"depths": [1, 1, 1, 1]},
    "swinv2": {"depths": [2, 2, 2, 2]},
    "vit": TRANSFORMERS_SIZES,
}


def build_transformers_model(name):
    config = transformers.AutoConfig.for_model(name, num_labels=10, **TRANSFORMERS_CONFIGS[name])
    return transformers.AutoModelForImageClassification.from_config(config)


BUILDERS = {
    **{f"torchvision {name}": partial(torchvision.models.get_model, name) for name in TORCHVISION_NAMES},
    **{f"timm {name}": partial(timm.create_model, name) for name in TIMM_NAMES},
    **{f"Transformers {name}": partial(build_transformers_model, name) for name in TRANSFORMERS_CONFIGS},
}


def build_model(name, images):
    """BatchNorm gets the statistics of `images`, or the activations of a deep random network would vanish."""
    model = nn.Sequential(Normalize([0.45] * 3, [0.25] * 3), BUILDERS[name]()).requires_grad_(False).eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
        elif isinstance(layer, nn.Linear) and not layer.weight.any():
            nn.init.normal_(layer.weight, std=0.02)
    model(images)
    return model.eval()


def measure_model(name):
    images = torch.rand(IMAGE_COUNT, 3, 224, 224)
    model = build_model(name, images)

    def compute_plain_gradient():
        inputs = images.clone().requires_grad_()
        return torch.autograd.grad(select_scores(model(inputs))[:, 0].sum(), inputs)[0]

    plain = [time_call(compute_plain_gradient) for _ in range(2)][-1]
    start_time = time.perf_counter()
    with open_evaluator(model, images) as evaluator:
        evaluator.prepare_gradients()
        values = {"Set-up seconds": time.perf_counter() - start_time}
        compute_gradient = partial(evaluator.compute_input_gradient, images, lambda logits, _: logits[:, 0])
        tuned = [time_call(compute_gradient) for _ in range(2)][-1]
    values["Gradient error"] = float((tuned.output[1] - plain.output).norm() / plain.output.norm())
    yield tuned.build_row(name, f"feint, {evaluator.backend.description}", values)
    yield plain.build_row(name, "Autograd", {}, is_baseline=True)


def add_arguments(parser):
    parser.add_argument("--only", nargs="+", choices=BUILDERS, default=list(BUILDERS))


def run_suite(options):
    for name in options.only:
        yield from measure_model(name)
