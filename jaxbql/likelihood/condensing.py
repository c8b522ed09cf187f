"""Where array parameters enter the integrand.

A network or a matrix of covariate effects often gives a few numbers that no random effect touches. Those are computed
once for a subject, and only the derivatives by them are summed over the nodes.
"""

import math
from collections.abc import Iterable, Sequence

from jax.extend.core import Jaxpr, Var

from jaxbql.runtime.jaxprs import among, array_type, dependents, shape_of


def carriers(jaxpr: Jaxpr, arrays: Sequence[Var], effects: Sequence[Var]) -> list[Var]:
    """Variables that hold all that the rest of the trace needs of `arrays`: the last before `effects`, if smaller."""
    by_arrays, by_effects = dependents(jaxpr, arrays), dependents(jaxpr, effects)
    needed = [atom for equation in jaxpr.eqns if among(equation.invars, by_effects) for atom in equation.invars]
    early = by_arrays - by_effects
    last = list(dict.fromkeys(var for var in [*needed, *jaxpr.outvars] if isinstance(var, Var) and var in early))
    usable = all(array_type(var).dtype == float for var in last)
    return last if usable and _size(last) <= _size(arrays) else list(arrays)


def _size(variables: Iterable[Var]) -> int:
    return sum(math.prod(shape_of(var)) for var in variables)
