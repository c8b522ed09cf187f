"""`integrate`: the integral of any JAX function against a normal distribution, without a model or data."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbql.errors import ModelError
from jaxbql.quadrature import rules
from jaxbql.quadrature.derivative import Integrals, derivatives
from jaxbql.quadrature.integrand import Integrand, Traits
from jaxbql.quadrature.tasks import Task, perform
from jaxbql.runtime.jaxprs import array_type, has_loop
from jaxbql.runtime.smoothness import JUMPS, KINKS, reaches
from jaxbql.runtime.staging import Tree, is_traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _OneSubject:
    """Its data are the arrays that the function closes over and that have no derivative."""

    keys: Array
    data: list[Array]
    integrand: Integrand = field(metadata={"static": True})

    @property
    def traits(self) -> Traits:
        return self.integrand.traits

    def run(self, task: Task, subjects: Array, live: Array, inputs: Tree, shared: Tree, nodes: Array) -> Tree:
        data = [jnp.broadcast_to(array[..., None], (*array.shape, len(live))) for array in self.data]
        inputs = jax.tree.map(lambda array: jnp.moveaxis(array, 0, -1), inputs)
        results = perform(task, self.integrand, data, live, shared, inputs)
        return jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), results)


def integrate(
    log_conditional: Callable[[Array], Array], cov: ArrayLike, integration: rules.Rule | None = None
) -> Array:
    """log E[exp(log_conditional(eta))] for eta ~ N(0, cov), where eta has shape (d,). NaN if the integral fails."""
    matrix = jnp.atleast_2d(jnp.asarray(cov, float))
    d = len(matrix)
    if matrix.shape != (d, d):
        raise ModelError(f"cov has shape {jnp.shape(cov)}. Give a square covariance matrix, or one variance.")
    rule = rules.resolve(integration, d)
    traced = jax.make_jaxpr(lambda eta: jnp.reshape(log_conditional(eta), ()).astype(float))(jnp.zeros(d))
    jaxpr, lower = traced.jaxpr, np.tril_indices(d)

    # x holds the Cholesky factor, then the traced values that the function closes over, so that derivatives reach them.
    free = {i: const for i, const in enumerate(traced.consts) if is_traced(const) and const.dtype.kind == "f"}
    counts = {i: const for i, const in enumerate(traced.consts) if is_traced(const) and i not in free}
    fixed = {i: const for i, const in enumerate(traced.consts) if not is_traced(const)}
    parts = [jnp.linalg.cholesky(matrix)[lower], *(const.ravel() for const in free.values())]
    ends, kinds = np.cumsum([part.size for part in parts])[:-1], {i: array_type(jaxpr.constvars[i]) for i in free}
    places = list(counts)
    root = np.full((d, d), -1)
    root[lower] = np.arange(len(lower[0]))

    def conditional(x: list[Array], u: list[Array], data: list[Array], uniforms: object) -> Array:
        factor, *captured = jnp.split(jnp.stack(x), ends)
        consts = fixed | dict(zip(places, data, strict=True))
        for (i, kind), piece in zip(kinds.items(), captured, strict=True):
            consts[i] = piece.reshape(kind.shape).astype(kind.dtype)
        eta = jnp.append(factor, 0.0)[root] @ jnp.stack(u)
        return jax.core.eval_jaxpr(jaxpr, [consts[i] for i in sorted(consts)], eta)[0]

    traits = Traits(
        root=tuple(map(tuple, root.tolist())),
        sharp=(reaches(jaxpr, jaxpr.invars, JUMPS),) * d,
        families=tuple(range(d)),
        kinked=reaches(jaxpr, [*jaxpr.invars, *(jaxpr.constvars[i] for i in free)], KINKS),
        noisy=has_loop(jaxpr),
    )
    subject = _OneSubject(
        jnp.zeros(1, int), list(counts.values()), Integrand(conditional, lambda *_: jnp.zeros(d), traits)
    )
    x = jnp.concatenate(parts)
    positive = tuple(np.isin(np.arange(len(x)), np.diagonal(root)).tolist())
    return jax.jit(lambda integrals, x: derivatives(0, integrals, x)[0][0])(
        Integrals(subject, jnp.zeros(1, int), None, rule, positive), x
    )
