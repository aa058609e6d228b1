"""Running a model: its verified profile, its evaluator and the backends for gradients."""
