"""A Ray on this machine that neither listens nor calls beyond it."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from unittest import mock

from ray._private import ray_constants

# Even with reporting off, Ray asks the cloud providers' metadata addresses where it is running.
# It has no switch for that, but with a proxy that names no host it opens no connection.
_NO_HTTP = {"http_proxy": "http://", "no_proxy": ""}


def get_proxy_settings() -> dict[str, str | None]:
    """The values that `restrict_to_loopback` overrides, for workers to restore."""
    return {name: os.environ.get(name) for name in _NO_HTTP}


def set_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Nodes that start within this keep to loopback, report nothing, and import as we do."""
    variables = _NO_HTTP | {
        "RAY_USAGE_STATS_ENABLED": "0",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    before = {name: os.environ.get(name) for name in variables}
    set_environment(variables)
    # Ray reads these on import. Under `uv run` it would copy the project for each worker.
    constants = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    try:
        with mock.patch.multiple(ray_constants, **constants), warnings.catch_warnings():  # type: ignore[call-overload]
            # JAX warns of any fork, but Ray's go straight on to run another program.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
            yield
    finally:
        set_environment(before)
