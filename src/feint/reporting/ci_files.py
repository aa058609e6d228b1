"""A report as JUnit XML and as Markdown, for continuous integration."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from feint.reporting.components import Report
from feint.terminal import escape_controls

JUNIT_FILE, SUMMARY_FILE = "junit.xml", "summary.md"


class Check(NamedTuple):
    suite: str
    name: str
    passed: bool
    detail: str


def write_ci_files(
    directory: Path, report: Report, finding: str, notes: list[str], checks: list[Check]
) -> None:
    (directory / JUNIT_FILE).write_bytes(format_junit(checks))
    (directory / SUMMARY_FILE).write_text(format_markdown(report, finding, notes), encoding="utf-8")


def format_junit(checks: list[Check]) -> bytes:
    """Without checks there is one skipped test, since an empty report can count as an error or as a pass."""
    failure_count = sum(not check.passed for check in checks)
    counts = {
        "tests": max(1, len(checks)),
        "failures": failure_count,
        "errors": 0,
        "skipped": int(not checks),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(count) for key, count in counts.items()}, name="feint"
    )
    for check in checks:
        case = ElementTree.SubElement(
            suite, "testcase", classname=_clean(check.suite), name=_clean(check.name)
        )
        if not check.passed:
            ElementTree.SubElement(case, "failure", message=_clean(check.detail))
        ElementTree.SubElement(case, "system-out").text = _clean(check.detail)
    if not checks:
        case = ElementTree.SubElement(suite, "testcase", classname="feint", name="Gates")
        ElementTree.SubElement(case, "skipped", message="No gate was set.")
    ElementTree.indent(root)
    encoded: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return encoded


def format_markdown(report: Report, finding: str, notes: list[str]) -> str:
    """Return the gate status, finding and notes, and the tables of the sections that are `in_summary`."""
    blocks = [
        f"## {_escape(report.title)}"
        + (f": {_escape(report.gate_status.text)}" if report.gate_status else "")
    ]
    blocks += [_escape(report.remove_gate_status(finding)), *(f"> {_escape(note)}" for note in notes)]
    for section in report.sections:
        if section.in_summary and section.table and section.table.rows:
            header = section.table.header or [""] * len(section.table.rows[0])
            rows = [_format_row(header), "|" + "---|" * len(header), *map(_format_row, section.table.rows)]
            blocks += [f"### {_escape(section.title)}", "\n".join(rows)]
    return "\n\n".join(blocks) + "\n"


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_escape, cells))} |"


def _clean(text: str) -> str:
    """XML allows neither control characters nor the lone surrogates of an undecodable file name."""
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", escape_controls(" ".join(text.split())))


def _escape(text: str) -> str:
    """Escape what Markdown would read as markup, math, a link, a mention or an emoji."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#!]|:(?=\S)|(?<=www)\.", r"\\\g<0>", _clean(text))
    return escaped.replace("@", "@\u200b")  # a backslash does not prevent a mention
