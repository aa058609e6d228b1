"""Square Attack and the linear optimum, against closed forms."""

import pytest
import torch
from custom_components import L1

from feint.attacks.geometry import has_standard_geometry, maximize_inner_product
from feint.attacks.square import create_proposals, run_square_attack
from feint.threat_models import L2, Linf


@pytest.mark.parametrize(
    ("threat_model", "eps", "dual_order"), [(Linf(), 0.1, 1), (L2(), 0.1, 2), (L1(), 2.0, torch.inf)]
)
def test_square_approaches_a_linear_optimum_within_its_queries(threat_model, eps, dual_order):
    torch.manual_seed(0)
    weight = torch.randn(3, 3, 2).repeat_interleave(4, 1).repeat_interleave(4, 2)
    images, query_counts = torch.full((4, 3, 12, 8), 0.5), torch.zeros(4)
    optimum, thresholds = eps * weight.flatten().norm(dual_order), torch.tensor([1.001, 1.001, 1.001, 0.3])

    def compute_margins(indices, candidates):
        query_counts.add_(indices.bincount(minlength=4))
        assert threat_model.compute_norm(candidates - 0.5).max() <= eps * (1 + 1e-5)
        return ((candidates - 0.5) * weight).flatten(1).sum(1) / optimum - thresholds[indices]

    proposals = create_proposals(threat_model, images, eps, torch.default_generator)
    margins = run_square_attack(images, compute_margins, threat_model, proposals, 1500, batch_size=12)
    assert (margins[:3] > -0.35).all()
    assert margins[3] > 0
    assert query_counts[0] == 1500
    assert query_counts[3] < 300


@pytest.mark.parametrize(
    ("threat_model", "eps", "expected"),
    [(Linf(), 0.4, [0.3, -0.4, 0.4]), (L2(), 0.54**0.5, [0.3, -0.6, 0.3]), (L1(), 1.2, [0.3, -0.8, 0.1])],
)
def test_linear_optimum_respects_the_pixel_range(threat_model, eps, expected):
    gradient, images = torch.tensor([[4.0, -2, 1], [0.7, 0.8, 0.1]]).view(2, 1, 1, 1, 3)
    actual = maximize_inner_product(threat_model, gradient, images, torch.tensor([eps]))
    torch.testing.assert_close(actual.flatten(), torch.tensor(expected), rtol=0, atol=1e-3)


def test_only_elementwise_and_euclidean_norms_have_standard_geometry():
    images = torch.zeros(1, 3, 32, 32)
    assert [has_standard_geometry(norm, images) for norm in (Linf(), L2(), L1())] == [True, True, False]
