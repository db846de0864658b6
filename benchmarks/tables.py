"""The Markdown tables of docs/benchmarks.md, from the records that `suite.py --output` writes.

python benchmarks/tables.py runs.jsonl [PAGE.md]

With a page, print that with each line `TABLE name` replaced by the table of that name.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

type Record = dict[str, Any]
#: The first row is the header.
type Rows = Iterator[Sequence[Any]]

# A converged run is wrong if its error exceeds this many times the tolerance.
MAX_STANDARD_ERRORS = 4


def format_row(*values: Any) -> str:
    return "| " + " | ".join(str(value).replace("|", r"\|") for value in values) + " |"


def format_header(*titles: str) -> str:
    return f"{format_row(*titles)}\n{'|---' * len(titles)}|"


def get_status(record: Record) -> str:
    """Return "failed", "timed out", "not converged", "wrong" or "right"."""
    if "failure" in record:
        return "failed"
    if not record.get("is_converged"):
        return "timed out" if record["seconds"] >= record["timeout"] else "not converged"
    is_accurate = record.get("error", 0.0) <= MAX_STANDARD_ERRORS * record["tolerance"]
    return "right" if is_accurate else "wrong"


def format_seconds(record: Record) -> str:
    match get_status(record):
        case "failed":
            return "failed"
        case "timed out":
            return f"over {record['timeout']:g}"
        case "right":
            return f"{record['seconds']:.1f}"
        case status:
            return f"{record['seconds']:.1f}, {status}"


def format_error(record: Record) -> str:
    if (error := record.get("error")) is None:
        return ""
    return f"{error:.3f}" if record["tolerance"] >= 0.005 else f"{error:.1g}"


def format_field(record: Record, key: str, format_spec: str) -> str:
    return "" if record.get(key) is None else format(record[key], format_spec)


def format_ratio(peer: Record, upix: Record) -> str:
    """Return the peer's time over UPIX's, if both are right or only the peer timed out."""
    if get_status(upix) != "right" or get_status(peer) not in ("right", "timed out"):
        return ""
    prefix = "over " if get_status(peer) == "timed out" else ""
    return f"{prefix}{peer['seconds'] / upix['seconds']:.1f}"


def group_records(records: Iterable[Record], *keys: str) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record[key] for key in keys)].append(record)
    return list(groups.values())


def select_median_runs(records: Iterable[Record]) -> Iterator[Record]:
    """Yield each system's run of median time over the seeds. A rerun replaces its earlier run."""
    for runs in group_records(records, "group", "case", "scale", "system"):
        latest = {run["seed"]: run for run in runs}.values()
        yield sorted(latest, key=lambda run: run.get("seconds", float("inf")))[len(latest) // 2]


def tabulate_peers(records: Sequence[Record]) -> Rows:
    yield "Case", "Tolerance", "System", "Seconds", "Error", "Ratio"
    for runs in group_records(records, "case"):
        baseline = next((run for run in runs if run["kind"] != "peers"), None)
        for index, run in enumerate(runs):
            is_peer = run["kind"] == "peers"
            case = ("", "") if index else (f"`{run['case']}`, {run['size']}", run["tolerance"])
            system = run["system"] if is_peer else f"**UPIX** {run['system']}"
            ratio = format_ratio(run, baseline) if is_peer and baseline else ""
            yield *case, system, format_seconds(run), format_error(run), ratio


def tabulate_calls(records: Sequence[Record]) -> Rows:
    yield "Case", "System", "Calls", "log Z"
    for run in records:
        if run.get("call_count") and get_status(run) in ("right", "wrong"):
            system = run["system"] if run["kind"] == "peers" else "**UPIX**"
            yield f"`{run['case']}`", system, f"{run['call_count']:,}", f"{run['log_evidence']:.2f}"


def tabulate_workloads(records: Sequence[Record]) -> Rows:
    yield "Workload", "Interface", "Seconds", "MB", "Error or score"
    for runs in group_records(records, "case", "scale"):
        for index, run in enumerate(runs):
            case = "" if index else f"`{run['case']}`, {run['size']}"
            megabytes, score = format_field(run, "megabytes", ",.0f"), run.get("score", "")
            yield case, run["system"], format_seconds(run), megabytes, format_error(run) or score


def format_scales(runs: Sequence[Record]) -> Iterator[str]:
    """Yield the seconds and the error at scale 1 and at scale 10, then the MB at scale 10."""
    by_scale = {run["scale"]: run for run in runs}
    for run in map(by_scale.get, (1, 10)):
        yield from (format_seconds(run), format_error(run)) if run else ("", "")
    yield format_field(by_scale.get(10, {}), "megabytes", ",.0f")


SCALE_TITLES = "Seconds", "Error", "Seconds, ×10", "Error, ×10", "MB, ×10"


def tabulate_methods(records: Sequence[Record]) -> Rows:
    yield "Method", "Model", *SCALE_TITLES
    for runs in group_records((x for x in records if "operation_seconds" not in x), "system"):
        yield runs[0]["system"], runs[0]["size"], *format_scales(runs)


def tabulate_operations(records: Sequence[Record]) -> Rows:
    runs = [run for run in records if "operation_seconds" in run]
    yield "Operation", *(f"{run['slp_count']:,} SLPs, {run['size']}" for run in runs)
    for label in dict.fromkeys(label for run in runs for label in run["operation_seconds"]):
        yield (
            label,
            *(format_field(x["operation_seconds"], label, ".2f") or "timeout" for x in runs),
        )


def tabulate_models(records: Sequence[Record]) -> Rows:
    yield "Model", *SCALE_TITLES
    for runs in group_records(records, "case"):
        yield f"`{runs[0]['case']}`", *format_scales(runs)


#: Each table's group of records, and the function that gives its rows.
TABLES: dict[str, tuple[str, Callable[[Sequence[Record]], Rows]]] = {
    "peers": ("comparisons", tabulate_peers),
    "calls": ("comparisons", tabulate_calls),
    "workloads": ("workloads", tabulate_workloads),
    "methods": ("features", tabulate_methods),
    "operations": ("features", tabulate_operations),
    "models": ("models", tabulate_models),
}


def create_tables(records: Iterable[Record]) -> dict[str, str]:
    """Return the Markdown of each table that has rows, by name."""
    runs, tables = list(select_median_runs(records)), {}
    for name, (group, tabulate) in TABLES.items():
        header, *rows = tabulate([run for run in runs if run["group"] == group])
        if rows:
            tables[name] = "\n".join([format_header(*header), *(format_row(*x) for x in rows)])
    return tables


def format_tables(records: Iterable[Record]) -> str:
    return "\n".join(f"## {name}\n\n{table}\n" for name, table in create_tables(records).items())


def main(records_path: str, page_path: str | None = None) -> None:
    records = map(json.loads, Path(records_path).read_text(encoding="utf-8").splitlines())
    if page_path is None:
        print(format_tables(records))
        return
    page, tables = Path(page_path).read_text(encoding="utf-8"), create_tables(records)
    print(re.sub(r"(?m)^TABLE (\w+)$", lambda x: tables.get(x[1], x[0]), page), end="")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
