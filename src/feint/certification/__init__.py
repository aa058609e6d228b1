"""Sound bounds on a network's outputs, and certified accuracy."""

from feint.certification import report as report  # registers the report builder
