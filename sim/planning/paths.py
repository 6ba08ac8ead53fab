"""Replays a trace on the direct path where that gives the full protocol's result, and otherwise on the full path."""

from ...fsm.serving.policies import Policy
from ..direct import NeedsProtocolError
from ..traces.trace import Trace
from .cluster import Cluster, make_world
from .direct_cluster import DirectCluster
from .runs import Run
from .scenario import Scenario


def replay(
    scenario: Scenario,
    trace: Trace,
    policy: Policy | None = None,
    concurrency: int | None = None,
    seed: int = 0,
    *,
    full: bool = False,
) -> Run:
    """Serve a trace on a scenario's cluster. The arguments are those of `simulate`."""
    try:
        why_full = "it was asked for"
        if not full:
            return DirectCluster(scenario, trace, policy, concurrency, seed).run()
    except NeedsProtocolError as error:
        why_full = str(error)
    # The full path cannot take over in the middle, since the direct path keeps no entities, so it starts again.
    world = make_world(scenario, trace, seed)
    return Cluster(scenario, trace, world, policy=policy, concurrency=concurrency).run(why_full)
