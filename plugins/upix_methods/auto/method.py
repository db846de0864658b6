"""The default method: the first route that a pilot shows to be reliable for each SLP."""

from __future__ import annotations

import math
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from upix import ModelError
from upix.analysis import Cuts, move_cuts
from upix.api import (
    SLP,
    Draws,
    Estimate,
    Handover,
    Method,
    Request,
    Route,
    Unsuitable,
    get_plugin_registry,
)
from upix_importance import TruncatedPrior, may_miss_dominant_mode
from upix_methods.auto.circles import guess_cuts, revise_cuts
from upix_methods.auto.routes import Thresholds, create_routes
from upix_numerics import MAX_LOG_OVERESTIMATE

# Route "modes" finds both parts of a posterior that a cut splits, and tempering misleads it.
_COORDINATE_FREE_ROUTES = ("exact", "prior", "modes")


@dataclass(frozen=True)
class AutoState:
    route: str
    method_state: Any
    estimate: Estimate
    #: Why each earlier route that applied was given up.
    rejections: dict[str, str]
    has_compared: bool = False
    #: The positions in `method_state` are those of `move_cuts(slp, cuts)`.
    cuts: Cuts = ()
    has_revised_cuts: bool = False


class _Restart(NamedTuple):
    """The arguments of `Auto._try_routes`, and the least gain in log Z to accept its result."""

    start: AutoState | None
    rejections: dict[str, str]
    cuts: Cuts | None
    min_log_gain: float


type _Check = Callable[[SLP, AutoState, Request], _Restart | None]


@dataclass(frozen=True)
class Auto:
    """Tries the registered routes in order of priority, in each SLP by itself.

    `diagnostics["route"]` names the one taken, and `diagnostics["route_reason"]` says why.
    """

    thresholds: Thresholds = field(default_factory=Thresholds)
    #: By name, in order. They travel with the method, so a worker needs no registration.
    routes: dict[str, Route] = field(init=False, repr=False, hash=False)

    def __post_init__(self) -> None:
        plugins, built_in = get_plugin_registry(), create_routes(self.thresholds).items()
        routes = {name: row[1] for name, row in built_in if plugins.manager.has_plugin(row[0])}
        routes |= {name: plugins.create("route", name) for name in plugins.names("route")}
        ordered = sorted(routes.items(), key=lambda item: item[1].priority)
        object.__setattr__(self, "routes", dict(ordered))

    def advance(
        self, slp: SLP, state: AutoState | None, request: Request
    ) -> tuple[AutoState, Estimate]:
        new = self._advance_route(slp, state, request)
        is_settled = state and state.route == new.route and state.estimate.log_upper_bound is None
        if not (is_settled or new.has_revised_cuts):
            new = self._restart(slp, new, _create_pilot(request, 2), self._find_split_angles)
        if not state:
            new = self._restart(slp, new, _create_pilot(request, 3), self._find_prior_conflict)
        return new, new.estimate

    def draws(self, slp: SLP, state: AutoState) -> Draws:
        method = TruncatedPrior(self.routes[state.route].method)
        return method.draws(move_cuts(slp, state.cuts), state.method_state)

    def _restart(self, slp: SLP, state: AutoState, pilot: Request, check: _Check) -> AutoState:
        """Return a new pilot if `check` asks for one and its log Z is high enough, else `state`."""
        log_evidence = state.estimate.log_evidence or 0.0
        if log_evidence == -math.inf or not (restart := check(slp, state, pilot)):
            return state
        new = self._try_routes(slp, restart.start, restart.rejections, pilot, restart.cuts)
        is_taken = (new.estimate.log_evidence or 0.0) >= log_evidence + restart.min_log_gain
        has_revised_cuts = state.has_revised_cuts or restart.cuts is not None
        return replace(new if is_taken else state, has_revised_cuts=has_revised_cuts)

    def _find_split_angles(self, slp: SLP, state: AutoState, pilot: Request) -> _Restart | None:
        """Ask for other coordinates, if the cut of an angle splits the draws so far."""
        is_negligible = (state.estimate.log_evidence or 0.0) <= pilot.log_evidence_threshold
        if is_negligible or not _may_move_cuts(state.route, pilot) or not slp.space.circles:
            return None
        view, draws = move_cuts(slp, state.cuts), self.draws(slp, state)
        if (cuts := revise_cuts(view, draws, pilot.meter(), pilot.rng())) == state.cuts:
            return None
        rejections = {x: y for x, y in state.rejections.items() if x in _COORDINATE_FREE_ROUTES}
        # A pilot that is still lower has lost a mode.
        return _Restart(None, rejections, cuts, -MAX_LOG_OVERESTIMATE)

    def _find_prior_conflict(self, slp: SLP, state: AutoState, pilot: Request) -> _Restart | None:
        """Ask for the route of large hierarchies, if its search may find a far higher mode."""
        name = "latent Gaussian"
        is_needless = state.route in (name, "funnel", "exact") or name in state.rejections
        if is_needless or name not in self.routes or pilot.kernel or pilot.estimator:
            return None
        if not may_miss_dominant_mode(slp, lambda: self.draws(slp, state), pilot.rng()):
            return None
        start = AutoState(name, None, state.estimate, {state.route: "it missed a mode"})
        return _Restart(start, start.rejections, None, MAX_LOG_OVERESTIMATE)

    def _advance_route(self, slp: SLP, state: AutoState | None, request: Request) -> AutoState:
        thresholds = self.thresholds
        if state and state.route == "prior" and not state.has_compared:
            max_cost = thresholds.comparison_cost_factor * thresholds.get_annealing_cost(slp)
            if request.expected_remaining_cost > max_cost:
                rejections = state.rejections | {"prior": "its ESS per cost is too low"}
                new = self._try_routes(slp, None, rejections, _create_pilot(request, 1))
                if _get_ess_per_cost(new) > thresholds.min_speedup * _get_ess_per_cost(state):
                    return new
                state = replace(state, has_compared=True)
        return self._try_routes(slp, state, state.rejections if state else {}, request)

    def _try_routes(
        self,
        slp: SLP,
        state: AutoState | None,
        rejections: dict[str, str],
        request: Request,
        cuts: Cuts | None = None,
    ) -> AutoState:
        """Continue on the route of `state`, or else start the next one that is not rejected."""
        names = list(self.routes)
        if state and state.route not in _COORDINATE_FREE_ROUTES:
            cuts = state.cuts
        for name in names[names.index(state.route) if state else 0 :]:
            route = self.routes[name]
            if not state and (name in rejections or not route.applies(slp, request)):
                continue
            # Each route gets a random stream of its own.
            own = replace(request, entropy=(*request.entropy, zlib.crc32(name.encode())))
            if cuts is None and _may_move_cuts(name, request):
                cuts = guess_cuts(slp, own.meter(), own.rng())
            view = move_cuts(slp, () if name in _COORDINATE_FREE_ROUTES else cuts or ())
            method = TruncatedPrior(route.method)
            try:
                method_state, estimate = method.advance(view, state and state.method_state, own)
            except Handover:
                raise
            except Unsuitable as error:
                state, rejections = None, rejections | {name: str(error).partition(". ")[0]}
                continue
            if estimate.log_unreached_bound > -math.inf and name != names[-1]:
                state, rejections = None, rejections | {name: "it found no possible point"}
                continue
            reason = "; ".join([route.condition, *(f"not {x}: {y}" for x, y in rejections.items())])
            diagnostics = {**estimate.diagnostics, "route": name, "route_reason": reason}
            estimate = replace(estimate, diagnostics=diagnostics)
            new = state or AutoState(name, method_state, estimate, rejections, cuts=view.cuts)
            return replace(new, method_state=method_state, estimate=estimate)
        raise ModelError(f'No route of method "auto" that is switched on suits {slp}: {rejections}')


def _may_move_cuts(route: str, request: Request) -> bool:
    """A user's kernel may rely on the usual coordinates."""
    return route not in _COORDINATE_FREE_ROUTES and not request.kernel


def _create_pilot(request: Request, stream: int) -> Request:
    entropy = (*request.entropy, stream)
    return replace(request, effort=0.0, expected_remaining_cost=0.0, entropy=entropy)


def _get_ess_per_cost(state: AutoState) -> float:
    return state.estimate.effective_size / state.estimate.effort


def create_default_method() -> Method:
    """Return `Auto`, with jumps between SLPs as a further route if that plugin is on."""
    if get_plugin_registry().manager.has_plugin("jumps"):
        return pkgutil.resolve_name("upix_jumps:AutoJumps")()
    return Auto()
