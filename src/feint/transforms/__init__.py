"""Random image transformations."""
