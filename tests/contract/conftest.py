import pytest


@pytest.fixture
def pair(digits):
    return digits.images[:6], digits.labels[:6]
