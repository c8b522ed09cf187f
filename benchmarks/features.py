"""Models with correlated residuals and array parameters, and their data."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from outside import SD, VISITS, oral1
from studies import simulated

import jaxbql as bql
from jaxbql import Positive, Real

SERIAL_TIMES = np.array([0.5, 1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 36])
FRACTION = Real(0.5, lower=0, upper=1)
SERIAL_TRUTH = bql.examples.TRUTH | dict(add=0.08, phi=0.85)


def concentration(theta, eta, subject, shifts=(0, 0, 0)):
    size = subject.WT / 70
    return bql.pk.one_compartment(
        subject,
        cl=theta.cl * size**0.75 * jnp.exp(eta.cl + shifts[0]),
        v=theta.v * size * jnp.exp(eta.v + shifts[1]),
        ka=theta.ka * jnp.exp(eta.ka + shifts[2]),
    )


def oral_with(**theta):
    declared = {name: oral1.parameters[name] for name in oral1.theta}
    return bql.model(theta=declared | theta, eta=bql.Diagonal(sd=dict(cl=SD, v=SD, ka=SD)))


def serial(**options):
    @oral_with(phi=FRACTION)
    def serial(theta, eta, subject):
        corr = bql.Serial(theta.phi, **options)
        return bql.Normal(concentration(theta, eta, subject), add=theta.add, prop=theta.prop, corr=corr)

    return serial


def serial_design(subjects, times=SERIAL_TIMES):
    """About a quarter of its samples are BQL."""
    return simulated(oral1, subjects, times)


def viral(by=None):
    """A mean for each visit of the UTI study and a random intercept; with `by`, AR(1) residuals along that column."""

    @bql.model(
        theta=dict(mean=Real(np.full(len(VISITS), 4.0)), s=Positive(1)) | (dict(phi=FRACTION) if by else {}),
        eta=bql.Diagonal(sd=dict(b=1)),
    )
    def viral(theta, eta, subject):
        corr = bql.Serial(theta.phi, by=by) if by else None
        return bql.Normal(theta.mean[subject.VISIT.astype(int)] + eta.b, sd=theta.s, corr=corr)

    return viral


def viral_loads(shared):
    frame = pd.read_csv(shared / "cases/uti_hiv/data.csv").dropna(subset="RNA")
    columns = dict(ID=frame.Patid, TIME=frame.Fup, DV=np.log10(frame.RNA), CENS=(frame.RNAcens == 1) * 1)
    return bql.read_data(pd.DataFrame(columns).assign(VISIT=np.searchsorted(VISITS, frame.Fup)))


@oral_with(effect=Real(np.zeros(3)))
def three_effects(theta, eta, subject):
    conc = concentration(theta, eta, subject, theta.effect * jnp.log(subject.WT / 70))
    return bql.Normal(conc, add=theta.add, prop=theta.prop)


_WEIGHTS = np.random.default_rng(0).normal(0, 0.1, (5, 100))


@oral_with(inner=Real(_WEIGHTS[0]), bias=Real(_WEIGHTS[1]), outer=Real(_WEIGHTS[2:]))
def network(theta, eta, subject):
    shifts = theta.outer @ jnp.tanh(theta.inner * jnp.log(subject.WT / 70) + theta.bias)
    return bql.Normal(concentration(theta, eta, subject, shifts), add=theta.add, prop=theta.prop)
