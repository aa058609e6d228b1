import math

import pytest

from feint.metrics import Rate, format_percent


def test_interval_matches_newcombes_worked_example():
    assert Rate(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Rate(0, 20).interval == pytest.approx((0, 0.1611), abs=1e-4)
    assert math.isnan(Rate(0, 0))


def test_percentage_is_never_rounded_to_0_or_100():
    assert list(map(format_percent, (0, 1e-6, 0.99999, 1))) == ["0.0%", "0.1%", "99.9%", "100.0%"]
