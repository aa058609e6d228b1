"""The top classes of each image."""

from feint.evaluation.classification import report as report  # registers the report builder
