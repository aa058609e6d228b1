"""Clean accuracy."""

from feint.evaluation.accuracy import report as report  # registers the report builder
