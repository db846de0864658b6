"""Coverage of the stated 95% intervals, and false convergence, on models with exact answers.

python benchmarks/calibration.py [--set held-out] [--tolerances 0.01 0.1] [--seeds 20] [problem ...]
python benchmarks/calibration.py --tables runs.jsonl more_runs.jsonl
"""

import argparse
import contextlib
import itertools
import json
import math
import signal
import time
import warnings
import zlib
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

import upix
from problems import PROBLEMS
from problems.held_out import HELD_OUT_PROBLEMS
from problems.large import LARGE_PROBLEMS

ALL_PROBLEMS = PROBLEMS | LARGE_PROBLEMS | HELD_OUT_PROBLEMS
# A held-out model that leads to a fix joins a development set: "large" if a run is slow.
PROBLEM_SETS = {
    "development": [*PROBLEMS, "gene_expression", "production_frontier"],
    "large": [*LARGE_PROBLEMS, "radiocarbon_phases"],
}
PROBLEM_SETS["held-out"] = [
    name for name in HELD_OUT_PROBLEMS if name not in itertools.chain(*PROBLEM_SETS.values())
]
#: For each method, problems of the kinds that the manual recommends it for.
PROBLEMS_BY_METHOD = {
    "auto": PROBLEM_SETS["development"],
    "importance": ["shocks_to_failure", "first_passage", "faint_sources", "horseshoe"],
    "anneal": ["dose_response", "decay_rates", "hospital_rates", "meta_analysis"],
    "mcmc": ["dose_response", "tail_weight", "lighthouse", "meta_analysis"],
    "rjmcmc": ["autoregressive_order", "nested_logistic", "faint_sources", "broken_stick"],
    "smc": ["dose_response", "decay_rates", "lighthouse", "meta_analysis"],
    "vi": ["dose_response", "tail_weight", "lighthouse", "wide_regression"],
}
#: An error of more than this many standard errors in a converged run is a false convergence.
MAX_Z_SCORE = 4
# The error of a weight that is nearer to 0 or 1 than this is not approximately normal.
_MIN_WEIGHT = 0.01
# The accuracy of the exact answers. It keeps a z-score finite if the stated error is zero.
_REFERENCE_ERROR = 1e-4


@dataclass(frozen=True)
class Run:
    """One call of `infer`, compared with the exact answer."""

    problem: str
    method: str
    tolerance: float
    seed: int
    #: "converged", "not converged", "timeout" or "error".
    status: str
    cpu_seconds: float
    #: The exception, or the warnings.
    message: str = ""
    #: (error, stated standard error) of log Z. Empty if the method gives no log Z.
    evidence_errors: list = field(default_factory=list)
    #: The same for each SLP weight whose exact value is known.
    weight_errors: list = field(default_factory=list)
    #: The largest absolute error in any probability of the problem's quantity.
    probability_error: float | None = None

    @property
    def converged(self):
        return self.status == "converged"

    @property
    def evidence_scores(self):
        return compute_z_scores(self.evidence_errors)

    @property
    def weight_scores(self):
        return compute_z_scores(self.weight_errors)

    @property
    def is_false_convergence(self):
        """Converged, with an error above `MAX_Z_SCORE` standard errors.

        Those are the stated ones for log Z and weights, and `tolerance` for other probabilities.
        """
        if not self.converged:
            return False
        scores = *self.evidence_scores, *self.weight_scores, self.probability_error / self.tolerance
        return not all(abs(score) <= MAX_Z_SCORE for score in scores)


def compute_z_scores(errors):
    return [error / math.hypot(stated_error, _REFERENCE_ERROR) for error, stated_error in errors]


class CpuTimeout(BaseException):
    """Not an `Exception`, so that `infer` does not report it as an error in the model."""


@contextlib.contextmanager
def limit_cpu_time(seconds):
    """Raise `CpuTimeout` once the process has used `seconds` more CPU time. 0 sets no limit."""

    def raise_timeout(*_):
        raise CpuTimeout

    previous_handler = signal.signal(signal.SIGPROF, raise_timeout)
    # The timer repeats, because Python discards an exception that is raised in a finalizer.
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)


def compute_weight_errors(problem, result):
    """Return (error, stated error) of the weights, if SLPs and the quantity's values are 1:1."""
    slp_by_value = {}
    for slp in result.slps:
        if slp.weight > 1e-6:
            value, *other_values = slp.pmf(problem.quantity)
            if other_values or value in slp_by_value:
                return []
            slp_by_value[value] = slp
    errors = [
        (float(slp.weight - problem.pmf[value]), float(slp.weight_se))
        for value, slp in slp_by_value.items()
        if _MIN_WEIGHT < problem.pmf.get(value, 0) < 1 - _MIN_WEIGHT
    ]
    # Two weights that sum to one are one interval.
    return errors[:1] if len(slp_by_value) == 2 else errors


def compare_with_answer(problem, result):
    """Return the fields of `Run` that come from `result`."""
    fields = {
        "status": "converged" if result.converged else "not converged",
        "weight_errors": compute_weight_errors(problem, result),
        "probability_error": float(problem.error(result)),
    }
    if result.log_evidence is not None:
        error = result.log_evidence - problem.log_evidence
        fields["evidence_errors"] = [(float(error), float(result.log_evidence_se))]
    return fields


def run_problem(name, problem, cpu_limit, **options):
    """Run `infer` in this process, so that `cpu_limit` counts all of its work."""
    start = time.process_time()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            with limit_cpu_time(cpu_limit):
                result = upix.infer(problem.model, executor="serial", progress=False, **options)
            fields = compare_with_answer(problem, result)
        fields["message"] = " ".join(dict.fromkeys(str(warning.message) for warning in caught))
    except CpuTimeout:
        fields = {"status": "timeout"}
    except Exception as error:
        fields = {"status": "error", "message": repr(error)}
    return Run(name, cpu_seconds=round(time.process_time() - start, 2), **options, **fields)


def generate_runs(name, seed_count, method="auto", tolerance=0.01, cpu_limit=0, finished_runs=()):
    """Yield a `Run` for each of `seed_count` seeds, reusing those in `finished_runs`."""
    # Runs of similar models, or at two tolerances, would be correlated if they shared their seeds.
    first_seed, problem = zlib.crc32(f"{name} {tolerance}".encode()) % 10**6, None
    finished = {(run.problem, run.method, run.tolerance, run.seed): run for run in finished_runs}
    for seed in range(first_seed, first_seed + seed_count):
        if run := finished.get((name, method, tolerance, seed)):
            yield run
        else:
            problem = problem or ALL_PROBLEMS[name]()
            yield run_problem(
                name, problem, cpu_limit, method=method, tolerance=tolerance, seed=seed
            )


def read_runs(path):
    return [Run(**json.loads(line)) for line in path.read_text().splitlines()]


def compute_coverage(scores_by_run):
    """Return the fraction of 95% intervals that cover. Each run that has any counts equally."""
    fractions = [np.mean(np.abs(scores) < 1.96) for scores in scores_by_run if scores]
    return float(np.mean(fractions)) if fractions else math.nan


def format_row(label, runs):
    converged = [run for run in runs if run.converged]
    evidence_errors = [abs(error) for run in converged for error, _ in run.evidence_errors]
    cells = [
        label,
        f"{len(converged)} of {len(runs)}",
        str(sum(run.is_false_convergence for run in runs)),
        f"{compute_coverage(run.evidence_scores for run in converged):.0%}",
        f"{compute_coverage(run.weight_scores for run in converged):.0%}",
        f"{max(evidence_errors, default=math.nan):.3f}",
        f"{max((run.probability_error for run in converged), default=math.nan):.3f}",
    ]
    return f"| {' | '.join('' if cell in ('nan', 'nan%') else cell for cell in cells)} |"


def format_table(runs, key):
    """Return a Markdown table with a row for each value of the field `key`, and a total."""
    groups = defaultdict(list)
    for run in runs:
        value = getattr(run, key)
        groups[f"`{value}`" if isinstance(value, str) else str(value)].append(run)
    header = (
        f"| {key.capitalize()} | Converged | False convergence | log Z coverage | Weight coverage "
        "| Max log Z error | Max probability error |"
    )
    rows = [format_row(label, group) for label, group in (groups | {"All": runs}).items()]
    return "\n".join([header, "|---" * 7 + "|", *rows])


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", help="by default, all of the set or the method")
    parser.add_argument("--set", default="development", choices=PROBLEM_SETS)
    parser.add_argument("--method", default="auto", choices=PROBLEMS_BY_METHOD)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--tolerances", type=float, nargs="+", default=[0.01])
    parser.add_argument("--cpu-limit", type=float, default=0, help="CPU seconds for each run")
    parser.add_argument("--output", type=Path, help="a JSON Lines file to append to and resume")
    parser.add_argument("--tables", type=Path, nargs="+", help="tabulate these files; run nothing")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.problems) - set(ALL_PROBLEMS):
        parser.error(f"unknown problems: {', '.join(sorted(unknown_names))}")
    return arguments


def collect_runs(arguments):
    output, method = arguments.output, arguments.method
    is_development = arguments.set == "development"
    names = PROBLEMS_BY_METHOD[method] if is_development else PROBLEM_SETS[arguments.set]
    finished_runs, runs = read_runs(output) if output and output.exists() else [], []
    for name, tolerance in itertools.product(arguments.problems or names, arguments.tolerances):
        for run in generate_runs(
            name, arguments.seeds, method, tolerance, arguments.cpu_limit, finished_runs
        ):
            runs.append(run)
            if output and run not in finished_runs:
                with output.open("a") as file:
                    print(json.dumps(asdict(run)), file=file)
    return runs


def main():
    arguments = parse_arguments()
    if arguments.tables:
        runs = [run for path in arguments.tables for run in read_runs(path)]
    else:
        runs = collect_runs(arguments)
    for key in ("method", "tolerance", "problem"):
        if key == "problem" or len({getattr(run, key) for run in runs}) > 1:
            print(format_table(runs, key), end="\n\n")
    for run in runs:
        if run.is_false_convergence or not run.converged:
            print(run)


if __name__ == "__main__":
    main()
