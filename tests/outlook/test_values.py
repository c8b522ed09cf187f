"""`predict` and `simulate`."""

import hypothesis
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from reference import line, line_frame

import jaxbql as bql
from jaxbql import Positive
from jaxbql.outlook.timing import time_after_dose


@bql.model(theta=dict(cl=Positive(4)), eta=bql.Block(sd=dict(cl=0.3, v=0.2), corr=0.5))
def renal(theta, eta, subject):
    cl = theta.cl * subject.CRCL * jnp.exp(eta.cl)
    return bql.Normal(bql.pk.one_compartment(subject, cl=cl, v=40 * jnp.exp(eta.v)), add=0.1), dict(cl=cl)


ROWS = pd.DataFrame(dict(ID=1, TIME=[0, 2, 5, 10], EVID=[1, 0, 2, 0], AMT=[80, 0, 0, 0], CRCL=[1, 1, 2, 3]))


@pytest.mark.parametrize(("forward", "exposures"), [(False, [1, 6, 14, 29]), (True, [1, 4, 9, 21])])
def test_predict_between_the_rows_keeps_the_covariates_rule(forward, exposures):
    data = bql.read_data(ROWS, carry_forward=forward)
    table = bql.predict(renal, data, times=[1, 4, 7, 12], eta=dict(cl=np.log(2)))
    assert table.PRED.to_numpy() == pytest.approx(2 * np.exp(-0.1 * np.array(exposures)))
    assert table.IPRED.to_numpy() == pytest.approx(2 * np.exp(-0.2 * np.array(exposures)))
    assert table.cl.to_numpy() == pytest.approx(8 * table.CRCL)


def test_predict_on_rows_without_a_value_and_at_effects_by_id():
    frame = pd.concat([ROWS, ROWS.assign(ID=2)], ignore_index=True)
    table = bql.predict(renal, frame, eta=pd.DataFrame(dict(ID=[2, 1, 9], v=[np.log(2), 0, 5])))
    assert table.TIME.tolist() == [2, 5, 10] * 2
    assert table.IPRED.to_numpy() == pytest.approx(
        np.ravel([v * np.exp(-v / 20 * np.array([2, 8, 23])) for v in (2, 1)])
    )
    for keywords, words in [
        (dict(eta=dict(ka=1)), "cl, v"),
        (dict(eta=pd.DataFrame(dict(ID=[1], v=0))), "ID 2 has none"),
        (dict(eta=dict(v=[1, 2, 3])), "one a subject"),
        (dict(times="noon"), "finite numbers"),
    ]:
        with pytest.raises(bql.ModelError, match=words):
            bql.predict(renal, frame, **keywords)


@hypothesis.given(st.integers(0, 5), st.lists(st.integers(1, 90), min_size=1, max_size=6, unique=True))
def test_time_after_dose_counts_further_doses_and_ends_at_a_reset(addl, times):
    times = np.sort(times)
    frame = pd.DataFrame(dict(ID=1, TIME=[-1, 0, *times, 95, 96], EVID=[0, 1, *0 * times, 3, 0], II=12))
    data = bql.read_data(
        frame.assign(AMT=frame.EVID.eq(1) * 10, RATE=frame.EVID.eq(1) * 5, ADDL=frame.EVID.eq(1) * addl)
    )
    expected = [np.nan, *(time - max(t for t in range(0, 12 * addl + 1, 12) if t < time) for time in times), np.nan]
    assert time_after_dose(data)[data.rows.evid == 0] == pytest.approx(expected, nan_ok=True)


def test_replicates_draw_their_parameters_within_bounds():
    fit = bql.fit(line, line_frame(8, seed=3))
    studies = bql.simulate(fit, n=4000, uncertainty=True, seed=0)
    params, table = studies.params, studies.table()
    assert (params[["s", "sd(b)"]] > 0).all(axis=None) and len(studies) == 4000
    logged = params.assign(s=np.log(params.s) * fit.params["s"])[["mean", "slope", "s"]]
    assert logged.cov().to_numpy() == pytest.approx(fit.cov.iloc[:3, :3].to_numpy(), rel=0.08, abs=3e-4)
    slopes = table.IPRED.to_numpy().reshape(4000, -1)[:, :2] @ [-1, 1]
    assert slopes == pytest.approx(params.slope)
    own = table[table.replicate == 7]
    assert studies[7].to_frame()[["DV", "CENS"]].to_numpy() == pytest.approx(own[["DV", "CENS"]].to_numpy())
    assert table.equals(bql.simulate(fit, n=4000, uncertainty=True, seed=0).table()) and studies.plot().axes

    resampled = bql.bootstrap(fit, 5)
    drawn = bql.simulate(fit, n=20, uncertainty=resampled).params
    assert set(drawn.s) == set(resampled.replicates.query("converged").s)
    for source, keywords, words in [
        (line, dict(uncertainty=True), "for a fit"),
        (bql.fit(line, fit.data, covariance=None), dict(uncertainty=True), "standard errors"),
        (fit, dict(n=0), "whole number"),
    ]:
        with pytest.raises(bql.ModelError, match=words):
            bql.simulate(source, fit.data, **keywords)


@pytest.mark.slow
def test_replicates_carry_each_subject_s_exposure():
    table = bql.simulate(renal, pd.concat([ROWS, ROWS.assign(ID=2)]).assign(CRCL=1), n=5, window=(0, 500)).table()
    assert table.AUC.to_numpy() == pytest.approx(80 / table.cl, rel=0.003) and table.AUC.nunique() > 9
