import numpy as np
import pandas as pd
import pytest
from reference import LINE, line, line_frame
from scipy import special, stats

import jaxbql as bql
from jaxbql.data.binning import time_bins


def held(frame, **changes):
    return bql.fit(line.fix(LINE | changes), frame)


def test_npde_without_censoring_are_the_cholesky_residuals():
    frame = line_frame(5, lloq=-99)
    residuals = (frame.DV - 1 + 0.4 * frame.TIME).to_numpy().reshape(5, 5)
    expected = np.linalg.solve(np.linalg.cholesky(0.64 + 0.25 * np.eye(5)), residuals.T).T
    assert bql.npde(held(frame)).table().NPDE.to_numpy() == pytest.approx(expected.ravel(), abs=1e-3)


def test_npde_of_a_long_censored_series_against_a_dense_grid():
    frame = line_frame(3, seed=4, times=np.linspace(0, 4, 60))
    table, u = bql.npde(held(frame)).table(), np.linspace(-8, 8, 4001)
    z = ((frame.DV - 1 + 0.4 * frame.TIME).to_numpy()[:, None] - 0.8 * u).reshape(3, 60, -1) / 0.5
    below = frame.CENS.to_numpy() == 1
    terms = np.where(below.reshape(3, 60, 1), stats.norm.logcdf(z), stats.norm.logpdf(z))
    weights = special.softmax(terms.cumsum(1) - terms - u**2 / 2, axis=2)
    expected = stats.norm.ppf((weights * stats.norm.cdf(z)).sum(2)).ravel()
    assert 20 < below.sum() < 120 and (table.NPDE[below] < expected[below] + 0.01).all()
    assert table.NPDE[~below].to_numpy() == pytest.approx(expected[~below], abs=0.01)


def test_censored_pd_is_a_seeded_uniform_draw_within_its_interval():
    frame = pd.DataFrame(dict(ID=np.repeat(range(300), 2), TIME=[0, 1] * 300, DV=[1, 2] * 300, CENS=[1, 0] * 300))
    fit = held(frame, mean=2, s=0.6)  # so that the first record's predictive law is N(2, 1)
    table = bql.npde(fit, seed=1).table()
    assert stats.kstest(table.PD[::2], stats.uniform(0, 0.158655).cdf).pvalue > 0.01 and table.PD[::2].max() < 0.158655
    assert np.isfinite(table.NPDE).all() and table.DV.tolist() == frame.DV.tolist()
    assert table.equals(bql.npde(fit, seed=1).table()) and not table.equals(bql.npde(fit, seed=2).table())


def test_npde_are_independent_standard_normal_under_the_true_model():
    result = bql.npde(held(line_frame(1000, seed=3)))
    errors = result.table().NPDE.to_numpy()
    assert abs(errors.mean()) < 3 / 5000**0.5 and abs(errors.var() - 1) < 3 * (2 / 5000) ** 0.5
    assert np.abs(np.corrcoef(errors.reshape(-1, 5).T) - np.eye(5)).max() < 0.1
    assert "consistent" in result.verdict


def test_a_wrong_model_shows_in_npde_and_vpc():
    frame = line_frame(300, seed=1)
    right, wrong = bql.fit(line, frame), bql.fit(line.fix({"slope": 0}), frame)
    assert "depart" in bql.npde(wrong).verdict and "consistent" in bql.npde(right).verdict
    assert bql.vpc(wrong).table().outside.mean() > 0.4 > 0.15 > bql.vpc(right).table().outside.mean()


def test_vpc_bin_with_a_censored_median():
    frame = pd.DataFrame(dict(ID=range(5), TIME=1, DV=["<1", "<1", "<1", "2", "4"]))
    table = bql.vpc(held(frame), n=2000).table().set_index("statistic")
    assert table.loc["BQL fraction", "observed"] == 0.6
    assert table.loc["p50", "shown"] == "<1" and np.isnan(table.loc["p50", "observed"])
    assert table.loc["p95", "observed"] == pytest.approx(3.6)
    expected = stats.binom(5, stats.norm.cdf(1, 0.6, np.hypot(0.8, 0.5))).ppf([0.025, 0.5, 0.975]) / 5
    assert table.loc["BQL fraction", ["simulated_lower", "simulated", "simulated_upper"]].tolist() == expected.tolist()


def test_vpc_strata_and_prediction_correction():
    frame = line_frame(40, lloq=-99, params=LINE | {"mean": 9}).assign(ARM=lambda f: np.where(f.ID > 20, "high", "low"))
    result = bql.vpc(held(frame, mean=9), strata="ARM", bins=1, prediction_corrected="scale", log=True)
    medians = result.table().query("statistic == 'p50'").set_index("stratum").observed
    corrected = frame.DV * 8.2 / (9 - 0.4 * frame.TIME)
    assert medians.to_numpy() == pytest.approx(corrected.groupby(frame.ARM).median().to_numpy())
    assert medians.index.tolist() == ["ARM high", "ARM low"] and result.plot().axes[0].get_yscale() == "log"


@pytest.mark.parametrize(
    ("law", "scaled"),
    [
        (lambda f, s: bql.Normal(f, add=s), False),
        (lambda f, s: bql.Normal(f, sd=s / f), False),
        (lambda f, s: bql.Normal(f, add=s, prop=s), True),
        (lambda f, s: bql.Normal(f, sd=s + s * f), True),
        (lambda f, s: bql.LogNormal(f, sd=s), True),
    ],
)
def test_prediction_correction_follows_the_law(law, scaled):
    model = bql.model(theta=dict(a=bql.Real(9, fixed=True)))(lambda t, e, s: law(t.a - s.time, 0.1))
    frame = pd.DataFrame(dict(ID=range(3), TIME=[0, 1, 5], DV=[9.9, 7, 4.3]))
    table = bql.vpc(bql.fit(model, frame), bins=1, prediction_corrected=True, n=20).table()
    assert table.observed[1] == pytest.approx(8.6 if scaled else 8.3)


def test_the_last_bin_holds_its_upper_edge():
    assert time_bins(np.array([0, 1, 2, 4, 7, 7, 9]), [0, 2, 4, 7]).tolist() == [1, 1, 2, 3, 3, 3, 4]


@pytest.mark.parametrize(("method", "floor"), [("m2", 0.3), ("m4-beal", 0.0)])
def test_npde_and_vpc_use_the_truncated_law(method, floor):
    generator, frame = np.random.default_rng(0), line_frame(300)[["ID", "TIME"]]
    mean = 1 - 0.4 * frame.TIME + np.repeat(generator.normal(0, 0.8, 300), 5)
    frame["DV"] = stats.truncnorm((floor - mean) / 0.5, np.inf, mean, 0.5).rvs(random_state=generator)
    frame.loc[0, "DV"] = 0.3  # rounded to the limit
    fit = bql.fit(line.fix(LINE), bql.read_data(frame, lloq=0.3), method)
    result = bql.npde(fit)
    assert "consistent" in result.verdict and result.table().NPDE.abs().max() < 4.5
    assert bql.vpc(fit).table().outside.mean() < 0.15

    u, first = np.linspace(-8, 8, 2001), frame.DV[5]
    law = stats.truncnorm((floor - 1 - 0.8 * u) / 0.5, np.inf, 1 + 0.8 * u, 0.5)
    assert first > 0.3 and result.table().PD[5] == pytest.approx(
        np.average(law.cdf(first), weights=stats.norm.pdf(u)), abs=1e-4
    )


def test_after_m2_the_bql_records_have_no_npde():
    frame = line_frame(10)
    assert len(bql.npde(bql.fit(line.fix(LINE), frame, "m2")).table()) == (frame.CENS == 0).sum()


def test_bins_follow_nominal_times():
    nominal = np.tile([0.5, 1, 2, 4, 8, 12, 24], 100)
    bins = time_bins(nominal * np.random.default_rng(0).lognormal(0, 0.03, len(nominal)))
    assert (pd.Series(bins).groupby(nominal).nunique() == 1).all() and len(set(bins)) == 7


def test_record_table_in_file_order():
    frame = line_frame(6, lloq=-3).iloc[::-1]
    table = bql.residuals(held(frame)).table()
    typical = (1 - 0.4 * frame.TIME).to_numpy()
    own = typical + (frame.DV - typical).groupby(frame.ID).transform("sum").to_numpy() * 0.64 / (0.25 + 5 * 0.64)
    assert pytest.approx(np.array([typical, own])) == table[["PRED", "IPRED"]].to_numpy().T
    assert table.IWRES.to_numpy() == pytest.approx((frame.DV - own).to_numpy() / 0.5)
    assert table.P_BQL.to_numpy() == pytest.approx(stats.norm.cdf(-3, own, 0.5))
