"""Progress on stderr: a bar in terminals and notebooks, and one line per long phase in logs."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from feint.distributed import get_rank
from feint.terminal import escape_controls, print_line

ProgressCallback = Callable[[float], None]

LOG_AFTER_SECONDS = 10
LONG_RUN_SECONDS = 3 * 3600
MIN_ESTIMATE_SECONDS = 30  # before the rate so far is extrapolated for the warning


@contextmanager
def track_progress(
    description: str, total: float, show: bool, seconds: float = 0.0
) -> Iterator[ProgressCallback]:
    """Report the progress of one phase.

    Args:
        description: The name of the phase.
        total: The amount of work.
        show: Whether to report progress. The warning about a run of many hours is always given.
        seconds: The expected duration, if it is known beforehand.

    Yields:
        A function that takes how much of `total` is done.
    """
    console, description = Console(stderr=True), escape_controls(description)
    enabled = show and get_rank() == 0
    has_bar = enabled and (console.is_terminal or console.is_jupyter)
    log_pending, started = enabled and not has_bar, time.monotonic()
    warned, first_update = _warn_if_long(description, seconds), None

    def report_progress(done: float) -> None:
        nonlocal warned, first_update, log_pending
        bar.update(task, completed=done)
        now = time.monotonic()
        first_update = first_update or (now, done)  # a resumed run does not begin at zero
        elapsed, gained = now - first_update[0], done - first_update[1]
        if not warned and elapsed > MIN_ESTIMATE_SECONDS and gained > 0:
            warned = _warn_if_long(description, elapsed / gained * (total - done))
        if log_pending and now - started > LOG_AFTER_SECONDS:
            log_pending = False
            fraction = done / total if total else 1.0
            print_line(f"feint: {description}: {fraction:.0%} done after {now - started:.0f} s.", sys.stderr)

    with Progress(console=console, transient=True, redirect_stdout=False, disable=not has_bar) as bar:
        task = bar.add_task(escape(description), total=total)
        yield report_progress


def _warn_if_long(description: str, seconds: float) -> bool:
    if (is_long := seconds > LONG_RUN_SECONDS) and get_rank() == 0:
        hours = seconds / 3600
        duration = f"{hours:.0f} hours" if hours < 48 else f"{hours / 24:,.0f} days"
        warnings.warn(f"{description} will take roughly {duration} on this machine.", stacklevel=2)
    return is_long
