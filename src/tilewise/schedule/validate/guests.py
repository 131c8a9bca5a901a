"""Check that each guest has a host, since no code is written for it but in that one's loop."""

from tilewise.schedule.plan import Compute, Plan
from tilewise.schedule.validate.faults import InvalidPlanError
from tilewise.schedule.validate.iterations import placed_steps


def check_guests(plan: Plan) -> None:
    for phase in plan.phases:
        for step, path in placed_steps(phase.body):
            if isinstance(step, Compute) and step.twins:
                earlier = path[-1].body[: path[-1].body.index(step)] if path else ()
                if not (earlier and isinstance(host := earlier[-1], Compute) and _are_twins(host, step)):
                    raise InvalidPlanError(f"a step of {plan.names[step.value]} does not follow its twin")


def _are_twins(host: Compute, guest: Compute) -> bool:
    assert guest.twins is not None
    region, (one, other) = list(guest.region), guest.twins.pair
    region[one], region[other] = region[other], region[one]
    return (
        (host.value, guest.value, host.region, host.twins) == (*guest.twins[:2], tuple(region), None)
        and host.accumulate
        and guest.accumulate
    )
