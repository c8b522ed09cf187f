"""Residual laws: what a model function returns."""

import numbers
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbql.errors import ModelError
from jaxbql.modeling.correlations import Correlation, Serial, between_endpoints
from jaxbql.modeling.scaled import Scaled
from jaxbql.modeling.tails import StandardNormal, StandardT
from jaxbql.modeling.terms import Family


@runtime_checkable
class Law(Protocol):
    """The law of one endpoint's records, given the random effects."""

    corr: Correlation | None  # what ties its records to each other, or to those of other laws

    def split(self, records: int) -> tuple[Family, list[Array]]:
        """Its family and that family's parts, for a subject with this many records."""


class ScaledLaw:
    """A prediction and a squared scale, each a scalar or one value a record."""

    def __init__(
        self,
        family: Scaled,
        prediction: ArrayLike,
        add: ArrayLike | None,
        prop: ArrayLike | None,
        sd: ArrayLike | None,
        corr: Serial | None = None,
    ) -> None:
        if (sd is None) == (add is None and prop is None):
            raise ModelError(f"{type(self).__name__} needs either sd=, or add=, prop= or both.")
        if not isinstance(corr, Serial | None):
            raise ModelError(f"corr= of {type(self).__name__} takes Serial(phi). To correlate endpoints, use Joint.")
        self.family, self.prediction = family, jnp.asarray(prediction, float)
        self.variance = _variance(self.prediction, add if sd is None else sd, prop)
        self.corr: Correlation | None = None if corr is None else corr.correlation()

    def split(self, records: int) -> tuple[Family, list[Array]]:
        for part in (self.prediction, self.variance):
            if part.shape not in ((), (records,)):
                raise ModelError(
                    f"returns a law of shape {part.shape}. Its prediction and scale must each be a scalar or have the "
                    f"shape of subject.time, here ({records},)."
                )
        return self.family, [self.prediction, self.variance]


@jax.jit
def _variance(prediction: Array, add: ArrayLike | None, prop: ArrayLike | None) -> Array:
    if prop is None:
        return jnp.asarray(add, float) ** 2
    # An undefined prediction on a record that is not scored must not spoil the gradient by prop.
    scaled = prop * jnp.where(jnp.isfinite(prediction), prediction, 0.0)
    return scaled**2 if add is None else scaled**2 + add**2


class Normal(ScaledLaw):
    """Normal about `mean`, with variance add^2 + (prop x mean)^2, or with standard deviation `sd`."""

    def __init__(
        self,
        mean: ArrayLike,
        *,
        add: ArrayLike | None = None,
        prop: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        corr: Serial | None = None,
    ) -> None:
        super().__init__(Scaled(StandardNormal()), mean, add, prop, sd, corr)


class LogNormal(ScaledLaw):
    """log(value) is normal about log(`median`) with standard deviation `sd`. Values and limits are not logged."""

    def __init__(self, median: ArrayLike, *, sd: ArrayLike, corr: Serial | None = None) -> None:
        super().__init__(Scaled(StandardNormal(), logged=True), median, None, None, sd, corr)


class StudentT(ScaledLaw):
    """Student's t about `mean` with fixed `df`. `add`, `prop` and `sd` give its scale, as for `Normal`."""

    def __init__(
        self,
        mean: ArrayLike,
        *,
        df: float,
        add: ArrayLike | None = None,
        prop: ArrayLike | None = None,
        sd: ArrayLike | None = None,
    ) -> None:
        if not isinstance(df, numbers.Real) or not 0.5 <= df <= 1000:
            raise ModelError("StudentT's df must be a plain number from 0.5 to 1000; it cannot be estimated.")
        super().__init__(Scaled(StandardT(float(df))), mean, add, prop, sd)


class Joint(Mapping[Any, Law]):
    """`laws` by DVID, whose standardised residuals are correlated where they are measured at the same time.

    `corr` is one number, or a matrix in the order of `laws`. Further endpoints can stand beside these, as in
    `{**Joint(...), 3: law}`.
    """

    def __init__(self, laws: Mapping[Any, Normal | LogNormal], corr: ArrayLike) -> None:
        if not isinstance(laws, Mapping) or len(laws) < 2:
            raise ModelError("Joint needs a dict of two or more laws, keyed by the values of DVID.")
        for key, law in laws.items():
            if not isinstance(law, Normal | LogNormal) or law.corr is not None:
                raise ModelError(
                    f"Joint takes Normal and LogNormal laws without a correlation of their own, but that of DVID {key} "
                    f"is not one. Put it beside them, as in {{**Joint(...), {key!r}: law}}."
                )
        self._laws = {key: copy(law) for key, law in laws.items()}
        shared = between_endpoints(corr, len(laws))
        for place, law in enumerate(self._laws.values()):
            law.corr = shared._replace(place=place)

    def __getitem__(self, key: Any) -> Law:
        return self._laws[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._laws)

    def __len__(self) -> int:
        return len(self._laws)
