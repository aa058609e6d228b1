"""One module per suite, with `add_arguments(parser)` and `run_suite(options)`, which yields rows."""
