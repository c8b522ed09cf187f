"""From the moments that a rule's nodes measure to a better frame, in NumPy or JAX."""

from typing import NamedTuple

import jax
import numpy as np

from jaxbql.quadrature.frames import Frame, root_inverse
from jaxbql.quadrature.integrand import Traits
from jaxbql.quadrature.matrices import diagonal, identity_like, inverse, product, transpose, whiten
from jaxbql.runtime.staging import AnyArray, group_sums, namespace

_INFORMED = 0.03  # squared distance of a posterior's mean and variance from the prior's that is more than noise
_WELL_MEASURED = 8  # effects
_CURVED = 5.0  # the `roughness` of a thin curved sheet
_FELT = 0.01  # the data's information on an effect, over the prior's, above which it is worth holding there


class Moments(NamedTuple):
    """What one site's nodes u = centre + S z measure of its posterior.

    The integrand's gradient is q by u and s by x, and g = q - u is that of the log joint density. Shifting the nodes
    changes each one's score by a multiple of g, and widening them along their axis k by one of c_k = z_k (S'g)_k.
    """

    mean: AnyArray  # (d,), of u
    pull: AnyArray  # (d,): the mean of q, which is the same but for noise
    scale: AnyArray  # (d, d): S
    covariance: AnyArray  # (3d, 3d + p): of z, q and c, with those and s
    sparse: AnyArray  # 1 / (2 n^2), where n is the effective number of nodes
    typical: AnyArray  # (d, p): the derivative of the typical values m by x


class _Covariances(NamedTuple):
    """Each of the two quantities in its name, with the sites on the last axis."""

    uu: AnyArray
    qq: AnyArray
    gq: AnyArray
    gu: AnyArray
    gg: AnyArray
    gs: AnyArray
    cc: AnyArray
    cg: AnyArray
    cs: AnyArray


def _sites_last(moments: Moments) -> tuple[Moments, _Covariances]:
    moments = jax.tree.map(lambda array: namespace(array).moveaxis(array, 0, -1), moments)
    d, scale, all_ = len(moments.mean), moments.scale, moments.covariance
    z, q, c, s = slice(d), slice(d, 2 * d), slice(2 * d, 3 * d), slice(3 * d, None)
    fill = identity_like(scale) * moments.sparse  # keeps the covariance of a few nodes from being singular
    uu, uq = product(product(scale, all_[z, z] + fill), transpose(scale)), product(scale, all_[z, q])
    gq, gu = all_[q, q] - uq, transpose(uq) - uu
    gs, cg = all_[q, s] - product(scale, all_[z, s]), all_[c, q] - product(all_[c, z], transpose(scale))
    return moments, _Covariances(uu, all_[q, q], gq, gu, gq - gu + fill, gs, all_[c, c] + fill, cg, all_[c, s])


def _steadied(covariance: AnyArray, moments: Moments) -> AnyArray:
    """Drawn toward the nodes' own covariance, as if by a prior, where the effects are too many for the nodes."""
    d, nodes = len(covariance), (2 * moments.sparse) ** -0.5
    prior = d * max(d - _WELL_MEASURED, 0) / 4
    return (nodes * covariance + prior * product(moments.scale, transpose(moments.scale))) / (nodes + prior)


def _roughness(cov: _Covariances) -> AnyArray:
    return (cov.gg * cov.uu).sum((0, 1)) / len(cov.gg)


@np.errstate(all="ignore")
def roughness(moments: Moments) -> AnyArray:
    """The mean square of g, in the posterior's own SDs. It is 1 for a normal, and large for a thin curved sheet."""
    return _roughness(_sites_last(moments)[1])


def shift_scores(
    traits: Traits, moments: Moments, share: np.ndarray, owner: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By subject, the score (n, d) and observed information (n, d, d) for a shift of the prior's mean of u.

    They are the posterior's mean, and the identity less its covariance. Along an effect that the data hardly feel,
    those are mostly noise, and equal moments of q take their place. `share` is each site's of its `owner`.
    """
    d, count = traits.d, owner[-1] + 1

    def mixed(values: np.ndarray) -> np.ndarray:
        own = share.reshape(-1, *[1] * (values.ndim - 1))
        return group_sums(np.where(own > 0, own * values, 0), owner, count)

    mean, pull, scale = mixed(moments.mean), mixed(moments.pull), moments.scale
    apart, pulled = (moments.mean - mean[owner])[..., None], (moments.pull - pull[owner])[:, None]
    uu = mixed(scale @ moments.covariance[:, :d, :d] @ scale.swapaxes(1, 2) + apart * apart.swapaxes(1, 2))
    uq = mixed(scale @ moments.covariance[:, :d, d : 2 * d] + apart * pulled)
    felt = mixed(np.diagonal(moments.covariance[:, d : 2 * d, d : 2 * d], 0, 1, 2) + moments.pull**2) > _FELT
    felt |= np.array(traits.sharp)
    information = np.where(felt[:, None], np.eye(d) - uu, -uq)
    own = np.abs(np.diagonal(information, 0, 1, 2))  # of two effects, the column of the less felt one is more precise
    information = np.where(own[:, None] <= own[..., None], information, information.swapaxes(1, 2))
    return np.where(felt, mean, pull), information


@np.errstate(all="ignore")
def fit_frames(traits: Traits, x: AnyArray, moments: Moments) -> Frame:
    """Frames on these moments at x (sites, p), with the motion that leaves the nodes' scores least varied.

    The posterior means of g and c are known, so a motion changes the nodes' scores but not the integral's. That fails
    along a jump, which g does not see. On a thin curved sheet, a motion that suits the nodes seen can be far off on an
    arm that they missed. In both cases the individual parameters are held exactly.

    An effect that the data hardly feel is centred by q, whose noise vanishes with its variance.
    """
    xp, root = namespace(x), traits.root_at(x.T)
    moments, cov = _sites_last(moments)
    unit, curved = identity_like(cov.uu), _roughness(cov) > _CURVED
    jumps = np.array(traits.sharp)[:, None] & (moments.mean**2 + (1 - diagonal(cov.uu)) ** 2 > _INFORMED)
    unfelt = diagonal(cov.qq) + moments.pull**2 < _FELT
    held = jumps | (curved & (diagonal(cov.qq) > _FELT))

    def regression(fixed: AnyArray) -> AnyArray:
        """The inverse covariance of g among the effects that may move."""
        free = ~fixed[:, None] & ~fixed[None]
        return inverse(xp.where(free, cov.gg, unit)) * free

    hold = (unit * held + product(regression(held), xp.where(held[None], cov.gu, cov.gq))) * (diagonal(root) != 0)[None]
    velocity = -product(product(hold, root_inverse(root)), moments.typical)
    drift = -product(regression(jumps), cov.gs + product(cov.gg, velocity))
    growth = -product(inverse(cov.cc), cov.cs + product(cov.cg, velocity + drift))
    outside_prior = ~np.isin(np.arange(x.shape[1]), traits.root)[:, None]
    frame = Frame(
        anchor=x.T,
        centre=xp.where(unfelt & ~jumps, moments.pull, moments.mean),
        scale=whiten(inverse(_steadied(cov.uu, moments)))[0],
        hold=hold,
        drift=xp.where(outside_prior & ~(curved & (velocity != 0).any(0)), drift, 0.0),
        growth=xp.where(outside_prior & ~held.any(0), growth, 0.0),
    )
    return jax.tree.map(lambda array: xp.moveaxis(array, -1, 0), frame)
