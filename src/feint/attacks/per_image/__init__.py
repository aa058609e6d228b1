"""Attacks with one perturbation per image."""

from feint.attacks.per_image import report as report  # registers the report builder
