"""DDN, FMN and σ-zero from adversarial-library."""

import sys
from unittest.mock import MagicMock

sys.modules["visdom"] = MagicMock()  # adv_lib imports it for live plots, which are not used here
from adv_lib.attacks import ddn, fmn, sigma_zero  # noqa: E402

__all__ = ["ddn", "fmn", "sigma_zero"]
