"""From a flow's bundle and rate to the assignment that its host and operators see."""

from isn_controller.flows.intents import Assignment, Mechanism, State, Stripe
from isn_controller.flows.table import Flow, Leg

OBSERVING = "the controller only observes"


def assignment_of(flow: Flow, generation: int, observing: bool, routed: bool) -> Assignment:
    """`routed`: every programmed switch on the flow's path has confirmed its routes."""
    bundle = flow.bundle
    stripes = tuple(
        Stripe(path, bundle.ports.get(header, header.src_port), share, share * flow.rate_bps)
        for header, path, share in bundle.legs or [Leg(bundle.header, (), 1.0)]
    )
    state, reason = bundle.state, bundle.reason
    if state is State.CONFIRMED and not routed:
        state = State.PLANNED
    if observing and not reason:
        state, reason = State.PLANNED, OBSERVING
    elif bundle.why_not_steered:
        not_pinned = f"; not pinned: {reason}" if reason else ""
        reason = f"not steered: {bundle.why_not_steered}{not_pinned}"
    return Assignment(generation, bundle.mechanism, state, reason, stripes, flow.paced)


def unenforced(flow: Flow, assignment: Assignment) -> Assignment:
    """Return what to tell a host so that it changes nothing."""
    stripe = Stripe((), flow.bundle.header.src_port, 1.0, 0.0)
    generation = assignment.generation
    return Assignment(generation, Mechanism.ECMP, State.FALLEN_BACK, OBSERVING, (stripe,), False)


def ways(assignment: Assignment) -> list[tuple[object, ...]]:
    return [stripe[:3] for stripe in assignment.stripes]


def orders(assignment: Assignment) -> tuple[object, ...]:
    """Return what a host acts on. The rate of an unpaced flow is not part of that."""
    stripes = assignment.stripes if assignment.paced else ways(assignment)
    return assignment.mechanism, assignment.state, assignment.reason, stripes
