"""Timing, tables, data and networks."""
