"""Modes of the log joint density f(u) = conditional(u) - |u|^2 / 2, and Laplace's approximation at them.

Only first derivatives of the model are compiled. Its gradient at the 2d + 1 points u and u +- h s_k, where the s_k
whiten the posterior, gives the Hessian and the one contraction of third derivatives that the Laplace score needs.
Subjects are on the last axis throughout.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbql.quadrature.integrand import Integrand
from jaxbql.quadrature.matrices import apply, identity_like, log_determinant, product, transpose, whiten
from jaxbql.runtime.fusion import Store, storing
from jaxbql.runtime.staging import AnyArray, Tree

MOST_MODES = 4
_MOST_STEPS = 300
_STENCIL, _NOISY_STENCIL = 1e-3, 1e-2  # h, in posterior SDs: it balances an error of h^2 against noise / h^2
_LEAST_CURVATURE = 1e-3  # of the prior's, so that a step is at most 30 prior SDs long before it is limited
_OFF_A_SADDLE = 0.3  # posterior SDs to step along a direction that curves upward
_LONGEST_STEP = 3.0  # in prior SDs
_NOISY_TOLERANCE = 1e-8  # a solver's noise allows no closer approach
_NEARLY_THERE, _NOISE = 1e-5, 1e-3  # with so little to gain, a fall of up to _NOISE is no reason to refuse a step
_MOST_POLISHING = 4  # such steps
_STALLED = 1e-4  # a refused step that promised no more than this ends the search
_CLOSE = 1e-2  # with more to gain, the search stopped at a kink, which Newton's step would overshoot
_SAME_MODE = 1.0  # squared distance, in posterior SDs, within which two searches have found one mode
_HEADING_IN = 9.0  # and within which a search is bound for a mode already known
_FAR = 4.0  # prior SDs
_SHARE_DF, _NO_MODE = 10, -1e30
NEGLIGIBLE = np.log(1e-6)  # share of the highest mode's mass


class Peak(NamedTuple):
    centre: AnyArray  # (d, n)
    scale: AnyArray  # (d, d, n), upper triangular: scale scale' is the inverse of minus the Hessian
    height: AnyArray  # f at the centre; NaN where the search failed
    log_mass: AnyArray  # Laplace's approximation to the log of the integral
    score: AnyArray  # (p, n): its derivative by x
    drift: AnyArray  # (d, p, n): the centre's derivative by x


class _Probe(NamedTuple):
    centre: Array
    scale: Array
    height: Array
    gradient: Array  # (d + p, n)
    cross: Array  # (p, d, n): the gradient by x, differentiated along the columns of scale
    third: Array  # (d + p, n): the gradient, differentiated twice along each column and summed
    step: Array  # Newton's
    gain: Array  # the step's squared length in posterior SDs
    error: Array  # that, plus how far the stencil was from whitening the Hessian


def _for_stencil(x: Array, data: Tree, d: int) -> tuple[Array, Tree]:
    """A copy for each point of the stencil. Made outside the loop, it is stored, which keeps the loop vectorised."""
    return jax.tree.map(lambda array: jnp.tile(array, 2 * d + 1), (x, data))


def _probe(integrand: Integrand, x: Array, data: Tree, centre: Array, scale: Array, stored: Store) -> _Probe:
    d, n = centre.shape
    h = _NOISY_STENCIL if integrand.traits.noisy else _STENCIL
    u = centre[:, None] + h * jnp.concatenate([jnp.zeros((d, 1, n)), scale, -scale], axis=1)
    value, slopes = integrand.slopes(x, stored(u.reshape(d, -1)), data)
    slopes = stored(slopes.reshape(-1, 2 * d + 1, n) - jnp.pad(u, ((0, len(x)), (0, 0), (0, 0))))
    gradient = slopes[:, 0]
    ahead, behind = (slopes[:, 1 : d + 1] - slopes[:, :1]) / h, (slopes[:, :1] - slopes[:, d + 1 :]) / h

    # A lag time puts kinks in f. Where one lies inside the stencil, the difference on its other side is the clean one.
    white_ahead, white_behind = product(transpose(scale), ahead[:d]), product(transpose(scale), behind[:d])
    size_ahead, size_behind = (white_ahead**2).sum(0), (white_behind**2).sum(0)
    kinked = ((white_ahead - white_behind) ** 2).sum(0) > 0.25 * (1 + jnp.minimum(size_ahead, size_behind))
    share = jnp.where(kinked, size_ahead < size_behind, 0.5)
    curvature = -(share * white_ahead + (1 - share) * white_behind)
    curvature = (curvature + transpose(curvature)) / 2

    root, pivots = whiten(curvature, _LEAST_CURVATURE * (scale**2).sum(0))
    scale = product(scale, root)
    white = apply(transpose(scale), gradient[:d])
    white += jnp.where(pivots < 0, jnp.where(white < 0, -_OFF_A_SADDLE, _OFF_A_SADDLE), 0.0)
    gain = (white**2).sum(0)
    return _Probe(
        centre=centre,
        scale=scale,
        height=jnp.where(jnp.isfinite(gain), value[:n] - (centre**2).sum(0) / 2, jnp.nan),
        gradient=gradient,
        cross=product(stored(share * ahead[d:] + (1 - share) * behind[d:]), root),
        third=jnp.where(kinked, 0.0, ahead - behind).sum(1) / h,
        step=apply(scale, white),
        gain=gain,
        error=gain + ((curvature - identity_like(curvature)) ** 2).sum((0, 1)),
    )


def _peak(probe: _Probe, found: Array) -> Peak:
    d = len(probe.centre)
    close = probe.gain < _CLOSE
    pull = jnp.where(close, probe.gradient[:d] + probe.third[:d] / 2, 0.0)
    rise = jnp.where(close, (probe.gain + (probe.third[:d] * probe.step).sum(0)) / 2, 0.0)
    drift = product(probe.scale, transpose(probe.cross))
    height = jnp.where(found & jnp.isfinite(probe.height), probe.height, jnp.nan)
    return Peak(
        centre=probe.centre + jnp.where(close, probe.step, 0.0),
        scale=probe.scale,
        height=height,
        log_mass=height + rise + log_determinant(probe.scale),
        score=probe.gradient[d:] + probe.third[d:] / 2 + apply(transpose(drift), pull),
        drift=drift,
    )


class Start(NamedTuple):
    """Where a search begins, and when it may end."""

    centre: AnyArray  # (d, n)
    scale: AnyArray  # (d, d, n): a guess at the peak's, upper triangular
    tolerance: AnyArray  # on the squared distance from the mode, in posterior SDs
    known: tuple[AnyArray, AnyArray]  # a mode's centre and `whitener`, or zeros; a search bound for it gives NaN


class _Search(NamedTuple):
    best: _Probe
    radius: Array  # of the trust region, in prior SDs
    polished: Array  # steps taken when nearly there
    done: Array
    found: Array
    steps: Array


def climb(integrand: Integrand, data: Tree, live: Array, x: Array, start: Start) -> Peak:
    """The mode that Newton's method in a trust region reaches from `start`, at x (p, n)."""
    ready = integrand.ready(x, data)
    (d, n), p = start.centre.shape, len(ready.x)
    x, data = _for_stencil(ready.x, ready.data, d)
    tolerance = jnp.maximum(start.tolerance, _NOISY_TOLERANCE if integrand.traits.noisy else 0.0)

    def advance(search: _Search) -> _Search:
        best = search.best
        length = jnp.sqrt((best.step**2).sum(0))
        part = jnp.where(length > search.radius, search.radius / length, 1.0)
        trial = _probe(integrand, x, data, best.centre + part * best.step, best.scale, storing(search.steps))
        better = ~search.done & (trial.height > best.height - jnp.where(best.gain < _NEARLY_THERE, _NOISE, 0.0))
        best = jax.tree.map(lambda new, old: jnp.where(better, new, old), trial, best)
        polished = search.polished + (better & (best.gain < _NEARLY_THERE))
        arrived = jnp.where(
            better, (best.error < tolerance) | (polished > _MOST_POLISHING), part * best.gain < _STALLED
        )
        distance = (apply(start.known[1], best.centre + best.step - start.known[0]) ** 2).sum(0)
        return _Search(
            best=best,
            radius=jnp.where(better, jnp.minimum(2 * search.radius, _LONGEST_STEP), part * length / 4),
            polished=polished,
            done=search.done | arrived | ((distance > 0) & (distance < _HEADING_IN)),
            found=search.found | (arrived & ~search.done),
            steps=search.steps + 1,
        )

    unknown = (jnp.zeros((*shape, n)) for shape in [(d + p,), (p, d), (d + p,), (d,), (), ()])
    blank = _Probe(start.centre, start.scale, jnp.full(n, -jnp.inf), *unknown)
    first = _Search(blank, jnp.ones(n), jnp.zeros(n, int), ~live, jnp.zeros(n, bool), jnp.zeros((), int))
    last = lax.while_loop(lambda search: ~search.done.all() & (search.steps < _MOST_STEPS), advance, first)
    peak = _peak(last.best, last.found)
    return peak._replace(score=ready.lift(peak.score[None])[0], drift=ready.lift(peak.drift))


def whitener(scale: AnyArray) -> AnyArray:
    """The inverse of an upper triangular scale (d, d, ...), by back substitution, in NumPy or JAX."""
    xp = scale.__array_namespace__()
    unit = np.eye(len(scale)).reshape(scale.shape[:2] + (1,) * (scale.ndim - 2))
    rows: list[AnyArray] = []
    for i in reversed(range(len(scale))):
        later = (scale[i, i + 1 :, None] * xp.stack(rows)).sum(0) if rows else 0.0
        rows.insert(0, (unit[i] - later) / scale[i, i])
    return xp.stack(rows)


def far_starts(centres: AnyArray, families: Sequence[int]) -> AnyArray:
    """Where to look for further modes, (n, starts, d), given one each (n, d): both ways along every family's axes.

    The further out the known mode lies, the further out another can lie and still matter.
    """
    xp, axes = centres.__array_namespace__(), np.unique(families)[:, None] == families
    radius = xp.sqrt(_FAR**2 + len(axes) * xp.nan_to_num((centres**2).mean(1)))
    return radius[:, None, None] * np.concatenate([1.0 * axes, -1.0 * axes])


def distinct(peaks: Peak, most: int) -> Peak:
    """The `most` highest distinct modes among searches on the second last axis, in NumPy or JAX.

    A place left over repeats the highest mode, with a log mass of -inf. If every search failed, it is NaN.
    """
    xp = peaks.height.__array_namespace__()
    height = xp.where(xp.isnan(peaks.log_mass), -np.inf, peaks.height)
    chosen: list[Peak] = []
    for _ in range(most):
        best = xp.arange(len(height))[:, None] == height.argmax(0)
        peak = Peak(*(xp.where(best, field, 0.0).sum(-2) for field in peaks))
        offsets = (whitener(peak.scale)[:, :, None] * (peaks.centre - peak.centre[:, None])).sum(1)
        if chosen:
            real = (height.max(0) > -np.inf) & (peak.log_mass > chosen[0].log_mass + NEGLIGIBLE)
            spare = chosen[0]._replace(log_mass=-np.inf)
            peak = Peak(*(xp.where(real, a, b) for a, b in zip(peak, spare, strict=True)))
        height = xp.where(best | ((offsets**2).sum(0) < _SAME_MODE), -np.inf, height)
        chosen.append(peak)
    return Peak(*(xp.stack(fields, axis=-2) for fields in zip(*chosen, strict=True)))


def rivalry(peaks: Peak) -> AnyArray:
    """What `share` needs for each of m modes, (m, d + 1, d + 1, m, n), in NumPy or JAX.

    For every mode, starting with its own, a matrix takes [1, u] to that mode's log height and to u in its SDs.
    """
    xp, inverse = peaks.height.__array_namespace__(), whitener(peaks.scale)
    height = xp.where(peaks.log_mass > -np.inf, peaks.height, _NO_MODE)
    first_row = xp.concatenate([height[None], xp.zeros_like(peaks.centre)])
    forms = xp.concatenate([first_row[None], xp.concatenate([-apply(inverse, peaks.centre)[:, None], inverse], axis=1)])
    return xp.stack([xp.roll(forms, j, axis=-2) for j in range(forms.shape[-2])])


def share(rivals: Array, u: Array) -> tuple[Array, Array]:
    """The log of one mode's share of the integrand at each of the nodes u (d, n), and its gradient by u.

    The shares add to one everywhere, so integrating each on its own nodes loses nothing. They are those of a mixture
    of t distributions: a mixture of normals would switch abruptly where a curved arm joins two narrow modes.
    """
    offsets = (rivals[:, 1:, 1:, None] * u).sum(2) + rivals[:, 1:, :1]
    spread, power = _SHARE_DF + (offsets**2).sum(1), (_SHARE_DF + len(u)) / 2
    log_shares = jax.nn.log_softmax(rivals[:, 0, :1] - power * jnp.log(spread), axis=0)
    pulls = (jnp.exp(log_shares) - np.eye(len(rivals), 1)) * 2 * power / spread
    return log_shares[0], (rivals[:, 1:, 1:, None] * (pulls[:, None] * offsets)[:, :, None]).sum((0, 1))
