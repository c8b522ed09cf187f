"""Randomly shifted rank-1 lattices for integrals over the whole of R^d.

The points pass through a stretched logistic quantile function, whose tails are heavier than any posterior under a
normal prior. The weighted integrand then vanishes smoothly on the unit cube's faces, and on such periodic functions a
lattice converges much faster than Sobol points do.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbql.runtime.lanes import map_last
from jaxbql.runtime.staging import AnyArray

_EDGE = 1e-15  # keeps a point off the cube's faces, where its image is infinite
_UNIFORM_WEIGHT, _FIRST_UNIFORMS = 0.1, 8  # the share of the variance that each is taken to have, less for later ones


class Dimensions(NamedTuple):
    effects: int
    uniforms: int = 0  # further ones, which stay in the unit cube


class Lattice(NamedTuple):
    """The points i x generator, modulo 1, for i below `points`. With no points it stands for the rule's grid."""

    points: AnyArray
    generator: AnyArray  # one entry for each effect, then for each uniform
    width: AnyArray  # a point p goes to width x sinh(tail x logit(p)) / tail
    tail: AnyArray


def _map_for(count: int, d: int) -> tuple[float, float]:
    """The width and tail. A denser lattice can afford to reach further out, where the error lies.

    The constants gave the least error over rich, sparse and kinked designs with up to eight effects.
    """
    reach = 0.55 * count ** (0.5 / d)
    heaviness = min(max((reach - 1.2) / 0.8, 0.01), 1)
    return min(reach, 1.6) * (1 - 0.2 * heaviness), 0.35 * heaviness


def _in_cube(lattice: Lattice, shift: Array, index: Array, axes: slice) -> Array:
    moved = lattice.generator[axes, None] * index + shift[axes, None]
    return jnp.clip(moved - jnp.floor(moved), _EDGE, 1 - _EDGE)


def uniforms(lattice: Lattice, shift: Array, index: Array, d: int) -> Array:
    """The coordinates after the first d, each folded about its middle, which makes any integrand periodic."""
    p = _in_cube(lattice, shift, index, slice(d, None))
    return jnp.minimum(2 * jnp.minimum(p, 1 - p), 1 - _EDGE)


def nodes(lattice: Lattice, shift: Array, index: Array, d: int) -> tuple[Array, Array]:
    """The points (d, n) with these numbers, on the real line, and their log weights up to a constant."""
    p = _in_cube(lattice, shift, index, slice(d))
    grown = jnp.exp(lattice.tail * _log(p / (1 - p)))
    slopes = (grown + 1 / grown) / (8 * p * (1 - p))
    log_weight = jnp.where(index < lattice.points, _log(functools.reduce(jnp.multiply, slopes)), -jnp.inf)
    return lattice.width / (2 * lattice.tail) * (grown - 1 / grown), log_weight


def _log(array: Array) -> Array:
    return map_last(jnp.log, array, mapped=(True,))


@functools.lru_cache(256)
def construct(count: int, d: int, uniforms: int = 0) -> Lattice:
    """A lattice whose size is the largest prime up to `count`.

    Each component of the generator minimises the mean squared error over shifts, given those before it, for a normal
    integrand with some roughness added. Ordered by a primitive root, all candidates are one circular convolution.
    """
    n = next(m for m in range(count, 1, -1) if _factors(m) == [m])
    root = next(g for g in range(2, n) if all(pow(g, (n - 1) // q, n) != 1 for q in _factors(n - 1)))
    powers = np.ones(1, np.int64)
    while len(powers) < n - 1:
        powers = np.append(powers, powers * pow(root, len(powers), n) % n)[: n - 1]

    p = (np.arange(n) + 0.5) / n
    width, tail = _map_for(count, d)
    stretched = tail * np.log(p / (1 - p))
    bump = np.exp(-((width * np.sinh(stretched) / tail) ** 2) / 2) * np.cosh(stretched) / (p * (1 - p))
    spectrum = np.abs(np.fft.rfft(bump / bump.sum())) ** 2
    spectrum[1:] += 0.1 * spectrum[1] / np.arange(1, len(spectrum)) ** 2
    kernel = (n * np.fft.irfft(spectrum, n))[powers]

    rough = 6 * (powers / n * (powers / n - 1) + 1 / 6)  # for a uniform, whose integrand is steep at the cube's faces
    further = (1 + _UNIFORM_WEIGHT / max(j / _FIRST_UNIFORMS, 1) * rough for j in range(uniforms))

    generator, product = [1], kernel
    for added in itertools.chain([kernel] * (d - 1), further):
        size = 4 << n.bit_length() - 1  # a power of two, which holds the kernel twice over
        errors = np.fft.irfft(np.fft.rfft(np.tile(added, 2), size) * np.fft.rfft(product, size).conj(), size)[: n - 1]
        best = int(np.argmax(errors <= errors.min() + 1e-11 * np.abs(errors).max()))  # ties break alike everywhere
        generator.append(int(powers[best]))
        product = product * np.roll(added, -best)
    return Lattice(np.int64(n), np.array(generator) / n, np.float64(width), np.float64(tail))


def of_sizes(counts: np.ndarray, dimensions: Dimensions) -> Lattice:
    """`construct` for each of `counts`, with rows first."""
    sizes, which = np.unique(counts, return_inverse=True)
    each = [construct(int(size), *dimensions) for size in sizes]
    return Lattice(*(np.array(field)[which] for field in zip(*each, strict=True)))


def _factors(n: int) -> list[int]:
    divisor = next((k for k in range(2, math.isqrt(n) + 1) if n % k == 0), n)
    return [divisor, *_factors(n // divisor)] if n > 1 else []


def shifts(seeds: Array, lattice: Lattice) -> Array:
    """Uniform shifts (d, n), unrelated for any two seeds (n,) or sizes of lattice.

    With one shift for all, the subjects' errors would add up instead of cancelling. The mixer is SplitMix64.
    """
    state = seeds.astype(np.uint64) * np.uint64(1024) + np.arange(len(lattice.generator), dtype=np.uint64)[:, None]
    for addend in (np.uint64(1), lattice.points.astype(np.uint64)):
        state = (state + addend) * np.uint64(0x9E3779B97F4A7C15)
        for bits, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ (state >> np.uint64(bits))) * np.uint64(multiplier)
    return (state >> np.uint64(11)) * 2.0**-53
