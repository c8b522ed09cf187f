"""Data that a model would run on, but that do not say what it takes them to say."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxbql as bql
from jaxbql.likelihood.study import Study

ROWS = pd.DataFrame(dict(ID=1, TIME=[0, 1], AMT=[100, 0], DV=[None, 1.0]))


def bound(function, frame, **options):
    return Study(bql.model()(lambda t, e, s: bql.Normal(function(s), sd=1)), bql.read_data(frame, **options))


def intravenous(subject, **options):
    return bql.pk.two_compartment(subject, cl=3, v=30, q=6, vp=60, **options)


def response(subject):
    def rates(t, y):
        return dict(depot=-y.depot, central=y.depot - y.central / (1 + y.central), effect=1 - y.central * y.effect)

    return bql.pk.ode(rates, subject, init=dict(depot=0, central=0, effect=1))


def by_matrix(subject):
    def rates(t, y):
        return jnp.array([[-1.0, 0], [1, -0.1]]) @ jnp.maximum(jnp.array(list(y)), 0)

    return bql.pk.ode(rates, subject, init=dict(depot=0, central=0)).central


@pytest.mark.parametrize("function", [intravenous, by_matrix, lambda s: response(s).effect])
def test_a_dosing_model_without_doses(function):
    with pytest.raises(bql.DataError, match=r"no dose.*amt='Dose \(mg\)'"):
        bound(function, ROWS.rename(columns={"AMT": "Dose (mg)"}))
    with pytest.raises(bql.DataError, match="amt=; there are ID, TIME, MG, DV"):
        bound(function, ROWS.rename(columns={"AMT": "MG"}))
    assert bound(function, ROWS.assign(AMT=0, EVID=[1, 0])).data.counts.doses == 1


def test_an_ode_that_fills_itself_needs_no_doses():
    def fed(subject):
        return bql.pk.ode(lambda t, y: [subject.DOSE * (t < 1) - y.a, y.a], subject, init=dict(a=0, b=0)).b

    assert bound(fed, pd.DataFrame(dict(ID=1, TIME=[0, 1], DOSE=5))).snapshot.usage.switches


@pytest.mark.parametrize(
    ("function", "cmt", "read"),
    [
        (intravenous, 2, r"1 \(central\)"),
        (lambda s: intravenous(s, ka=1.0), 3, r"2 \(central\)"),
        (lambda s: bql.pk.one_compartment(s, cl=1, v=1), 2, r"1 \(central\)"),
        (lambda s: response(s).central, 3, r"2 \(central\)"),
    ],
)
def test_samples_from_a_compartment_that_the_model_does_not_read(function, cmt, read):
    frame = ROWS.assign(CMT=[1, cmt])
    with pytest.raises(bql.ModelError, match=f"row 1 .*from compartment {cmt}, but .* reads compartment {read}.*ka="):
        bound(function, frame)
    for mended in (bound(function, frame, ignore="CMT"), bound(function, frame.assign(CMT=[1, 0]))):
        assert mended.data.counts.quantified == 1


def test_samples_from_the_compartment_that_the_model_reads():
    assert bound(lambda s: intravenous(s, ka=1.0), ROWS.assign(CMT=[1, 2])).snapshot.usage.compartments == {
        2: "central"
    }
    assert bound(lambda s: response(s).effect, ROWS.assign(CMT=[1, 3])).snapshot.usage.compartments == {3: "effect"}


def test_a_cmt_of_1_on_every_row_names_no_compartment():
    assert bound(lambda s: intravenous(s, ka=1.0), ROWS.assign(CMT=1)).data.counts.quantified == 1
    with pytest.raises(bql.ModelError, match="from compartment 1"):
        bound(lambda s: intravenous(s, ka=1.0), ROWS.assign(CMT=[2, 1]))


def test_f_from_a_column_that_only_dose_rows_fill():
    with pytest.raises(bql.ModelError, match=r"from AMT, which describes the dose rows.*at_dose"):
        bound(lambda s: intravenous(s, lag=0.5, f=50 / (1 + s.AMT)), ROWS)
    model = bql.model()(
        lambda t, e, s: bql.Normal(bql.pk.one_compartment(s, cl=1, v=1, lag=0.5, f=bql.pk.at_dose(s.AMT / 200)), sd=1)
    )
    assert bql.predict(model, ROWS).PRED[0] == pytest.approx(50 * np.exp(-0.5))


def test_a_long_lag_at_steady_state_gives_the_value_or_the_cause():
    frame = pd.DataFrame(dict(ID=1, TIME=[0, 1, 500], AMT=[100, 0, 0], SS=[1, 0, 0], II=[12, 0, 0]))
    model = bql.model(theta=dict(lag=bql.Positive(30)))(
        lambda t, e, s: bql.Normal(bql.pk.one_compartment(s, cl=3, v=30, lag=t.lag), sd=1)
    )
    assert bql.predict(model, frame).PRED.tolist() == pytest.approx(100 / 30 * np.exp([-0.7, -47]) / -np.expm1(-1.2))
    with pytest.raises(bql.ModelError, match="under 32 times II"):
        bql.predict(model, frame, {"lag": 400})


def test_laws_keyed_by_the_names_in_dvid(tmp_path):
    frame = pd.DataFrame(dict(ID=[1, 1, 2, 2], TIME=0, DVID=["pca", "cp"] * 2, DV=[90, 2, 110, 4.0]))

    def keyed(*keys):
        theta = dict(a=bql.Real(1), b=bql.Real(50))
        return bql.model(theta=theta)(
            lambda t, e, s: {k: bql.Normal(m, sd=1) for k, m in zip(keys, (t.a, t.b), strict=False)}
        )

    model = keyed("CP", "pca")
    fit = bql.load_fit(bql.fit(model, frame).save(tmp_path / "fit.json"), model, frame)
    assert fit.params == pytest.approx({"a": 3, "b": 100})
    assert bql.residuals(fit).table().DVID.tolist() == frame.DVID.tolist()
    assert bql.vpc(fit, n=20).table().stratum.unique().tolist() == ["DVID cp", "DVID pca"]
    assert bql.predict(fit, frame[frame.DVID == "pca"]).PRED.tolist() == pytest.approx([100, 100])
    for keys, words in (((1, 2), "DVID holds the names cp, pca"), (("cp",), "no law for this row's DVID, pca")):
        with pytest.raises(bql.ModelError, match=words):
            bql.predict(keyed(*keys), frame)


@pytest.mark.slow
def test_a_fit_checks_its_ode_against_a_finer_solve():
    def rates(t, y):  # the clock's rate hangs on a state, so the trace cannot foresee the window
        return dict(c=-(0.01 + 2.0 * ((y.age > 13) & (y.age < 13.5))) * y.c, age=1 + 0 * y.c)

    def model(**options):
        return bql.model(theta=dict(c=bql.Positive(100)))(
            lambda t, e, s: bql.LogNormal(bql.pk.ode(rates, s, init=dict(c=t.c, age=0), **options).c, sd=0.1)
        )

    frame = pd.DataFrame(dict(ID=7, TIME=[0, 24], DV=100 * jnp.exp(jnp.array([0, -1.24]))))
    missed, named = bql.fit(model(), frame), bql.fit(model(breaks=[13, 13.25, 13.5]), frame)
    assert not missed.converged and "a finer solve moves -2LL" in missed.verdict and "ID 7" in missed.verdict
    assert named.converged and named.params["c"] == pytest.approx(100, rel=1e-3)


@pytest.mark.slow
def test_a_fit_checks_values_far_below_their_peak():
    frame = pd.DataFrame(dict(ID=1, TIME=[0, 10, 32], DV=1e14 * np.exp([0, -10, -32])))
    model = bql.model(theta=dict(k=bql.Positive(1, fixed=True)))(
        lambda t, e, s: bql.LogNormal(bql.pk.ode(lambda _, y: [-t.k * y.c], s, init=dict(c=1e14)).c, sd=0.1)
    )
    assert "lower rtol=" in bql.fit(model, frame).verdict


def test_steady_states_add_only_in_a_linear_model():
    frame = pd.DataFrame(dict(ID=1, TIME=[0, 12, 13], AMT=[100, 50, 0], SS=[1, 2, 0], II=[24, 24, 0]))
    with pytest.raises(bql.ModelError, match=r"SS = 2.*linear.*ADDL"):
        bound(lambda s: response(s).central, frame)


def test_a_response_cannot_be_driven_by_a_closed_form():
    def driven(subject):
        conc = intravenous(subject)
        return bql.pk.ode(lambda t, y: [1 - conc * y.effect], subject, init=dict(effect=1)).effect

    with pytest.raises(bql.ModelError, match=rf"line {driven.__code__.co_firstlineno + 2}.*states of one pk.ode"):
        bound(driven, ROWS)
    assert bound(lambda s: intravenous(s) + response(s).central, ROWS).snapshot.noisy
