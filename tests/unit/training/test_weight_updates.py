"""Muon against the singular value decomposition, and the weight average against torch's."""

import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from feint.training.muon import BLOCK_SIZE, orthogonalize
from feint.training.weight_updates import OptimizerConfig, WeightAverage, WeightOptimizer


@given(st.integers(1, 150), st.integers(1, 40), st.integers(-8, 8), st.booleans())
def test_orthogonalization_keeps_singular_vectors_and_equalizes_values(rows, channels, exponent, is_last):
    tensor = 10.0**exponent * torch.randn(rows, channels, 3, 3, generator=torch.Generator().manual_seed(0))
    tensor = tensor.to(memory_format=torch.channels_last if is_last else torch.contiguous_format)
    actual, zeros = orthogonalize([tensor, torch.zeros(3, 4)])
    assert not zeros.any()
    matrices = [x.flatten(1) if rows <= 9 * channels else x.flatten(1).T for x in (tensor, actual)]
    for block, output in zip(*(matrix.split(BLOCK_SIZE) for matrix in matrices), strict=True):
        left, values, right = torch.linalg.svd(block, full_matrices=False)
        core = left.T @ output @ right.T / block.shape[1] ** 0.5
        torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=0.02)
        assert ((core.diag()[values > 0.003 * values.norm()] - 0.95).abs() < 0.3).all()


def test_weight_average_equals_torchs_and_leaves_the_live_weights():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    average = WeightAverage(model, 0.5)
    expected = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    expected.update_parameters(model)
    for _ in range(4):
        model(torch.randn(5, 3))
        model[0].weight.data += 1
        average.update_average(0.1)
        expected.update_parameters(model)
    live = copy.deepcopy(model.state_dict())
    with average.use_average():
        torch.testing.assert_close(model[0].weight, expected.module[0].weight)
        torch.testing.assert_close(model[1].running_var, expected.module[1].running_var)
    torch.testing.assert_close(model.state_dict(), live, rtol=0, atol=0)


def test_input_sparsity_leaves_each_filter_its_largest_weight():
    model = nn.Sequential(nn.Conv2d(1, 4, 3))
    weight = model[0].weight
    expected = weight.detach() * (weight.abs() == weight.abs().amax((1, 2, 3), keepdim=True))
    optimizer = WeightOptimizer(model, OptimizerConfig("muon", input_sparsity=0.2))
    for _ in range(30):
        optimizer.update_weights(0 * weight.sum(), 0.01)
    assert torch.equal(weight, expected)
