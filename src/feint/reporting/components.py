"""The components of a report, and the registry of report builders."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from functools import singledispatch
from itertools import islice
from typing import TYPE_CHECKING

from feint.metrics import Rate, format_percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_TABLE_ROWS = 2000


class Table:
    """The first `MAX_TABLE_ROWS` of `rows`, which may be a generator that would yield `row_count` rows."""

    def __init__(self, header: list[str], rows: Iterable[list[str]], row_count: int = 0) -> None:
        self.header = header
        self.rows = list(islice(rows, MAX_TABLE_ROWS))
        self.row_count = len(rows) if isinstance(rows, Sized) else row_count


@dataclass(frozen=True)
class Section:
    name: str  # the argument of `result.plot`
    title: str
    text: str
    plot: Callable[[], Figure] | None = None
    table: Table | None = None
    in_summary: bool = False  # whether the Markdown summary has its table


@dataclass(frozen=True)
class Headline:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class GateStatus:
    passed: bool | None  # None if nothing was required
    text: str


@dataclass(frozen=True)
class Report:
    title: str
    headlines: list[Headline] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    gate_status: GateStatus | None = None
    first_plot: str = ""  # the default of `result.plot`, if the page starts with another

    def remove_gate_status(self, finding: str) -> str:
        """Return `finding` without its first sentence, if that repeats the gate status."""
        return finding.removeprefix(f"{self.gate_status.text}. ") if self.gate_status else finding


@singledispatch
def build_report(result: object) -> Report:
    """Build the report of a result.

    Each feature's `report` module decorates its builder with `@build_report.register(ItsResult)`, and the
    feature's `__init__` imports that module.
    """
    raise NotImplementedError(f"No report builder is registered for {type(result).__name__}.")


def format_interval(rate: Rate) -> str:
    low, high = rate.interval
    return f"{low:.1%}–{high:.1%}" if rate.count else ""


def build_rate_headline(label: str, rate: Rate) -> Headline:
    return Headline(
        label, format_percent(rate), f"{rate.hits:,} of {rate.count:,}\n95% interval {format_interval(rate)}"
    )


def format_rate(rate: Rate) -> str:
    return f"{format_percent(rate)} ({format_interval(rate)})" if rate.count else "n/a"
