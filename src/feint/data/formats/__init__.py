"""The readers behind `load_data`: one module per storage format, and one rule for splits."""
