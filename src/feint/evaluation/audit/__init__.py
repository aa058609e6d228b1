"""Robust accuracy from a schedule of attacks."""

from feint.evaluation.audit import comparison_report as comparison_report
from feint.evaluation.audit import report as report  # registers the report builder
