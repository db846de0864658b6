"""`python -m upix`: the versions, devices and plugins in use."""

import platform
from importlib import metadata

import jax

from upix.plugins.registry import KINDS, get_plugin_registry


def main() -> None:
    installed = get_plugin_registry()
    packages = [f"{name} {metadata.version(name)}" for name in ("upix", "jax", "numpyro")]
    rows = {
        "versions": [*packages, f"Python {platform.python_version()}"],
        "devices": [str(device) for device in jax.devices()],
        "plugins": [f"{name} {version}" for name, version in installed.versions.items()],
        **{f"{kind}s": list(installed.names(kind)) for kind in KINDS},
    }
    for title, items in rows.items():
        print(f"{title:12}{', '.join(items) or 'none'}")
    for name, reason in installed.broken.items():
        print(f"{'broken':12}{name}: {reason}")


if __name__ == "__main__":
    main()
