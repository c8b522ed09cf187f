import numpy as np
import pandas as pd
import pytest
from reference import LINE, differences, line, line_fit, line_frame, line_log_likelihood
from scipy import stats

import jaxbql as bql

FRAME = line_frame(lloq=-0.8)


@pytest.fixture(scope="module")
def fit():
    return bql.fit(line, FRAME)


@pytest.mark.parametrize("method", ["m3", "m4-omit"])
def test_dropped_scores_and_shifts_against_scipy(method):
    fit = bql.fit(line, FRAME, method)
    impact = bql.omission_impact(fit)
    dropped = differences(lambda p: line_log_likelihood(FRAME, p) - line_log_likelihood(FRAME, p, True), fit.params)
    other = line_fit(FRAME, omit=method == "m3")[0]
    for name in LINE:
        assert impact.subjects[name].to_numpy() == pytest.approx(dropped[name], abs=1e-3)
        assert impact.table().loc[name, "predicted"] == pytest.approx(other[name], abs=0.1 * fit.se[name])
    assert "matters" in str(impact)


def test_each_bql_record_given_the_quantified_ones(fit):
    records = bql.omission_impact(fit).records
    assert len(records) == FRAME.CENS.sum()
    for _, record in records.iloc[::5].iterrows():
        own = FRAME[(FRAME.ID == record.ID) & ((FRAME.CENS == 0) | (FRAME.TIME == record.TIME))]

        def log_probability(params, own=own):
            return (line_log_likelihood(own, params) - line_log_likelihood(own, params, omit=True))[0]

        assert record.probability == pytest.approx(np.exp(log_probability(fit.params)), abs=1e-4)
        assert record["score slope"] == pytest.approx(differences(log_probability, fit.params)["slope"], abs=2e-3)


def test_without_bql_records_nothing_is_dropped():
    impact = bql.omission_impact(bql.fit(line, line_frame(lloq=-99)))
    assert not impact.table()[["dropped_score", "shift"]].to_numpy().any()
    assert "no BQL records" in impact.verdict and len(impact.plot().axes) >= 2


def test_m3_score_has_mean_zero_and_the_omission_score_does_not():
    frame = line_frame(3000, seed=4)
    assert frame.CENS.mean() == pytest.approx(0.43, abs=0.03)
    kept, omitted = (bql.Likelihood(line, frame, method).scores(LINE) for method in ("m3", "m4-omit"))
    assert all(stats.ttest_1samp(scores, 0).pvalue > 0.01 for scores in kept.values())
    assert all(stats.ttest_1samp(scores, 0).pvalue < 1e-6 for scores in omitted.values())


def test_influence_predicts_deletion(fit):
    result = bql.influence(fit)
    label = result.table()["distance"].sort_values().index[-5]
    refit = line_fit(FRAME[label != FRAME.ID])[0]
    assert result.shifts.loc[label].to_dict() == pytest.approx({n: refit[n] - fit.params[n] for n in LINE}, abs=0.003)


def test_score_test_agrees_with_the_likelihood_ratio(fit):
    held = bql.fit(line.fix({"slope": fit.params["slope"] + 1.5 * fit.se["slope"]}), FRAME)
    score, ratio = bql.score_test(held, "slope"), bql.likelihood_ratio_test(fit, held)
    assert ratio.statistic == pytest.approx(1.5**2, rel=0.05) and score.statistic == pytest.approx(1.5**2, rel=0.1)
    assert score.p_value == pytest.approx(stats.chi2.sf(score.statistic, 1))
    both = bql.score_test(bql.fit(line.fix({"slope": 0, "mean": 0}), FRAME), ["slope", "mean"])
    assert both.df == 2 and both.p_value < 1e-4


@pytest.mark.slow
def test_score_test_holds_its_level():
    fits = bql.fit_many(line.fix({"slope": -0.4}), [line_frame(seed=k) for k in range(100)], covariance=None)
    assert stats.kstest([bql.score_test(fit, "slope").p_value for fit in fits], "uniform").pvalue > 0.01


@bql.model(
    theta=dict(mean=bql.Real(0), s=bql.Positive(0.1), a=bql.Real(0, fixed=True), b=bql.Real(0, fixed=True)),
    eta=bql.Diagonal(sd=dict(u=0.3)),
)
def covariates(theta, eta, subject):
    return bql.Normal(theta.mean + theta.a * subject.A + theta.b * subject.B + eta.u, sd=theta.s)


@pytest.mark.parametrize(("subjects", "effect"), [(12, 0.0), (12, 0.6), (50, 0.1)])
def test_the_score_statistic_is_raos(subjects, effect):
    """In a balanced linear model it is N R^2, from the regression of the subjects' means on the covariates."""
    generator = np.random.default_rng(subjects)
    x = generator.normal(size=(subjects, 2))
    y = effect * x[:, :1] + generator.normal(0, 0.3, (subjects, 1)) + generator.normal(0, 0.1, (subjects, 4))
    frame = pd.DataFrame(dict(ID=range(subjects), A=x[:, 0], B=x[:, 1])).loc[np.repeat(range(subjects), 4)]
    fit = bql.fit(covariates, frame.assign(DV=y.ravel()))
    table = bql.score_test(fit, ["a", "b"]).table()
    means, x = y.mean(1) - y.mean(), x - x.mean(0)
    exact = subjects * (
        1 - np.array([np.linalg.lstsq(x[:, k], means)[1][0] for k in ([0], [1], [0, 1])]) / (means @ means)
    )
    assert (abs(table.statistic - exact) < 3 * table.error + 1e-3).all()
    assert (table.error <= 0.03 * table.statistic.clip(lower=3.84)).all()
    with pytest.raises(bql.ModelError, match="cannot tell a, b apart"):
        bql.score_test(bql.fit(covariates, frame.assign(DV=y.ravel(), B=2 * frame.A)), ["a", "b"])


def test_fits_that_are_not_nested_are_refused():
    def fitted(held):
        return bql.fit(line.fix(held), FRAME)

    small = fitted({"slope": -0.4, "s": 0.5})
    with pytest.raises(bql.ModelError, match=r"not nested: each estimates .* such as mean"):
        bql.likelihood_ratio_test(small, fitted({"mean": 1}))
    with pytest.raises(bql.ModelError, match="hold s at different values"):
        bql.likelihood_ratio_test(small, fitted({"s": 0.45}))


def test_refusals(fit):
    with pytest.raises(bql.ModelError, match="was estimated"):
        bql.score_test(fit, "slope")
    with pytest.raises(bql.ModelError, match="different records"):
        bql.likelihood_ratio_test(fit, bql.fit(line.fix("slope"), FRAME, "m4-omit"))
    with pytest.raises(bql.ModelError, match="not m2"):
        bql.omission_impact(bql.fit(line, FRAME, "m2"))


def test_integration_check(fit):
    table = bql.integration_check(fit).table()
    assert table["minus2ll"].iloc[-1] == pytest.approx(-2 * line_log_likelihood(FRAME, fit.params).sum(), abs=1e-4)
    laplace = bql.Likelihood(line, FRAME, integration=bql.Laplace())(fit.params)
    assert table.loc["Laplace approximation", "minus2ll"] == pytest.approx(-2 * float(laplace), abs=1e-5)
