"""What a record contributes to the likelihood, and what a law must offer to score it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxbql.runtime.staging import AnyArray

SKIP, DENSITY, CENSORED = 0, 1, 2


class Terms(NamedTuple):
    """What each record contributes: its density at `near`, or its probability between `near` and `far`.

    In a kernel, a field that no record needs may be None.
    """

    role: AnyArray  # SKIP, DENSITY or CENSORED
    near: AnyArray
    side: AnyArray  # 1 if a censored value lies below `near`, -1 if above
    far: AnyArray  # infinite where the interval is open
    floor: AnyArray  # the record is conditioned on lying above this; -inf if it is not


class Family(Protocol):
    """The part of a law that is no array. It is hashable, and its `repr` determines what it computes.

    `parts` are the arrays that the model computes for it, for one subject.
    """

    @property
    def logged(self) -> bool:
        """Whether it is a law of the value's logarithm."""

    @property
    def has_tails(self) -> bool:
        """Whether it can score a censored record."""

    @property
    def has_mean(self) -> bool:
        """Whether it gives a prediction."""

    @property
    def discrete(self) -> bool:
        """Whether its values are whole numbers."""

    def log_terms(self, parts: Sequence[Array], terms: Terms) -> Array:
        """Each record's own log density or log probability, (records,); 0 where it is skipped."""

    def summary(self, parts: Sequence[Array]) -> tuple[Array, Array]:
        """A prediction and a squared scale, each a scalar or one value a record. They are NaN if there is none."""


def log_share_above(log_less: Array, log_whole: Array, closed: Array) -> Array:
    """log(1 - less / whole) where `closed`, and 0 elsewhere: what a second limit takes from a tail's probability."""
    gap = jnp.where(closed, jnp.minimum(log_less - log_whole, -1e-300), -1.0)
    return jnp.where(closed, jnp.log(-jnp.expm1(gap)), 0.0)
