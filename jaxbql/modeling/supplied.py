"""The family of a `Distribution`: records' terms from methods that the user supplies."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from jaxbql.modeling.terms import CENSORED, DENSITY, Terms, log_share_above
from jaxbql.runtime.fingerprint import fingerprint
from jaxbql.runtime.smoothness import KINKS, reaches

# Formulas in max(x, 0) and |x|, as for a logit, have a wrong derivative at exactly 0, where many fits start.
_OFF_ZERO = 1e-300
_SCORING = ("log_prob", "log_cdf", "log_survival")


@dataclass(frozen=True, eq=False)
class Supplied:
    name: str
    discrete: bool
    records: int
    methods: Mapping[str, ClosedJaxpr]  # each takes the parts, and one value a record
    # What the model's trace shows of each part:
    moving: tuple[bool, ...] = ()  # whether it depends on a parameter or random effect
    by_record: tuple[bool, ...] = ()  # whether its first axis is that of the records
    logged = False

    @cached_property
    def digest(self) -> str | None:
        """Of all that kernels run; None if that holds Python code that its trace does not show."""
        each = {name: fingerprint(traced) for name, traced in self.methods.items() if name != "sample"}
        return None if None in each.values() else repr((each, self.discrete, self.moving, self.by_record))

    @cached_property
    def _identity(self) -> Hashable:
        return (self.digest, str(self.methods.get("sample"))) if self.digest else id(self)

    def __repr__(self) -> str:
        return f"Supplied({self.digest or id(self)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Supplied) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def has_mean(self) -> bool:
        return "mean" in self.methods

    @cached_property
    def has_tails(self) -> bool:
        """JAX cannot differentiate every CDF, such as a beta function by its shapes."""
        if "log_cdf" not in self.methods:
            return False
        *parts, value = (jnp.zeros(each.shape, each.dtype) for each in self.methods["log_cdf"].in_avals)

        def total(moved: dict[int, Array]) -> Array:
            return self.call("log_cdf", [moved.get(k, part) for k, part in enumerate(parts)], value).sum()

        try:
            jax.eval_shape(jax.grad(total), {k: part for k, part in enumerate(parts) if self.moving[k]})
        except (NotImplementedError, ValueError):
            return False
        return True

    @cached_property
    def kinked(self) -> bool:
        jaxprs = (self.methods[name].jaxpr for name in _SCORING if name in self.methods)
        return any(reaches(each, np.array(each.invars[:-1])[list(self.moving)], KINKS) for each in jaxprs)

    def call(self, method: str, parts: Sequence[Array], value: Array) -> Array:
        traced = self.methods[method]
        return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *parts, value)[0]

    def summary(self, parts: Sequence[Array]) -> tuple[Array, Array]:
        mean, variance = (
            self.call(name, parts, jnp.zeros(self.records)) if name in self.methods else jnp.full((), jnp.nan)
            for name in ("mean", "variance")
        )
        return mean, variance

    def log_terms(self, parts: Sequence[Array], terms: Terms) -> Array:
        """`terms.side` is None if no record is censored."""
        parts = [part + _OFF_ZERO if moving else part for part, moving in zip(parts, self.moving, strict=True)]
        density = self._on("log_prob", parts, terms.near, terms.role == DENSITY)
        return density if terms.side is None else density + self._log_probability(parts, terms)

    def _log_probability(self, parts: Sequence[Array], terms: Terms) -> Array:
        """Of lying in (low, high]. A value at an assay's limit is quantified, so a whole number there is left out."""
        censored, below = terms.role == CENSORED, terms.side > 0
        far = -terms.side * jnp.inf if terms.far is None else terms.far
        low, high = jnp.where(below, far, terms.near), jnp.where(below, terms.near, far)
        if self.discrete:
            low, high = (jnp.where(below, jnp.ceil(end) - 1, jnp.floor(end)) for end in (low, high))
        cdf, survival = (partial(self._on, method, parts) for method in _SCORING[1:])
        has_low, has_high = censored & jnp.isfinite(low), censored & jnp.isfinite(high)
        if terms.far is None:
            return cdf(high, has_high) + survival(low, has_low)

        # An end outside the support is an open one. Of the two tails, the smaller keeps the difference's digits.
        under, over = lax.stop_gradient((cdf(low, has_low & has_high), survival(high, has_low & has_high)))
        has_low &= under > -jnp.inf
        has_high &= ~has_low | (over > -jnp.inf)
        closed = has_low & has_high
        by_cdf = has_high & ~(closed & (under > np.log(0.5)))
        whole = cdf(high, by_cdf) + survival(low, has_low & ~by_cdf)
        return whole + log_share_above(cdf(low, closed & by_cdf) + survival(high, closed & ~by_cdf), whole, closed)

    def _on(self, method: str, parts: Sequence[Array], value: Array, wanted: Array) -> Array:
        """The method on the `wanted` records, and 0 on the rest.

        A mask does not stop a NaN gradient, so the rest are given the first wanted record's inputs.
        """
        first = wanted & (jnp.cumsum(wanted) == 1)

        def filled(array: Array) -> Array:
            own, one = (mask.reshape(-1, *[1] * (array.ndim - 1)) for mask in (wanted, first))
            return jnp.where(own, array, jnp.where(one, array, 0).sum(0).astype(array.dtype))

        safe = [
            filled(part) if by_record else jnp.where(wanted.any(), part, lax.stop_gradient(part))
            for part, by_record in zip(parts, self.by_record, strict=True)
        ]
        return jnp.where(wanted, self.call(method, safe, filled(value)), 0.0)
