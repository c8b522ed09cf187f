"""One subject's laws and log-likelihood given its random effects, from the model's trace and the subject's arrays."""

import functools
from collections.abc import Container, Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Var

from jaxbql.likelihood.condensing import carriers
from jaxbql.likelihood.sequential import Limits
from jaxbql.likelihood.series import algebra
from jaxbql.likelihood.study import Study
from jaxbql.likelihood.tracing import Outputs, Snapshot
from jaxbql.modeling.scaled import Scaled
from jaxbql.modeling.supplied import Supplied
from jaxbql.modeling.terms import DENSITY, SKIP, Terms
from jaxbql.quadrature.integrand import Integrand, Traits, Uniforms, pieces
from jaxbql.runtime.jaxprs import shape_of
from jaxbql.runtime.smoothness import JUMPS, KINKS, reaches
from jaxbql.runtime.staging import AnyArray

Arrays = Mapping[str, Array]  # one subject's


def terms_in(data: Arrays) -> Terms:
    return Terms(*(data.get(name) for name in Terms._fields))


def _under(prefix: str, data: Arrays) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in data.items() if name.startswith(prefix)}


class Conditional:
    """x arrives in pieces: one for each declared theta, then one for each entry of the Cholesky factors."""

    def __init__(self, study: Study, snapshot: Snapshot, uniforms: int, tailless: frozenset[int]) -> None:
        """`uniforms` is the most that a subject draws. The `tailless` endpoints have no censored record."""
        self._model, self._occasions, self._snapshot = study.model, study.occasions, snapshot
        self._uniforms, self._tailless = uniforms, tailless
        inputs = snapshot.inputs
        self._factors = [()] * (len(study.model.parameters) - len(study.model.theta))
        self.shapes = [*map(shape_of, inputs.theta), *self._factors]

        # The trace's variable for each entry of u. An effect drawn on several occasions has as many entries.
        variables = iter(inputs.eta)
        by_block = [[next(variables) for _ in block.names] for block in study.model.effects]
        self._effects = [var for own, count in zip(by_block, study.occasions, strict=True) for var in own * count]

    @functools.cached_property
    def traits(self) -> Traits:
        jaxpr, inputs, usage = self._snapshot.traced.jaxpr, self._snapshot.inputs, self._snapshot.usage
        root = self._model.space.root_places(self._occasions)
        jumping = {var for var in inputs.eta if usage.thresholds or reaches(jaxpr, [var], JUMPS)}
        # To hold an effect is to hold every entry of u that it is made from.
        sharp = (root[[row for row, var in enumerate(self._effects) if var in jumping]] >= 0).any(0)
        kinked = usage.thresholds or reaches(jaxpr, [*inputs.theta, *inputs.eta], KINKS)
        kinked |= any(isinstance(family, Supplied) and family.kinked for family in self._snapshot.families.values())
        return Traits(
            root=tuple(map(tuple, root.tolist())),
            sharp=tuple(map(bool, np.atleast_1d(sharp))),
            families=tuple(self._effects.index(var) for var in self._effects) or (0,),
            kinked=kinked,
            noisy=self._snapshot.noisy,
            uniforms=self._uniforms,
        )

    @functools.cached_property
    def integrand(self) -> Integrand:
        shapes = [*map(shape_of, self._carriers), *self._factors]
        condense, prepare = (
            self._condensed if any(self.shapes) else None,
            self._prepared if self._snapshot.links else None,
        )
        return Integrand(self._log_likelihood, self._typical, self.traits, shapes, condense, prepare)

    @functools.cached_property
    def _carriers(self) -> list[Var]:
        """The variables that stand for theta in the integrand."""
        theta, eta = self._snapshot.inputs.theta, self._snapshot.inputs.eta
        found = carriers(self._snapshot.traced.jaxpr, [var for var in theta if shape_of(var)], eta)
        return [*(var for var in theta if not shape_of(var)), *found]

    def _given(self, x: list[Array], u: list[Array] | None, data: Arrays, theta: list[Var]) -> dict[Var, AnyArray]:
        """The trace's inputs, where x starts with the variables `theta`. Without u, every effect is 0."""
        eta: list[AnyArray] = [jnp.zeros(shape_of(var)) for var in self._snapshot.inputs.eta]
        if u is not None:
            draws = self._model.space.etas(x[len(theta) :], u, self._occasions)
            eta = [
                sum(jnp.where(data[f"occasion {block.per}"] == k, draw, 0.0) for k, draw in enumerate(draws[name]))
                if block.per
                else draws[name][0]
                for block in self._model.effects
                for name in block.names
            ]
        doses = (_under("record ", data), _under("event ", data), data.get("valid"))
        columns = [data[f"column {number}"] for number in range(len(self._snapshot.columns))]
        return self._snapshot.given(eta, data["time"], columns, doses) | dict(zip(theta, x, strict=False))

    def _at_zero(self, x: Array, data: Arrays) -> dict[Var, AnyArray]:
        return self._given(pieces(x, self.shapes), None, data, self._snapshot.inputs.theta)

    def outputs(self, x: list[Array], u: list[Array], data: Arrays) -> tuple[Outputs, list[Array]]:
        """What the model gives for its laws, and its named outputs."""
        snapshot = self._snapshot
        wanted = snapshot.outputs, list(snapshot.named.values())
        return snapshot.evaluate(self._given(x, u, data, snapshot.inputs.theta), wanted)

    def _typical(self, x: Array, data: Arrays) -> Array:
        """(d,): the typical value beside each of one subject's effects, or 0 if the trace shows none."""
        found = self._snapshot.typical.at(self._at_zero(x, data))
        return jnp.array([found.get(var, 0.0) for var in self._effects] or [0.0])

    def _condensed(self, x: Array, data: Arrays) -> Array:
        values = self._snapshot.evaluate(self._at_zero(x, data), self._carriers)
        return jnp.concatenate([*map(jnp.ravel, values), x[len(self._model.theta) :]])

    def _prepared(self, x: Array, data: Arrays) -> Arrays:
        """With what each correlation computes once for a subject."""
        prepared = dict(data)
        for k, link in enumerate(self._snapshot.links):
            values = self._snapshot.evaluate(self._at_zero(x, data), self._snapshot.outputs.correlations[k])
            own = algebra(link.pattern).prepare(link.pattern, values, _under(f"series {k} ", data))
            prepared |= {f"series {k} {name}": array for name, array in own.items()}
            prepared[f"series {k} fault"] = jnp.where(link.pattern.in_range(values), 0.0, jnp.nan)
        return prepared

    def _log_likelihood(self, x: list[Array], u: list[Array], data: Arrays, uniforms: Uniforms | None) -> Array:
        """The whole sum over the subject's records, formed before any integration. x is condensed."""
        snapshot, terms = self._snapshot, terms_in(data)
        outputs = snapshot.evaluate(self._given(x, u, data, self._carriers), snapshot.outputs)
        linked = {endpoint for link in snapshot.links for endpoint in link.endpoints}
        total = sum(
            (each.sum() for each in self.by_endpoint(outputs, terms, data, self._tailless, linked)), jnp.zeros(())
        )
        for k, link in enumerate(snapshot.links):
            arrays = _under(f"series {k} ", data)
            limits, own = self._standardised(outputs, terms, data, link.endpoints)
            drawn = uniforms._replace(values=uniforms.values[arrays["uniform"].astype(int)]) if uniforms else None
            joint = algebra(link.pattern).log_likelihood(outputs.correlations[k], limits, arrays, drawn)
            total += own + joint + arrays["fault"]
        return total

    def _own(self, endpoint: int, terms: Terms, data: Arrays) -> Terms:
        dvid = list(self._snapshot.families)[endpoint]
        return terms if dvid is None else terms._replace(role=jnp.where(data["dvid"] == dvid, terms.role, SKIP))

    def by_endpoint(
        self, outputs: Outputs, terms: Terms, data: Arrays, tailless: Container[int], leave: Container[int] = ()
    ) -> Iterator[Array]:
        """Each endpoint's log terms, which are 0 on the records of the others."""
        for k, (family, parts) in enumerate(zip(self._snapshot.families.values(), outputs.laws, strict=True)):
            if k not in leave:
                own = self._own(k, terms, data)
                yield family.log_terms(parts, own._replace(side=None) if k in tailless else own)

    def _standardised(
        self, outputs: Outputs, terms: Terms, data: Arrays, endpoints: tuple[int, ...]
    ) -> tuple[Limits, Array]:
        """These endpoints' records as standard normal variates, and what that change of scale adds to the total."""
        near, spread, total = jnp.zeros(()), jnp.zeros((), bool), jnp.zeros(())
        far: AnyArray = 0.0
        for k in endpoints:
            family, own = list(self._snapshot.families.values())[k], self._own(k, terms, data)
            assert isinstance(family, Scaled)
            z, used = family.standardised(outputs.laws[k], own), own.role != SKIP
            near, spread = jnp.where(used, z.near, near), spread | (used & ~z.certain)
            far = None if z.far is None else jnp.where(used, z.far, far)
            change = jnp.where(z.certain, z.if_certain, jnp.where(own.role == DENSITY, -z.log_scale, 0.0))
            total += jnp.where(used, change, 0.0).sum()
        closed = None if terms.far is None else jnp.isfinite(terms.far)
        return Limits(near, terms.side, far, closed).only(spread), total
