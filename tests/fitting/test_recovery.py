"""Simulate from known values and fit them back."""

import jax.numpy as jnp
import pandas as pd
import pytest

import jaxbql as bql
from jaxbql import Positive


def recovered(model, design, truth):
    fit = bql.fit(model, bql.simulate(model, design, truth, seed=1))
    assert fit.converged, fit.verdict
    assert all(abs(fit.params[name] - true) < 3 * fit.se[name] < abs(true) for name, true in truth.items())
    return fit


@pytest.mark.slow
def test_recovers_variability_between_occasions_with_a_lag():
    effects = [bql.Diagonal(sd=dict(v=0.2)), bql.Diagonal(sd=dict(cl=0.2), per="OCC")]

    @bql.model(theta=dict(cl=Positive(3), v=Positive(30), lag=Positive(0.2), s=Positive(0.3)), eta=effects)
    def model(theta, eta, subject):
        cl, v = theta.cl * jnp.exp(eta.cl), theta.v * jnp.exp(eta.v)
        return bql.Normal(jnp.log(bql.pk.one_compartment(subject, cl=cl, v=v, ka=1, lag=theta.lag)), sd=theta.s)

    rows = [(i, t, occ, 100 * (t == 0), 4 * (t == 0)) for i in range(60) for occ in (1, 2) for t in (0, 0.7, 2, 8, 24)]
    design = bql.read_data(pd.DataFrame(rows, columns=["ID", "TIME", "OCC", "AMT", "EVID"]), lloq=-2.2)
    fit = recovered(model, design, {"cl": 5, "v": 40, "lag": 0.4, "s": 0.15, "sd(v)": 0.3, "sd(cl)": 0.25})
    assert list(fit.etas) == ["v", "cl[1]", "cl[2]"]


@pytest.mark.slow
def test_recovers_an_indirect_response_model_with_both_endpoints_censored():
    theta = dict(cl=Positive(3), kout=Positive(0.3), ic50=Positive(0.8), s=Positive(0.3), add=Positive(1))

    @bql.model(theta=theta, eta=bql.Diagonal(sd=dict(cl=0.2)))
    def model(theta, eta, subject):
        k = theta.cl * jnp.exp(eta.cl) / 40

        def rates(t, y):
            return dict(drug=-k * y.drug, effect=theta.kout * (10 / (1 + y.drug / 40 / theta.ic50) - y.effect))

        y = bql.pk.ode(rates, subject, init=dict(drug=0, effect=10))
        return {1: bql.LogNormal(y.drug / 40, sd=theta.s), 2: bql.StudentT(y.effect, df=6, add=theta.add)}

    rows = [
        (i, t, dvid, 100 * (t == 0)) for i in range(30) for t in (0, 1, 4, 10, 24) for dvid in (1, 2)[: 1 + (t > 0)]
    ]
    design = bql.read_data(pd.DataFrame(rows, columns=["ID", "TIME", "DVID", "AMT"]), lloq={1: 0.15, 2: 3.2})
    fit = recovered(model, design, {"cl": 5, "kout": 0.5, "ic50": 0.5, "s": 0.15, "add": 0.4, "sd(cl)": 0.35})
    assert (fit.data.to_frame().groupby("DVID").CENS.sum() > 10).all()
    assert len(bql.vpc(fit, n=20).plot().axes) == 4


@pytest.mark.slow
def test_recovers_transit_absorption_with_michaelis_menten_elimination():
    theta = dict(vmax=Positive(8), km=Positive(1.5), v=Positive(30), mtt=Positive(1), s=Positive(0.3))

    @bql.model(theta=theta, eta=bql.Diagonal(sd=dict(mtt=0.2)))
    def model(theta, eta, subject):
        ktr = 3 / (theta.mtt * jnp.exp(eta.mtt))

        def rates(t, y):
            lost = theta.vmax * y.central / (theta.km * theta.v + y.central)
            return [-ktr * y.a, ktr * (y.a - y.b), ktr * (y.b - y.c), ktr * y.c - lost]

        y = bql.pk.ode(rates, subject, init=dict(a=0, b=0, c=0, central=0))
        return bql.LogNormal(y.central / theta.v, sd=theta.s)

    rows = [(i, t, (100, 300)[i % 2] * (t == 0)) for i in range(30) for t in (0, 0.3, 1, 2, 4, 8, 16, 24)]
    design = bql.read_data(pd.DataFrame(rows, columns=["ID", "TIME", "AMT"]), lloq=0.1)
    fit = recovered(model, design, {"vmax": 10, "km": 1, "v": 40, "mtt": 1.5, "s": 0.15, "sd(mtt)": 0.35})
    assert fit.data.counts.below > 20
