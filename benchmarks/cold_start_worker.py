"""The process that `measure_cold_start` starts. It also runs in the peers' environment."""

import pickle
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    call_path, report_path = map(Path, sys.argv[1:])
    function, arguments, keywords = pickle.loads(call_path.read_bytes())
    updates, report = pkgutil.resolve_name(function)(*arguments, **keywords), {}
    for update in [updates] if isinstance(updates, dict) else updates:
        report |= update
        # The write is atomic, since the process may be killed at any time.
        temporary_path = report_path.with_suffix(".tmp")
        temporary_path.write_bytes(pickle.dumps(report))
        temporary_path.replace(report_path)
