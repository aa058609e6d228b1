"""The benchmarks' networks. `--model` can load this file, so it imports no baseline."""

import timm
import torch
from safetensors.torch import load_file
from torch import nn

import feint

MOBILENET = "timm/mobilenetv2_100.ra_in1k"
RESNET = "timm/resnet18.a1_in1k"


def load_frozen_model(name):
    """The baselines get frozen weights, so that they spend no time on weight gradients."""
    return feint.load_model(name).requires_grad_(False)


def load_small_cnn(weights, train):
    net = feint.load_model("small-cnn", weights=weights).net
    return net if weights else feint.train(net, train, steps=1000, seed=7)


def build_digit_transformer():
    return timm.models.VisionTransformer(28, 7, 1, 10, embed_dim=64, depth=3, num_heads=4, mlp_ratio=2)


def build_strided_cnn():
    """About small-cnn's arithmetic, with more weights. With BatchNorm, it is robust in far fewer steps."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, 1, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 32, 4, 2, 1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, 2, 1),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 256),
        nn.BatchNorm1d(256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


def load_trades_cnn(weights):
    """The published MNIST model of Zhang et al. 2019."""
    net = nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(1024, 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, 10),
    )
    net.load_state_dict(load_file(weights))
    return net.eval()


def load_cnn_a(weights):
    """CNN-A-Adv of Dathathri et al. 2020, a CIFAR-10 model that was trained with PGD at 2/255."""
    net = nn.Sequential(
        nn.Conv2d(3, 16, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2048, 100),
        nn.ReLU(),
        nn.Linear(100, 10),
    )
    net.load_state_dict(load_file(weights))
    mean, std = torch.tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]) / 255
    return feint.Classifier(net.eval(), mean=mean, std=std)


class ResidualBlock(nn.Module):
    def __init__(self, input_width, stride):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(input_width, 16, 3, stride, 1), nn.Conv2d(16, 16, 3, 1, 1)
        self.shortcut = nn.Sequential(*([nn.Conv2d(input_width, 16, 1, stride)] if stride > 1 else []))

    def forward(self, x):
        return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()


def load_resnet_2b(weights):
    """ResNet-2B of α,β-CROWN's authors, a CIFAR-10 model that was trained with PGD at 2/255."""
    net = nn.Sequential()
    net.conv1, net.relu1 = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU()
    net.layer1, net.flatten = nn.Sequential(ResidualBlock(8, 2), ResidualBlock(16, 1)), nn.Flatten()
    net.linear1, net.relu2, net.linear2 = nn.Linear(1024, 100), nn.ReLU(), nn.Linear(100, 10)
    net.load_state_dict(load_file(weights))
    return feint.Classifier(net.eval(), mean=(0.4914, 0.4822, 0.4465), std=(0.2471, 0.2435, 0.2616))
