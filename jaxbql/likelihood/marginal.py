"""The marginal likelihood as a pure function of the parameters."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbql.data import Data, read_data
from jaxbql.data.sources import Source
from jaxbql.errors import ModelError
from jaxbql.likelihood import batching, methods
from jaxbql.likelihood.engine import Engine, build
from jaxbql.likelihood.nearby import Nearby
from jaxbql.likelihood.prediction import kernel_vector, refuse_correlations, refuse_start
from jaxbql.likelihood.study import Study
from jaxbql.modeling.model import Model
from jaxbql.modeling.terms import Terms
from jaxbql.quadrature import rules
from jaxbql.quadrature.derivative import Integrals, derivatives
from jaxbql.quadrature.sites import Placement
from jaxbql.runtime.staging import AnyArray, Tree, is_traced

Params = Mapping[str, ArrayLike]


@dataclass(frozen=True)
class _Form:
    """The part of a likelihood that is no array. Likelihoods with equal forms share compiled programs."""

    declarations: Hashable
    method: str
    model: Model = field(compare=False)
    source: "Likelihood | None" = field(compare=False, default=None)  # the one that was flattened


@jax.tree_util.register_pytree_node_class
class Likelihood:
    """The log marginal likelihood of `data` under `model`, with all constants.

    It works under `jax.jit`, `grad`, `hessian` and `vmap`, and is a pytree. A subject whose integral fails gives NaN,
    as do parameters outside their bounds. As made here, it places the nodes of one fixed rule afresh at every call;
    `near` gives a faster one that states its error.
    """

    def __init__(
        self, model: Model, data: Source | Data, method: str = "m3", integration: rules.Rule | None = None
    ) -> None:
        self._bind(Study(model, read_data(data)), method, integration)
        refuse_start(self.study, self.terms)

    def _bind(self, study: Study, method: str, integration: rules.Rule | None) -> None:
        self.study, self.model, self.method = study, study.model, methods.canonical(method)
        self.refined = integration is None  # whether `near` and `fit` choose each subject's rule
        self.terms: Terms = study.terms(self.method)
        self.engine: Engine = build(study, self.terms)
        self.integration = rules.resolve(integration, study.effects, self.engine.parts[0].kernels.uniforms)
        # Without random effects, only correlated censored records leave anything to integrate.
        self.integrates = bool(study.effects or self.engine.parts[0].kernels.uniforms)
        self.scored = np.flatnonzero(~self.engine.empty)  # the subjects that have something to score
        self.nearby: Nearby | None = None

    @classmethod
    def of(
        cls, study: Study, method: str, integration: rules.Rule | None, nearby: Nearby | None = None
    ) -> "Likelihood":
        """The likelihood of a model already bound to its data."""
        likelihood = cls.__new__(cls)
        likelihood._bind(study, method, integration)
        likelihood.nearby = nearby
        return likelihood

    def __reduce__(self) -> tuple[Callable[..., "Likelihood"], tuple[object, ...]]:
        return self.of, (self.study, self.method, self.requested, self.nearby)

    @property
    def requested(self) -> rules.Rule | None:
        """What was given as `integration=`."""
        return None if self.refined else self.integration

    @property
    def data(self) -> Data:
        return self.study.data

    def under(self, method: str) -> "Likelihood":
        """The likelihood of the same model and data under another BQL method, with no nodes placed in advance."""
        return self if methods.canonical(method) == self.method else self.of(self.study, method, self.requested)

    def near(self, params: Params) -> "Likelihood":
        """The same likelihood with its nodes placed at `params` once and for all, as a fit's is.

        Under the default integration, they are refined there until `integration_error` is within a fit's tolerance.
        It is fast within a few standard errors. Further away, a subject's nodes are placed afresh at each call.
        """
        if is_traced(self._natural(params)):
            raise ModelError("near() needs plain numbers. Call it outside jax.jit or grad, and pass its result in.")
        x = kernel_vector(self.model, params)
        refuse_correlations(self.study, x)
        placed = self.with_nearby(Nearby(x))
        placed.integrals  # noqa: B018 - places the nodes now
        return placed

    def with_nearby(self, nearby: Nearby | None) -> "Likelihood":
        other = Likelihood.__new__(Likelihood)
        vars(other).update(vars(self), nearby=nearby)
        vars(other).pop("integrals", None)
        return other

    @cached_property
    def integrals(self) -> Integrals:
        parameters = self.model.parameters
        positive = tuple(parameter.lower >= 0 for parameter in parameters.values())
        integrals = Integrals(self.engine, self.scored, None, self.integration, positive)
        if self.nearby is None or not len(self.scored):
            return integrals
        return replace(integrals, placement=self.nearby.placement_for(integrals, refined=self.refined))

    @property
    def placement(self) -> Placement:
        """The nodes of a likelihood that `near` or a fit made."""
        assert self.integrals.placement is not None
        return self.integrals.placement

    @property
    def integration_error(self) -> float | None:
        """How far -2 x the value may be from the exact one, at the parameters given to `near`; None without those."""
        if self.nearby is None:
            return None
        if not self.integrates or not len(self.scored):
            return 0.0
        return self.nearby.error_of(self.integrals) if self.nearby.error is None else self.nearby.error

    def __call__(self, params: Params) -> Array:
        return self._expand(params, 0).sum()

    def per_subject(self, params: Params) -> Array:
        """One value a subject, in order of first appearance."""
        return self._for_everyone(self._expand(params, 0))

    def scores(self, params: Params) -> dict[str, Array]:
        """Each subject's derivative by each parameter, on the natural scale."""
        by_natural = _pulled_back(self._form, self._natural(params)[None], self._expand(params, 1))
        return self.model.named(self._for_everyone(by_natural))

    def dropped_scores(self, params: Params) -> dict[str, Array]:
        """The M3 score minus the omission score: the derivative of log P(BQL records | the subject's others)."""
        kept, omitted = (likelihood.scores(params) for likelihood in self._both)
        return {name: kept[name] - omitted[name] for name in kept}

    def batch(self, params: Params, *, grad: bool = False) -> Array | tuple[Array, dict[str, Array]]:
        """Values for parameter arrays with a leading axis, in bounded memory; with `grad`, (values, gradients)."""
        natural, integrals, n = self._natural(params, batched=True), self.integrals, len(self.integrals.subjects)
        if is_traced(natural) or is_traced(integrals.subjects) or not n:
            one = jax.value_and_grad(self) if grad else self
            return jax.lax.map(lambda row: one(self.model.named(row)), natural)
        x = np.asarray(jax.vmap(partial(_to_kernel, self._form))(natural))
        totals = batching.totals(self.engine, integrals, x, int(grad))
        if not grad:
            return totals[0]
        return totals[0], self.model.named(_pulled_back(self._form, natural, totals[1]))

    def _expand(self, params: Params, order: int) -> Array:
        """The scored subjects' values, or their derivatives by x."""
        x = _to_kernel(self._form, self._natural(params))
        if not len(self.integrals.subjects):
            return jnp.zeros((0, *x.shape * order))
        return derivatives(order, self.integrals, x)[order]

    def _for_everyone(self, values: Array) -> Array:
        return jnp.zeros((len(self.engine.keys), *values.shape[1:])).at[self.integrals.subjects].set(values)

    def _natural(self, params: Params, *, batched: bool = False) -> AnyArray:
        natural = self.model.complete(params)
        if natural.ndim != 1 + batched:
            wanted = "scalars, or arrays as declared; lik.batch takes a further axis"
            if batched:
                wanted = "scalars, or arrays of one length with at least one array"
            raise ModelError(f"The parameters have shapes {[natural.shape[:-1]]}, but must be {wanted}.")
        return natural

    @cached_property
    def _both(self) -> list["Likelihood"]:
        return [self.with_nearby(None).under(method) for method in ("m3", "m4-omit")]

    @cached_property
    def _form(self) -> _Form:
        held = tuple((name, p.lower, p.upper, p.init if p.fixed else None) for name, p in self.model.parameters.items())
        blocks = tuple((block.names, tuple(block.pairs())) for block in self.model.effects)
        return _Form((held, blocks, tuple(self.model.shapes.items())), self.method, self.model)

    def tree_flatten(self) -> tuple[tuple[Integrals], _Form]:
        return (self.integrals,), replace(self._form, source=vars(self).get("_source", self))

    @classmethod
    def tree_unflatten(cls, form: _Form, children: tuple[Integrals]) -> "Likelihood":
        likelihood = cls.__new__(cls)
        vars(likelihood).update(
            integrals=children[0],
            model=form.model,
            method=form.method,
            _form=replace(form, source=None),
            _source=form.source,
        )
        return likelihood

    def __getattr__(self, name: str) -> Tree:
        """What a likelihood that JAX has rebuilt from its arrays takes from the original, if they are the same."""
        source = vars(self).get("_source")
        if source is None or name.startswith("_") or name not in vars(source):
            raise AttributeError(f"A Likelihood has no attribute {name!r}.")
        if name in ("engine", "integration"):
            return self.integrals.engine if name == "engine" else self.integrals.rule
        pairs = zip(*map(jax.tree.leaves, (self.integrals, source.integrals)), strict=True)
        if not all(not is_traced(own) and np.array_equal(own, other, equal_nan=True) for own, other in pairs):
            raise ModelError(
                "A likelihood that is an argument of a traced function holds only its arrays. Call near, under or "
                "dropped_scores on the original, and read its data there."
            )
        return vars(source)[name]

    def __repr__(self) -> str:
        if "_source" in vars(self):
            return f"Likelihood of {self.model.name}: {self.method}"
        rule = "rules refined by subject" if self.nearby and self.refined and self.integrates else self.integration
        return f"Likelihood of {self.model.name} on {self.data.source}: {self.method}, {rule}"


@partial(jax.jit, static_argnums=0)
def _to_kernel(form: _Form, natural: Array) -> Array:
    """x, which is NaN outside the parameters' bounds."""
    lower, upper = np.array([(p.lower, p.upper) for p in form.model.parameters.values()]).reshape(-1, 2).T
    allowed = ((lower <= natural) & (natural <= upper)).all()
    return form.model.space.for_kernel(natural) * jnp.where(allowed, 1.0, jnp.nan)


@partial(jax.jit, static_argnums=0)
def _pulled_back(form: _Form, natural: Array, scores: Array) -> Array:
    """Each row of `scores` by x, as a score by the natural parameters, of which there is one row or as many."""

    def one(natural: Array, score: Array) -> Array:
        return jax.vjp(partial(_to_kernel, form), natural)[1](score)[0]

    return jax.vmap(one)(jnp.broadcast_to(natural, scores.shape), scores)
