"""Predictions and simulated values for every observation, at given random effects."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbql.errors import DataError, ModelError
from jaxbql.likelihood.engine import build
from jaxbql.likelihood.methods import NO_DRUG, refuse_rows
from jaxbql.likelihood.series import Series
from jaxbql.likelihood.study import Study
from jaxbql.modeling.model import Model
from jaxbql.modeling.scaled import NO_VARIANCE, Scaled
from jaxbql.modeling.supplied import Supplied
from jaxbql.modeling.terms import DENSITY, SKIP, Family, Terms
from jaxbql.pk.schedule import LONGEST_DELAY
from jaxbql.runtime.staging import take


def kernel_vector(model: Model, params: Mapping[str, ArrayLike] | None) -> np.ndarray:
    """The parameters as kernels read them, once they are known to be within their bounds."""
    checked = model.fix(model.named(model.complete(params)))
    return model.space.for_kernel(checked.complete(None))


class Predicted:
    """Every sampled row's law at standardised effects u (..., subjects, d), by default 0, and x (p,) or (..., p).

    Results are arrays (..., rows) in the order of `data.rows`, and NaN on the other rows.
    """

    def __init__(self, study: Study, x: np.ndarray, u: np.ndarray | None = None) -> None:
        u = np.zeros((study.data.n_subjects, max(study.effects, 1))) if u is None else u
        draws, engine = u.reshape(-1, *u.shape[-2:]), build(study, None)
        each_x = np.broadcast_to(x, (*u.shape[:-2], x.shape[-1])).reshape(len(draws), x.shape[-1])
        self._study, self._leading, self._outputs, self._named, summaries = study, u.shape[:-2], [], [], []
        for bucket in study.buckets:
            subjects = np.tile(bucket.subjects, len(draws))
            inputs = each_x.repeat(len(bucket.subjects), 0), draws[:, bucket.subjects].reshape(len(subjects), -1)
            live = np.ones(len(subjects), bool)
            outputs, summary, named = engine.run("laws", subjects, live, inputs, (), 1 * live)
            self._outputs.append(outputs)
            self._named.append(named)
            summaries.append(summary)
        self.value = self._by_row(lambda bucket, endpoint: summaries[bucket][endpoint][0])
        self.scale = np.sqrt(self._by_row(lambda bucket, endpoint: summaries[bucket][endpoint][1]))

    def named(self) -> dict[str, np.ndarray]:
        """The outputs that the model returns beside its laws."""

        def output(number: int) -> np.ndarray:
            return self._by_row(lambda bucket, _: self._named[bucket][number])

        return {name: output(number) for number, name in enumerate(self._study.snapshot.named)}

    def _by_row(self, results: Callable[[int, int], ArrayLike]) -> np.ndarray:
        """From `results(bucket, endpoint)`, which has a row for each draw of each subject."""
        study, count = self._study, math.prod(self._leading)
        whole = np.full((count, len(study.endpoint)), np.nan)
        for number, bucket in enumerate(study.buckets):
            for endpoint in range(len(study.families)):
                own = bucket.observed & (study.endpoint[bucket.rows] == endpoint)
                part = np.reshape(results(number, endpoint), (count, len(own), -1))
                whole[:, bucket.rows[own]] = np.broadcast_to(part, (count, *own.shape))[:, own]
        return whole.reshape(*self._leading, -1)

    def _law(self, bucket: int, endpoint: int) -> tuple[Family, list[np.ndarray]]:
        families = self._study.buckets[bucket].snapshot.families
        return list(families.values())[endpoint], self._outputs[bucket].laws[endpoint]

    def log_terms(self, terms: Terms) -> np.ndarray:
        """Each record's term under its own law, whatever the others' values."""

        def results(bucket: int, endpoint: int) -> ArrayLike:
            family, parts = self._law(bucket, endpoint)
            rows = np.tile(self._study.buckets[bucket].rows, (math.prod(self._leading), 1))
            own = take(terms._replace(role=np.where(self._study.endpoint == endpoint, terms.role, SKIP)), rows)
            return log_terms_by_draw(family, parts, own if family.has_tails else own._replace(side=None))

        return self._by_row(results)

    def draws(self, generator: np.random.Generator) -> np.ndarray:
        """A value for each record whose law is a `Distribution`."""

        def results(bucket: int, endpoint: int) -> ArrayLike:
            (family, parts), (subjects, records) = self._law(bucket, endpoint), self._study.buckets[bucket].rows.shape
            shape = math.prod(self._leading) * subjects, records
            if not isinstance(family, Supplied):
                return np.full(shape, np.nan)
            if "sample" not in family.methods:
                raise ModelError(f"Simulation needs a sample method, which this {family.name} lacks. Give it one.")
            return values_by_draw(family, parts, generator, shape[0])

        return self._by_row(results)

    def correlations(self) -> Iterator[tuple[Series, np.ndarray]]:
        """Each correlation's series, and its values (subjects, k)."""
        buckets = self._study.buckets
        order = np.argsort(np.concatenate([bucket.subjects for bucket in buckets]))
        for k, series in enumerate(self._study.series):
            each = zip(self._outputs, buckets, strict=True)
            yield series, np.concatenate([own.correlations[k][: len(bucket.rows)] for own, bucket in each])[order]


@partial(jax.jit, static_argnums=0)
def log_terms_by_draw(family: Family, parts: list[Array], terms: Terms) -> Array:
    return jax.vmap(family.log_terms)(parts, terms)


def values_by_draw(family: Supplied, parts: list[np.ndarray], generator: np.random.Generator, draws: int) -> Array:
    """A value for each record, where each of the parts has a row for each draw."""
    return _sample(family, parts, generator.integers(2**52, size=(draws, family.records)).astype(float))


@partial(jax.jit, static_argnums=0)
def _sample(family: Supplied, parts: list[Array], seeds: Array) -> Array:
    return jax.vmap(partial(family.call, "sample"))(parts, seeds)


def require_finite(study: Study, values: np.ndarray, when: str, among: np.ndarray | None = None) -> None:
    bad = ~np.isfinite(values).reshape(-1, values.shape[-1]).all(0)
    bad &= study.data.rows.evid == 0 if among is None else among
    if bad.any():
        problem = f"{study.model.name}() gives no finite result {when}: {_causes(study, int(bad.argmax()))}"
        refuse_rows(study.data, bad, problem, ModelError)


def _causes(study: Study, row: int) -> str:
    """What can make this row's prediction NaN, of all that the model and its subject's doses allow."""
    rows, usage = study.data.rows, study.snapshot.usage
    causes = ["look for a division by zero, the log or root of a negative number, or a value in the wrong units."]
    if study.snapshot.noisy:
        causes = [
            "the ODE solver failed or the model is undefined there. Check the values, or try stiff=True or more "
            "max_steps."
        ]
        if rows.ss[rows.subject == rows.subject[row]].any():
            causes += ["There is no steady state if doses outrun a saturable elimination, or a state only grows."]
            if usage.switches:
                causes += ["A steady state reads the rates at times before its row; jnp.maximum(t, 0) holds them."]
    if usage.delays:
        causes += ["A lag= or f= below 0 gives none, nor does a rate= or duration= of 0 or less."]
        if rows.subject[row] in study.limited_delays:
            causes += [f"At steady state, the lag plus the duration must stay under {LONGEST_DELAY} times II."]
    return " ".join(causes)


def simulate_values(
    study: Study, x: np.ndarray, generator: np.random.Generator, count: int, floor: np.ndarray | float = -np.inf
) -> np.ndarray:
    """Uncensored values (count, rows) for new subjects under the study's design, each conditioned on its `floor`."""
    return values_about(study, Predicted(study, x, new_effects(study, generator, count)), generator, floor)


def new_effects(study: Study, generator: np.random.Generator, count: int) -> np.ndarray:
    return generator.standard_normal((count, study.data.n_subjects, max(study.effects, 1)))


def values_about(
    study: Study, predicted: Predicted, generator: np.random.Generator, floor: np.ndarray | float = -np.inf
) -> np.ndarray:
    """A draw from each of the laws in `predicted` (count, rows), whose correlations must be alike in every row."""
    floor = np.broadcast_to(floor, study.endpoint.shape)
    scaled = [(family, own) for family, own in study.rows_by_family() if isinstance(family, Scaled)]
    z, values = np.zeros_like(predicted.value), predicted.draws(generator)
    for family, own in scaled:
        least = family.residual(floor[own], predicted.value[:, own], predicted.scale[:, own])
        z[:, own] = family.variates(generator, least)
    for series, correlation in predicted.correlations():
        series.refuse_faults(study.data, correlation)
        series.correlate(study.data, correlation, z)
    for family, own in scaled:
        values[:, own] = family.value(z[:, own], predicted.value[:, own], predicted.scale[:, own])
    values = np.where((values == -np.inf) & np.isfinite(study.data.assay_limits()[0]), NO_DRUG, values)
    require_finite(study, values, "for a simulated subject")
    return values


def is_certain(study: Study, predicted: Predicted) -> np.ndarray:
    """Rows whose law has no spread."""
    return study.scaled & (
        (predicted.scale**2 <= NO_VARIANCE) | (predicted.value <= np.where(study.logged, 0, -np.inf))
    )


def refuse_correlations(study: Study, x: np.ndarray) -> None:
    for series, values in Predicted(study, x).correlations() if study.series else ():
        series.refuse_faults(study.data, values)


def refuse_start(study: Study, terms: Terms) -> None:
    """Check the correlations at the starting values, and the records that no parameters are likely to explain.

    Those are values outside a `Distribution`'s support, or measured before any dose under proportional or log error.
    """
    rows, x = study.data.rows, study.model.space.for_kernel(study.model.complete(None))
    refuse_correlations(study, x)
    first_dose = np.full(study.data.n_subjects, np.inf)
    np.minimum.at(first_dose, rows.subject[rows.amt > 0], rows.time[rows.amt > 0])
    early = (terms.role == DENSITY) & (rows.time <= first_dose[rows.subject])
    if (suspects := np.where(study.scaled, early & study.snapshot.usage.dosed, terms.role == DENSITY)).any():
        refuse_impossible(study, terms, x, suspects)


def refuse_impossible(study: Study, terms: Terms, x: np.ndarray, among: np.ndarray) -> None:
    """Name one of the rows in `among` that the model cannot score at eta = 0, if there is one."""
    predicted, among = Predicted(study, x), among & (terms.role != SKIP)
    certain = is_certain(study, predicted)
    problem = (
        "the model predicts zero here with no residual error, so a measured value has no density. If the sample "
        "precedes any drug, mark it as BQL or remove it; otherwise add an additive error, or check the doses, "
        "the lag time and the starting values."
    )
    refuse_rows(study.data, among & certain & (terms.role == DENSITY), problem, DataError)
    require_finite(study, predicted.value + predicted.scale, "at the starting values", among & ~certain & study.scaled)
    if (supplied := among & ~study.scaled).any():
        problem = (
            f"this record has no probability under the Distribution of {study.model.name}() at the starting values. "
            "Counts are whole numbers, and categories start at 0. If the value is possible, start nearer the data."
        )
        refuse_rows(study.data, supplied & ~np.isfinite(predicted.log_terms(terms)), problem, ModelError)
