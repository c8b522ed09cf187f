"""`Distribution`: a law from any object with `log_prob`, whose methods are traced once, beside the model."""

import inspect
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from jaxbql.errors import ModelError
from jaxbql.modeling.supplied import Supplied
from jaxbql.runtime.staging import is_traced

# How an object says that it lacks a method: NumPyro raises, or asks for a plain number where it has a traced one.
_LACKING = (AttributeError, NotImplementedError, jax.errors.JAXTypeError)
_MOST_LEVELS = 100  # a law with more, such as a binomial one, is asked for its own mean


class Distribution:
    """The law of each record by itself, from an object such as a NumPyro distribution.

    The object's parameters are scalars, or have one entry a record. It needs `log_prob(value)`. Censored records need
    `log_cdf` and `log_survival`, or else `cdf`; simulation needs `sample(key)`; predictions need `mean`. If its
    `is_discrete` is true, the values are whole numbers.
    """

    corr = None

    def __init__(self, distribution: Any) -> None:
        if isinstance(distribution, type) or not callable(getattr(distribution, "log_prob", None)):
            raise ModelError(
                f"Distribution needs an object with log_prob, such as numpyro.distributions.Poisson(rate), not "
                f"{distribution!r}."
            )
        self.distribution = distribution

    def split(self, records: int) -> tuple[Supplied, list[Array]]:
        value, name = jax.ShapeDtypeStruct((records,), float), type(self.distribution).__name__
        misshapen = (
            f"returns a {name} that is not one law for each of its {records} records. Its parameters must be scalars, "
            "or have the records on their first axis."
        )
        try:
            methods = {"log_prob": self._traced(_log_prob, value)}
        except (TypeError, ValueError) as error:
            raise ModelError(f"{misshapen} Its log_prob raised: {error}") from error
        if [result.shape for result in methods["log_prob"].out_avals] != [(records,)]:
            raise ModelError(misshapen)
        for method, candidates in _OPTIONAL.items():
            if found := self._first(candidates, value):
                methods[method] = found

        # The model's arrays that the methods close over become the parts, and the first arguments of every method.
        parts = list({id(c): c for traced in methods.values() for c in traced.consts if is_traced(c)}.values())
        shapes = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in parts]
        opened = {
            method: jax.make_jaxpr(partial(_call, each, parts))(shapes, value) for method, each in methods.items()
        }
        return Supplied(name, _is_discrete(self.distribution), records, opened), parts

    def _traced(self, method: Callable[[Any, Array], Array], value: jax.ShapeDtypeStruct) -> ClosedJaxpr:
        """On a copy, so that nothing that the object stores outlives the trace."""
        return jax.make_jaxpr(lambda value: jnp.asarray(method(copy(self.distribution), value), float))(value)

    def _first(self, candidates: Iterable[Callable[..., Array]], value: jax.ShapeDtypeStruct) -> ClosedJaxpr | None:
        for method in candidates:
            try:
                return self._traced(lambda d, value, f=method: jnp.broadcast_to(f(d, value), value.shape), value)  # type: ignore[misc]
            except _LACKING:
                continue
        return None


def _call(traced: ClosedJaxpr, parts: list[Array], given: list[Array], value: Array) -> Array:
    replacing = dict(zip(map(id, parts), given, strict=True))
    return jax.core.eval_jaxpr(traced.jaxpr, [replacing.get(id(const), const) for const in traced.consts], value)[0]


def _is_discrete(d: Any) -> bool:
    try:
        return bool(d.is_discrete)
    except _LACKING:
        return False


def _log_prob(d: Any, value: Array) -> Array:
    """-inf outside the support, which not every object checks."""
    possible = d.support(value) if callable(getattr(d, "support", None)) else True
    if _is_discrete(d):
        possible, value = possible & (value == jnp.round(value)), value.astype(int)
    result = d.log_prob(value)
    return jnp.where(possible, result, -jnp.inf) if jnp.shape(result) == value.shape else result


def _moment(name: str, d: Any, _: Array) -> Array:
    moment = getattr(d, name)
    return moment() if callable(moment) else moment


def _enumerated(name: str, d: Any, value: Array) -> Array:
    """For categories, whose mean NumPyro leaves undefined."""
    levels = jnp.reshape(d.enumerate_support(expand=False), (-1, 1))
    if len(levels) > _MOST_LEVELS:
        raise NotImplementedError
    chances = jnp.exp(jax.vmap(lambda level: d.log_prob(jnp.broadcast_to(level, value.shape)))(levels))
    mean = (chances * levels).sum(0)
    return mean if name == "mean" else (chances * (levels - mean) ** 2).sum(0)


def _sample(d: Any, seeds: Array) -> Array:
    def draw(seed: Array) -> Array:
        key = jax.random.key(seed.astype(np.int64))
        return d.sample(seed=key) if "seed" in inspect.signature(d.sample).parameters else d.sample(key)

    if jax.eval_shape(draw, seeds[0]).size == len(seeds):
        return draw(seeds[0]).ravel()
    return jax.vmap(draw)(seeds).ravel()  # one law for all records, from which each needs a draw of its own


def _complement(log_chance: Array) -> Array:
    return jnp.log(-jnp.expm1(log_chance))


# Ways to get each further method, the most accurate first. All take one value a record.
_OPTIONAL: dict[str, list[Callable[..., Array]]] = {
    "log_cdf": [
        lambda d, value: d.log_cdf(value),
        lambda d, value: jnp.log(d.cdf(value)),
        lambda d, value: _complement(d.log_survival(value)),
    ],
    "log_survival": [
        lambda d, value: d.log_survival(value),
        lambda d, value: d.log_survival_function(value),
        lambda d, value: _complement(d.log_cdf(value)),
        lambda d, value: jnp.log1p(-d.cdf(value)),
    ],
    "mean": [partial(_enumerated, "mean"), partial(_moment, "mean")],
    "variance": [partial(_enumerated, "variance"), partial(_moment, "variance")],
    "sample": [_sample],
}
