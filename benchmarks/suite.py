"""Time UPIX and its peers, each run in a new process, and print Markdown tables.

    python benchmarks/suite.py                                    all groups
    python benchmarks/suite.py workloads coal --scales 1 --timeout 60 --output runs.jsonl
    python benchmarks/tables.py runs.jsonl                        the tables of saved runs

Each run is one JSON record. Progress goes to stderr, and the tables go to stdout at the end.
"""

import argparse
import functools
import itertools
import json
import os
import sys
from collections.abc import Iterator

from cases import comparisons, features, models, workloads
from cases.case import KINDS, Case, System
from cold_start import ProcessError, measure_cold_start
from tables import Record, format_error, format_seconds, format_tables

GROUPS = {
    "comparisons": comparisons.CASES,
    "workloads": workloads.CASES,
    "features": features.CASES,
    "models": models.CASES,
}
# UPIX stops itself at `max_seconds`, and is killed only this much later.
GRACE_SECONDS = 30.0


def measure_system(case: Case, system: System, seed: int, timeout: float, peers: str) -> Record:
    """`peers` is the interpreter of the peers' environment."""
    limits = {"timeout": timeout}
    if system.kind != "peers":
        limits = {"timeout": timeout + GRACE_SECONDS, "max_seconds": timeout}
    python = peers if system.uses_peer_environment else sys.executable
    try:
        record = measure_cold_start(
            system.function, *system.arguments, python=python, seed=seed, **limits
        )._asdict()
    except ProcessError as error:
        return {"failure": str(error)}
    record |= record.pop("report")
    if (estimate := record.pop("estimate", None)) and case.reference:
        record["error"] = case.compute_error(estimate)
    return record


def run_cases(options: argparse.Namespace) -> Iterator[Record]:
    overrides = {"mixture": functools.partial(workloads.create_mixture, dataset=options.mixture)}
    for group, cases in GROUPS.items():
        names = [name for name in cases if {group, name} & set(options.names)]
        for name, scale in itertools.product(names, options.scales):
            if not (case := (cases | overrides)[name](scale)):
                continue
            for seed, system in itertools.product(options.seeds, case.systems):
                if system.kind in options.kinds and not any(
                    x in system.label for x in options.skip
                ):
                    yield {
                        "group": group,
                        "case": name,
                        "scale": scale,
                        "size": case.size,
                        "tolerance": case.tolerance,
                        "system": system.label,
                        "kind": system.kind,
                        "seed": seed,
                        "timeout": options.timeout,
                    } | measure_system(case, system, seed, options.timeout, options.peers)


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n\n".join(f"{group}: {' '.join(cases)}" for group, cases in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", default=list(GROUPS), help="groups or cases, as listed below")
    add("--scales", nargs="+", type=int, choices=(1, 10), default=(1, 10))
    add("--kinds", nargs="+", choices=KINDS, default=KINDS, help="the kinds of system to run")
    add("--skip", nargs="+", default=(), metavar="WORD", help="omit systems with it in their label")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--timeout", type=float, default=60.0, help="the seconds allowed for each run (60)")
    add("--output", default=os.devnull, metavar="FILE", help="append each run as a line of JSON")
    add("--peers", default=sys.executable, help="the interpreter of the peers' environment")
    add("--mixture", nargs=2, metavar=("DATA.csv", "P1,P2,..."), help="its data and reference pmf")
    options = parser.parse_args(arguments)
    if unknown := set(options.names).difference(GROUPS, *GROUPS.values()):
        parser.error(f"no such group or case: {', '.join(sorted(unknown))}; --help lists them")
    return options


def main(arguments: list[str] | None = None) -> None:
    options, records = parse_arguments(arguments), []
    with open(options.output, "a", encoding="utf-8") as output:
        for record in run_cases(options):
            records.append(record)
            print(json.dumps(record), file=output, flush=True)
            label = "{case} ×{scale}, {system}:".format_map(record)
            details = record.get("failure") or format_error(record)
            print(label, format_seconds(record), details, file=sys.stderr, flush=True)
    print(format_tables(records))


if __name__ == "__main__":
    main()
