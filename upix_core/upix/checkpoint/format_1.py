"""Reading format 1, which stored every visit's state under the digest of its SLP's path."""

from __future__ import annotations

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from typing import Any

import numpy as np

from upix.checkpoint.codec import Record, build_instance, decode
from upix.checkpoint.database import OTHER_MODEL, Database
from upix.checkpoint.fingerprint import are_close, compute_log_density, has_latents
from upix.digest import digest_slp
from upix.plugins.protocols import Estimate, Method, Request
from upix.plugins.registry import get_plugin_registry
from upix.sampling.draws import Draws
from upix.slp.slp import SLP, hash_path
from upix.slp.tree import Path

# Format 1 kept one digest of the method, kernel and estimator. These are the defaults of each name.
_STRATEGIES = {
    "389d83816b176b775750fb1811c236f2": ("anneal", None),
    "5625ad3fe4729a9f0068b82680f72148": ("auto", None),
    "eebc78e0168197354b5cd05340dad5b5": ("exact", None),
    "376d15e5c3aa5b800b48b4a42c5f10a5": ("importance", None),
    "42039310258745546e5aaaeb01bbc9ed": ("mcmc", None),
    "c3ad1dae2ed34b13bc5e314ba9b8b209": ("rjmcmc", None),
    "457c3c76794e07aa0d25894dfed4c731": ("smc", None),
    "d1649efa0ab1308d99da9a7ca49d64c3": ("vi", None),
    "ee39405c2af9d31be13127073690a8fc": ("vi", "elbo"),
    "1e4bf44359fcf96610a8c7e699e079c8": ("vmp", None),
}
# Bounds on the search for paths by their digests: of all candidates, and of a change in an outcome.
_MAX_CANDIDATES, _MAX_STEP = 2**22, 32


class Format1Reader:
    """Raises `ValueError` where the file is damaged."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.identity: dict[str, Any] = dict(database.connection.execute("SELECT * FROM run"))
        #: By path digest, then by visit: the graph's digest, and the name of the outcome.
        self.visits: defaultdict[int, dict[int, tuple[str, str]]] = defaultdict(dict)
        self.identity.pop("proposer", None)
        for name, graph, strategies, outcome in database.connection.execute("SELECT * FROM visits"):
            *self.seed, path_digest, visit = json.loads(f"[{name[1:-1]}]")
            self.visits[path_digest][visit] = graph, outcome
            if names := _STRATEGIES.get(strategies):
                for kind, choice in zip(("method", "estimator"), names, strict=True):
                    self.identity[kind] = {"name": choice}

    def count_visits(self, slp: SLP) -> int:
        return max(self.visits.get(slp.digest, ()), default=-1) + 1

    def read_estimate(self, slp: SLP, visit: int) -> Estimate:
        visits = self.visits[slp.digest]
        return Estimate(**vars(self._decode(visits.get(visit, visits[max(visits)]), 1, Record)))

    def link_estimates(self, slps: Collection[SLP]) -> dict[Path, Estimate]:
        """Return the estimates that the stored run derived from several SLPs' states."""
        last = {slp: self.count_visits(slp) - 1 for slp in slps}
        results = get_plugin_registry().manager.hook.upix_link_format_1_estimates(
            states={
                x.path: self._decode(self.visits[x.digest][i], 0, Record) for x, i in last.items()
            },
            estimates={slp.path: self.read_estimate(slp, visit) for slp, visit in last.items()},
        )
        return {path: estimate for result in results for path, estimate in result.items()}

    def read_last_visit(
        self, slp: SLP, method: Method, request: Request
    ) -> tuple[Estimate, Draws | None]:
        """The draws are None if there are none, or if no plugin can read them.

        `method` and `request` are for a pilot that checks a state with no log densities in it.

        Raises:
            CheckpointError: They are from another model.
        """
        visit = self.visits[slp.digest][last := self.count_visits(slp) - 1]
        if (estimate := self.read_estimate(slp, last)).log_evidence == -math.inf:
            return estimate, None
        state = self._decode(visit, 0, Record)
        try:
            converted = get_plugin_registry().manager.hook.upix_read_format_1_state(
                slp=slp, state=state, estimate=estimate
            )
        except (LookupError, ValueError) as error:
            raise self._database.make_error(OTHER_MODEL) from error
        converted = converted or (estimate, self._ask_method(slp, visit, method), None)
        estimate, draws, log_densities = converted
        if draws is None:
            return estimate, None
        if log_densities and log_densities[0].size:
            is_same = are_close(log_densities[0], log_densities[1], slp.registry.dtype)
        else:
            is_same = digest_slp(slp) == visit[0] or (
                _fits_entropy_bound(slp, estimate, draws)
                and _agrees_with_pilot(estimate, method.advance(slp, None, request)[1])
            )
        if not is_same:
            raise self._database.make_error(OTHER_MODEL)
        return estimate, draws

    def _ask_method(self, slp: SLP, visit: tuple[str, str], method: Method) -> Draws | None:
        """The state of a third-party method can be read only by that method."""
        try:
            return method.draws(slp, self._decode(visit, 0, build_instance))
        except (AttributeError, LookupError, TypeError, ValueError):
            return None

    def _decode(self, visit: tuple[str, str], index: int, build: Any) -> Any:
        fetch = self._database.fetch_content
        return decode(json.loads(fetch(visit[1]))["items"][index], fetch, build)


def recover_paths(digests: Set[int], known: Sequence[Path]) -> list[Path]:
    """Return the paths with these `digests` that a series of small edits of `known` reaches."""
    missing, found = set(digests - set(map(hash_path, known))), list(known)
    # The iteration over `found` includes what is appended to it.
    candidates = (x for depth in (1, 2) for path in found for x in _edit_path(path, depth))
    for path in itertools.islice(candidates, _MAX_CANDIDATES):
        if not missing:
            break
        if (path_digest := hash_path(path)) in missing:
            missing.remove(path_digest)
            found.append(path)
    return found[len(known) :]


def _edit_path(path: Path, depth: int) -> Iterator[Path]:
    """Yield the paths that `depth` substitutions, insertions, deletions or truncations reach."""
    is_binary = len(path) > 2 and set(path) <= {0, 1}
    for index in range(len(path) + 1):
        head, outcome, tail = path[:index], path[index : index + 1], path[index + 1 :]
        nearby = [x + change for x in outcome for change in range(-_MAX_STEP, _MAX_STEP + 1)]
        edits = [(*head, x, *tail) for x in ((0, 1) if is_binary else nearby)]
        edits += [
            head,
            head + tail,
            *((*head, x, *rest) for x in (0, 1) for rest in (path[index:], ())),
        ]
        for edit in dict.fromkeys(edits):
            yield from _edit_path(edit, depth - 1) if depth > 1 else [edit]


def _agrees_with_pilot(stored: Estimate, pilot: Estimate) -> bool:
    if stored.log_evidence is None or pilot.log_evidence is None:
        return True
    # A provisional estimate may be far too low, but is seldom far too high.
    margin = 0.1 + 5 * math.hypot(stored.log_evidence_se, pilot.log_evidence_se)
    return all(
        other.log_upper_bound is not None or one.log_evidence < other.log_evidence + margin  # type: ignore[operator]
        for one, other in ((stored, pilot), (pilot, stored))
    )


def _fits_entropy_bound(slp: SLP, estimate: Estimate, draws: Draws) -> bool:
    """Test log Z = E[log p] + H, where H ≤ a Gaussian's entropy."""
    if not has_latents(slp, draws.values):
        return False
    if not slp.space.dimension:
        log_density = compute_log_density(slp, draws.values)
        return are_close(log_density, np.array(estimate.log_evidence), slp.registry.dtype)
    size = min(estimate.effective_size, 1 / (draws.weights @ draws.weights))
    if estimate.log_evidence is None or estimate.log_upper_bound is not None or size < 30:
        return True
    positions = slp.space.unconstrain(draws.values)
    log_density = np.add(*slp.densities.joint(positions))
    mean = draws.weights @ log_density
    # A discrete coordinate is widened by uniform noise, whose variance is 1/12.
    variances = draws.weights @ (positions - draws.weights @ positions) ** 2
    entropy = np.log(2 * np.pi * np.e * (variances + slp.space.is_discrete / 12)).sum() / 2
    noise = np.sqrt((draws.weights @ (log_density - mean) ** 2 + slp.space.dimension) / size)
    margin = 5 * (noise + estimate.log_evidence_se) + slp.space.dimension / size
    return bool(mean + entropy + margin > estimate.log_evidence)
