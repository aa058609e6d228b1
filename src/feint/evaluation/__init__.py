"""Jobs that measure a model."""
