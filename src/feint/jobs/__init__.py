"""The lifecycle that all jobs share."""
