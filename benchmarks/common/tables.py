"""Markdown tables from the JSON record of a suite, with one quantity per cell."""

import math
from collections import defaultdict
from statistics import median


def format_tables(record):
    """Each value is the median over the repeats. Speedups compare runs of the same repeat."""
    tables = defaultdict(list)
    for sample in record["samples"]:
        tables[sample["table"]].append(sample)
    environment = ", ".join(f"{name} {value}" for name, value in record["environment"].items())
    return "\n\n".join([environment, *(_format_table(title, samples) for title, samples in tables.items())])


def _format_table(title, samples):
    columns_by_method = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        values = {name: math.inf if value is None else value for name, value in sample["values"].items()}
        baselines = [other for other in samples if other["is_baseline"] and other["seed"] == sample["seed"]]
        if baselines and "Seconds" in values:
            values["Speedup"] = min(other["values"]["Seconds"] for other in baselines) / values["Seconds"]
        for name, value in values.items():
            columns_by_method[sample["method"]][name].append(value)

    rows = {}
    for method, columns in columns_by_method.items():
        rows[method] = {name: median(values) for name, values in columns.items()}
        if len(seconds := columns.get("Seconds", [])) > 1:
            rows[method] |= {"Fastest run": min(seconds), "Slowest run": max(seconds)}
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    lines = [["Method", *names], ["---"] * (1 + len(names))]
    lines += [[method, *(_format_value(row.get(name)) for name in names)] for method, row in rows.items()]
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines)])


def _format_value(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
