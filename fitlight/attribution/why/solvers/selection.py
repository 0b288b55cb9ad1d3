"""Selecting the solver of a model."""

from typing import Literal

from fitlight.attribution.why.solvers.gradient_solver import GradientSolver
from fitlight.attribution.why.solvers.protocol import AttributionSolver, SolverContext
from fitlight.attribution.why.solvers.sampled_shapley import ShapleySolver
from fitlight.core.errors import NotApplicableError

SolverName = Literal["auto", "gradients", "shapley"]
SOLVERS: tuple[type[AttributionSolver], ...] = (GradientSolver, ShapleySolver)
"""In order of preference. The last applies to every model."""


def select_solver(name: SolverName, context: SolverContext) -> AttributionSolver:
    """Return the solver called `name`, or for `auto` the first that applies to the model."""
    for solver_class in SOLVERS:
        if name in ("auto", solver_class.name) and (solver := solver_class.from_context(context)):
            return solver
    raise NotApplicableError(f"solver={name!r} does not apply to this model: use solver='auto'")
