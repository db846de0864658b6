"""Timing a function in a new Python process, imports included."""

import contextlib
import math
import pickle
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import psutil

WORKER = Path(__file__).with_name("cold_start_worker.py")


class Measurement(NamedTuple):
    """CPU time and peak memory are of the process and its descendants together."""

    seconds: float
    cpu_seconds: float
    megabytes: float
    is_timed_out: bool
    report: dict[str, Any]


class ProcessError(RuntimeError):
    """The process exited with an error. The message is its output."""


def measure_cold_start(
    function: str,
    *arguments: Any,
    python: str = sys.executable,
    timeout: float = math.inf,
    **keywords: Any,
) -> Measurement:
    """Call "module:function" of this directory in a new process, for at most `timeout` seconds.

    The function returns a report dict, or yields updates to one, so that a run that times out still
    has an estimate. If the report has a `time.time()` under "end_time", later work is not timed.
    """
    with tempfile.TemporaryDirectory() as directory:
        call_path, report_path, log_path = (Path(directory, x) for x in ("call", "report", "log"))
        call_path.write_bytes(cloudpickle.dumps((function, arguments, keywords)))
        report_path.write_bytes(pickle.dumps({}))
        command, start_time = [python, WORKER, call_path, report_path], time.time()
        with log_path.open("w") as log, psutil.Popen(command, stdout=log, stderr=log) as process:
            try:
                cpu_seconds, peak_bytes = _monitor_process(process, start_time + timeout)
                end_time, status = time.time(), process.poll()
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for member in (process, *process.children(recursive=True)):
                        member.kill()
        if status:
            raise ProcessError(f"{log_path.read_text().strip()}\nExit status {status}.".strip())
        report = pickle.loads(report_path.read_bytes())
    seconds = report.pop("end_time", end_time) - start_time
    return Measurement(seconds, cpu_seconds, peak_bytes / 2**20, status is None, report)


def _monitor_process(process: psutil.Popen, deadline: float) -> tuple[float, int]:
    """Poll until the process exits or `deadline` passes. Return its CPU seconds and peak bytes."""
    peak_bytes, cpu_seconds, members, next_listing_time = 0, {}, [], 0.0
    while process.poll() is None and time.time() < deadline:
        with contextlib.suppress(psutil.NoSuchProcess):
            # Listing processes takes milliseconds, which would slow the measured process.
            if time.time() > next_listing_time:
                members = [process, *process.children(recursive=True)]
                next_listing_time = time.time() + 1
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in members))
            cpu_seconds |= {member.pid: sum(member.cpu_times()[:2]) for member in members}
        time.sleep(0.02)
    return sum(cpu_seconds.values()), peak_bytes
