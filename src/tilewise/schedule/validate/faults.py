"""How the validator refuses a plan."""

from tilewise.errors import Error


class InvalidPlanError(Error):
    """The scheduler made a plan that could give a wrong result or exceed its budget. This is a bug in tilewise."""
