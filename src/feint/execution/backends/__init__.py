"""Faster equivalents of a network, which steer searches and never decide a result."""
