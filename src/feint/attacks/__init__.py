"""Searches for inputs that fool a model."""
