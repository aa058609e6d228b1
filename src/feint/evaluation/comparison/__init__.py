"""The robustness of two models side by side."""

from feint.evaluation.comparison import report as report  # registers the report builder
