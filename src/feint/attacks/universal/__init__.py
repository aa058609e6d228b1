"""Universal perturbations and adversarial patches."""

from feint.attacks.universal import report as report  # registers the report builder
