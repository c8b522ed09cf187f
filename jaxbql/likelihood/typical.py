"""Finds in a model's trace the typical value beside each random effect, as NONMEM's mu-referencing declares it.

In `theta.cl * size**0.75 * exp(eta.cl)` it is log(theta.cl * size**0.75). The quadrature uses it to move its nodes
with the parameters, so a miss or a mistake here can add noise to a derivative, but never bias.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxbql.runtime.jaxprs import among, dependents, evaluate, is_own
from jaxbql.runtime.staging import AnyArray

_UNCHANGED = {"neg", "convert_element_type", "broadcast_in_dim", "copy"}


class Individual(NamedTuple):
    """A variable of the trace that is a + b eta or, if `exponential`, +-exp of that, where theta enters a alone."""

    variable: Var
    exponential: bool


class TypicalValues:
    """For `effects`, which must each be one scalar for a subject, and the variables of `theta`."""

    def __init__(self, traced: ClosedJaxpr, effects: Sequence[Var], theta: Sequence[Var]) -> None:
        self._traced, jaxpr = traced, traced.jaxpr
        self._by_theta = dependents(jaxpr, theta)
        solved = [var for equation in jaxpr.eqns if is_own(equation) for var in equation.outvars]
        self._found: dict[Var, Individual] = {}
        for effect in effects:
            foreign = dependents(jaxpr, [*solved, *(other for other in effects if other is not effect)])
            if found := self._follow(Individual(effect, exponential=False), foreign):
                self._found[effect] = found

    @property
    def variables(self) -> list[Var]:
        """The individual parameters that were found."""
        return [found.variable for found in self._found.values()]

    def _follow(self, here: Individual, foreign: set[Var]) -> Individual | None:
        """The last such variable that all later uses pass through, if any of theta has joined by then."""
        uses = [equation for equation in self._traced.jaxpr.eqns if among(equation.invars, {here.variable})]
        joined = here.variable in self._by_theta
        if joined and len(uses) > 1:
            return here
        for equation in uses:
            following = self._step(here, equation, foreign)
            if following and (found := self._follow(following, foreign)):
                return found
        return here if joined else None

    def _step(self, here: Individual, equation: JaxprEqn, foreign: set[Var]) -> Individual | None:
        name, others = equation.primitive.name, [atom for atom in equation.invars if atom is not here.variable]
        if len(others) != len(equation.invars) - 1 or among(others, foreign):
            return None
        if here.exponential:
            keeps_form = name in {*_UNCHANGED, "mul", "div"}
        else:
            scales = name == "mul" or (name == "div" and equation.invars[0] is here.variable)
            keeps_form = name in {*_UNCHANGED, "add", "sub", "exp"} or (scales and not among(others, self._by_theta))
        return Individual(equation.outvars[0], here.exponential or name == "exp") if keeps_form else None

    def at(self, given: Mapping[Var, AnyArray]) -> dict[Var, Array]:
        """a / b for each effect that has one, on the subject's first record. `given` has every effect at 0."""
        zero, one = self._linear_parts(given), self._linear_parts({**given, **dict.fromkeys(self._found, jnp.ones(()))})
        slopes = {effect: lax.stop_gradient(one[effect] - zero[effect]) for effect in self._found}
        usable = {effect: jnp.isfinite(slope) & (slope != 0) for effect, slope in slopes.items()}
        return {
            effect: jnp.where(ok, zero[effect] / jnp.where(ok, slopes[effect], 1), 0) for effect, ok in usable.items()
        }

    def _linear_parts(self, given: Mapping[Var, AnyArray]) -> dict[Var, Array]:
        """a + b eta for each."""
        parts = {}
        values = evaluate(self._traced, given, self.variables)
        for (effect, (_, exponential)), array in zip(self._found.items(), values, strict=True):
            value = jnp.ravel(array)[0]
            parts[effect] = jnp.log(jnp.abs(jnp.where(value == 0, 1.0, value))) if exponential else value
        return parts
