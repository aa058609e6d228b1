"""The outcomes of an audit's gates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GateOutcome:
    """One condition of an audit. The field names are stored keys.

    Attributes:
        name: What was checked.
        passed: Whether it holds.
        value: The measured accuracy, or its change from the baseline.
        threshold: The lowest `value` that passes.
        detail: The value with its 95% interval, and the requirement.
    """

    name: str
    passed: bool
    value: float
    threshold: float
    detail: str


def have_passed(gates: list[GateOutcome]) -> bool | None:
    return all(gate.passed for gate in gates) if gates else None


def describe_gate_status(gates: list[GateOutcome]) -> str:
    """Return "Passed" or "Failed" with the counts, or that there is no gate."""
    if not gates:
        return "No gate was set"
    failed_count, noun = sum(not gate.passed for gate in gates), "gate" if len(gates) == 1 else "gates"
    if failed_count:
        return f"Failed {failed_count} of {len(gates)} {noun}"
    return f"Passed {len(gates)} of {len(gates)} {noun}"
