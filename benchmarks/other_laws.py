"""Counts, binary responses and event times, simulated in SciPy for comparison with lme4 and survival."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import special, stats

import jaxbql as bql


def _mixed(law):
    @bql.model(theta=dict(b=bql.Real(np.zeros(3))), eta=bql.Diagonal(sd=dict(u=0.5)))
    def mixed(theta, eta, subject):
        return bql.Distribution(law(theta.b[0] + theta.b[1] * subject.time + theta.b[2] * subject.X + eta.u))

    return mixed


@bql.model(theta=dict(b=bql.Real(np.zeros(3)), shape=bql.Positive(1)))
def weibull(theta, eta, subject):
    scale = jnp.exp(theta.b @ jnp.array([1, subject.X, subject.ARM]))
    return bql.Distribution(dist.Weibull(scale, theta.shape))


MODELS = {
    "poisson": _mixed(lambda linear: dist.Poisson(jnp.exp(linear))),
    "binomial": _mixed(lambda linear: dist.Bernoulli(logits=linear)),
    "weibull": weibull,
}


def study(law):
    """Drawn through quantile functions, so that the values do not depend on NumPy's samplers."""
    uniform = np.random.default_rng(list(MODELS).index(law)).random
    if law == "weibull":
        frame = pd.DataFrame(dict(ID=range(200), TIME=0, X=special.ndtri(uniform(200)), ARM=np.arange(200) % 2))
        event = stats.weibull_min.ppf(uniform(200), 1.5, scale=np.exp(1 + 0.4 * frame.X - 0.5 * frame.ARM))
        end = 1 + 5 * uniform(200)
        return frame.assign(DV=np.minimum(event, end), CENS=-1 * (event > end))
    x, effect = np.repeat(special.ndtri(uniform((2, 100))), 6, axis=1)
    frame = pd.DataFrame(dict(ID=np.repeat(range(100), 6), TIME=np.tile(range(6), 100), X=x))
    linear = -0.4 + 0.2 * frame.TIME - 0.5 * x + effect
    if law == "poisson":
        return frame.assign(DV=stats.poisson.ppf(uniform(600), np.exp(linear)))
    return frame.assign(DV=1 * (uniform(600) < special.expit(linear)))
