"""Rendering of reports: HTML, plots and PDF."""
