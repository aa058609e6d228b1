"""Standard, adversarial and certified training."""
