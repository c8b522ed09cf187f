"""Standard normal and Student t distributions on the log scale, accurate far into the tails with their derivatives."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbql.runtime.fusion import apart

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2
_MEDIAN_T = math.sqrt(2 * math.log(2))
_SMALL_TAIL = 1e-4  # below this, log(1 - tail) loses digits, and four terms of its series are exact to rounding
# (a + 4) (pdf(a) / cdf(-a) - a) as a polynomial in (4 - a) / (4 + a), highest power first: a Chebyshev fit on
# a >= 0, good to 1e-15. Fitting the excess over a, not the ratio, spares the derivatives any cancellation.
_MILLS = [
    3.906712967311203e-08,
    1.2092741813972729e-07,
    -2.840160156557348e-07,
    -1.3026750419349112e-06,
    6.64097633122134e-07,
    7.464075733574268e-06,
    1.9553370535177906e-06,
    -3.100583401010301e-05,
    -2.5961055667514493e-05,
    0.00010437477735623804,
    0.00015051197961748144,
    -0.0002890349979157961,
    -0.000665557250982238,
    0.0005947679786218077,
    0.002485806198287187,
    -0.000373565759280009,
    -0.007961413170404778,
    -0.004488592869381738,
    0.020800454483315568,
    0.031656527751079556,
    -0.03370366766085787,
    -0.13822449149106505,
    -0.06751792792265662,
    0.40195670380644866,
    1.1822045015192792,
    1.804857155915768,
]


@dataclass(frozen=True)
class StandardNormal:
    def log_pdf(self, z: Array) -> Array:
        return -0.5 * z * z - _LOG_ROOT_TAU

    def log_cdf(self, z: Array) -> Array:
        return _normal_log_cdf(z)

    def cdf_and_pdf(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from scipy import special

        return special.ndtr(z), np.exp(z * z / -2) / math.sqrt(2 * math.pi)

    def sample(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return generator.standard_normal(shape)

    def sample_above(self, generator: np.random.Generator, least: np.ndarray) -> np.ndarray:
        from scipy import special

        return -special.ndtri_exp(special.log_ndtr(-least) - generator.standard_exponential(least.shape))


def _normal_tail(z: Array) -> tuple[Array, Array]:
    """log cdf(z) and its derivative, the inverse Mills ratio."""
    left = z < 0
    a = jnp.where(left, -z, z)
    argument = 8 / (a + 4) - 1
    excess = jnp.full_like(a, _MILLS[0])
    for coefficient in _MILLS[1:]:
        excess = excess * argument + coefficient
    ratio = a + excess / (a + 4)
    log_pdf = StandardNormal().log_pdf(z)
    pdf = jnp.exp(log_pdf)
    tail = pdf / ratio
    logarithm = jnp.log(jnp.where(left, ratio, 1 - tail))
    right = jnp.where(tail < _SMALL_TAIL, -tail * (1 + tail * (1 / 2 + tail * (1 / 3 + tail / 4))), logarithm)
    return jnp.where(left, log_pdf - logarithm, right), jnp.where(left, ratio, pdf) / jnp.where(left, 1.0, 1 - tail)


@jax.custom_jvp
def _normal_log_cdf(z: Array) -> Array:
    return apart(lambda z: _normal_tail(z)[0], z)


@_normal_log_cdf.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value, slope = _normal_tail(*primals)
    return value, slope * tangents[0]


@functools.cache
def _quantile_series() -> np.ndarray:
    """The polynomial of `normal_quantile`, highest power first. It is good to 1e-10."""
    from scipy import special

    def excess(argument: np.ndarray) -> np.ndarray:
        t = _MEDIAN_T * (2 / (argument + 1)) ** 2
        return t * (t + special.ndtri_exp(-t * t / 2)) - np.log(t)

    argument = np.polynomial.chebyshev.chebpts1(200)
    fit = np.polynomial.chebyshev.chebfit(argument, excess(argument), 16, w=(argument + 1) ** 2)
    return np.polynomial.chebyshev.cheb2poly(fit)[::-1]


@jax.custom_jvp
def normal_quantile(log_chance: Array) -> Array:
    """The z whose log CDF is given. For the smaller tail's t = sqrt(-2 log p), |z| = t - (log t + polynomial) / t."""
    left = log_chance < -math.log(2)
    t = jnp.sqrt(-2 * jnp.where(left, log_chance, jnp.log(jnp.maximum(-jnp.expm1(log_chance), 1e-300))))
    argument, excess = 2 * jnp.sqrt(_MEDIAN_T / t) - 1, jnp.zeros_like(t)
    for coefficient in _quantile_series():
        excess = excess * argument + coefficient
    return jnp.where(left, -1.0, 1.0) * (t * t - jnp.log(t) - excess) / t


normal_quantile.defjvps(lambda tangent, z, log_chance: jnp.exp(log_chance - StandardNormal().log_pdf(z)) * tangent)


@dataclass(frozen=True)
class StandardT:
    df: float

    def log_pdf(self, z: Array) -> Array:
        constant = math.lgamma((self.df + 1) / 2) - math.lgamma(self.df / 2) - math.log(self.df * math.pi) / 2
        return constant - (self.df + 1) / 2 * jnp.log(1 + z * z / self.df)

    def log_cdf(self, z: Array) -> Array:
        return _t_log_cdf(self, z)

    def cdf_and_pdf(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from scipy import special

        at_zero = 1 / (math.sqrt(self.df) * special.beta(0.5, self.df / 2))
        return special.stdtr(self.df, z), at_zero * (1 + z * z / self.df) ** (-(self.df + 1) / 2)

    def sample(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return generator.standard_t(self.df, shape)

    def sample_above(self, generator: np.random.Generator, least: np.ndarray) -> np.ndarray:
        from scipy import special

        return -special.stdtrit(self.df, special.stdtr(self.df, -least) * (1 - generator.random(least.shape)))


@functools.cache
def _t_series(df: float) -> np.ndarray:
    """Chebyshev coefficients of 2F1(df, 1; df/2 + 1; (1 - s)/2) on 0 <= s <= 1, from its series of positive terms."""

    def hypergeometric(argument: np.ndarray) -> np.ndarray:
        k = np.arange(2000)[:, None]
        return 1 + np.cumprod((df + k) / (df / 2 + 1 + k) * (1 - argument) / 4, axis=0).sum(0)

    return np.polynomial.chebyshev.chebinterpolate(hypergeometric, int(22 + 9 * df**0.25))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _t_log_cdf(law: StandardT, z: Array) -> Array:
    """cdf(-a) = pdf(a) sqrt(df + a^2) / df x 2F1(df, 1; df/2 + 1; (1 - s)/2), where s = a / sqrt(df + a^2)."""
    root = jnp.sqrt(law.df + z * z)
    argument = 2 * jnp.abs(z) / root - 1
    first, *rest = _t_series(law.df)
    nearer = further = jnp.zeros_like(z)
    for coefficient in reversed(rest):
        nearer, further = coefficient + 2 * argument * nearer - further, nearer
    log_tail = law.log_pdf(z) + jnp.log((first + argument * nearer - further) / (law.df / root))
    return jnp.where(z < 0, log_tail, jnp.log1p(-jnp.exp(log_tail)))


_t_log_cdf.defjvp(lambda law, p, t: ((v := _t_log_cdf(law, *p)), jnp.exp(law.log_pdf(*p) - v) * t[0]))
