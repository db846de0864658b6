"""Loading plugins, and finding a strategy by its name."""

from __future__ import annotations

import difflib
import functools
import os
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from importlib import metadata
from typing import Any

import pluggy

from upix.errors import PluginError
from upix.plugins import hooks, loop_protocols, protocols

KINDS: dict[str, type] = {
    "method": protocols.Method,
    "kernel": protocols.Kernel,
    "estimator": protocols.Estimator,
    "proposer": loop_protocols.Proposer,
    "combiner": loop_protocols.Combiner,
    "executor": loop_protocols.Executor,
}

_DISTRIBUTIONS = {
    **{("kernel", name): "upix-blackjax" for name in ("nuts", "mala", "mclmc", "slice")},
    ("estimator", "nested"): "upix-blackjax",
    ("method", "smc"): "upix-smc",
    ("method", "vi"): "upix-vi",
    ("estimator", "elbo"): "upix-vi",
    ("combiner", "stacking"): "upix-stacking",
    ("executor", "ray"): "upix-ray",
}

type Factory = str | Callable[[], Any]


class PluginRegistry:
    """The installed plugins. `UPIX_DISABLE` names, with commas, those to leave out, or is "all"."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("upix")
        self.manager.add_hookspecs(hooks)
        self.manager.register(pkgutil.resolve_name("upix.parallel.builtin"), "core")
        self.versions = {"core": metadata.version("upix")}
        #: Why each broken plugin is off.
        self.broken: dict[str, str] = {}
        disabled = {name.strip() for name in os.environ.get("UPIX_DISABLE", "").split(",")}
        for entry in metadata.entry_points(group="upix"):
            if not {entry.name, "all"} & disabled:
                self._load(entry)

    def _load(self, entry: metadata.EntryPoint) -> None:
        try:
            self.manager.register(entry.load(), entry.name)
            self.versions[entry.name] = entry.dist.version if entry.dist else "?"
        except Exception as error:
            self.broken[entry.name] = f"{type(error).__name__}: {error}"

    def names(self, kind: str) -> dict[str, dict[str, Factory]]:
        """For each name of a kind, the plugins that claim it and their factories."""
        claims: defaultdict[str, dict[str, Factory]] = defaultdict(dict)
        for hook in getattr(self.manager.hook, f"upix_register_{kind}s").get_hookimpls():
            offers: dict[str, Factory] = {}
            try:
                hook.function(offers.__setitem__)
            except Exception as error:
                self.broken[hook.plugin_name] = f"{type(error).__name__}: {error}"
                continue
            for name, factory in offers.items():
                claims[name][hook.plugin_name] = factory
        return dict(sorted(claims.items()))

    def resolve(self, kind: str, choice: Any) -> Any:
        """The strategy for a name or an object."""
        strategy = self.create(kind, choice) if isinstance(choice, str) else choice
        if isinstance(strategy, type):
            raise TypeError(f"{kind} takes an object, not a class: write {strategy.__name__}()")
        if not isinstance(strategy, KINDS[kind]):
            raise TypeError(f"{kind} must be a name or a {KINDS[kind].__name__}, not {strategy!r}")
        return strategy

    def create(self, kind: str, name: str) -> Any:
        """Return what the factory registered under `name` makes."""
        known = self.names(kind)
        if name not in known:
            raise PluginError(self._describe_unknown(kind, name, list(known)))
        if len(known[name]) > 1:
            raise PluginError(
                f"The {kind} {name!r} is claimed by plugins {' and '.join(sorted(known[name]))}. "
                "Pass the object itself, or name one of them in UPIX_DISABLE."
            )
        ((plugin, factory),) = known[name].items()
        try:
            return (pkgutil.resolve_name(factory) if isinstance(factory, str) else factory)()
        except Exception as error:
            raise PluginError(
                f"The {kind} {name!r} of plugin {plugin} failed to load: {error}"
            ) from error

    def _describe_unknown(self, kind: str, name: str, known: list[str]) -> str:
        text = f"Unknown {kind} {name!r}."
        if package := _DISTRIBUTIONS.get((kind, name)):
            text += f" It comes with the package {package}; install that."
        elif nearest := difflib.get_close_matches(name, known, 1):
            text += f" Did you mean {nearest[0]!r}?"
        text += f" Installed: {', '.join(known) or 'none'}."
        return text + "".join(f" Plugin {p} is off ({why})." for p, why in self.broken.items())


@functools.cache
def get_plugin_registry() -> PluginRegistry:
    """Return this process's plugins. Its `manager.register(plugin)` adds one."""
    return PluginRegistry()
