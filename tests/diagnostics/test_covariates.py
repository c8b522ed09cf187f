import numpy as np
import pandas as pd
import patients
import pytest
from reference import LINE, line, line_frame

import jaxbql as bql


def with_covariates(frame, seed=0):
    generator, count = np.random.default_rng(seed), frame.ID.max()
    columns = dict(X=generator.normal(size=count), WT=generator.lognormal(4, 0.2, count))
    columns |= dict(SITE=generator.choice(["north", "south", "west"], count), NOTE=[f"n{k}" for k in range(count)])
    return frame.join(pd.DataFrame(columns, index=range(1, count + 1)), on="ID").assign(VISIT=frame.TIME)


def test_a_linear_model_gives_the_statistics_of_a_regression_of_subject_means():
    frame = with_covariates(line_frame(40, lloq=-99))
    frame["DV"] += 0.7 * frame.X
    result = bql.screen_covariates(bql.fit(line, frame))
    table, means = result.table().set_index("covariate"), frame.groupby("ID").agg(y=("DV", "mean"))
    first = frame.groupby("ID").first()
    assert table.form.to_dict() == dict(X="linear", WT="power", SITE="categories") and "X on b" in result.verdict
    for name, columns in dict(X=first.X, WT=np.log(first.WT), SITE=pd.get_dummies(first.SITE).iloc[:, 1:]).items():
        slopes, (left,), *_ = np.linalg.lstsq(np.column_stack([np.ones(40), columns]), means.y)
        explained = 1 - left / (40 * means.y.var(ddof=0))
        assert table.statistic[name] == pytest.approx(40 * explained, abs=0.02)
        assert table.predicted_fall[name] == pytest.approx(-40 * np.log(1 - explained), abs=0.03)
        assert table.df[name] == len(slopes) - 1
        assert name == "SITE" or table.one_step[name] == pytest.approx(slopes[1], rel=0.01)
    assert len(result.plot().axes) == 3


@pytest.mark.parametrize(
    ("covariates", "words"),
    [("AGE", "no column 'AGE'"), ({"X": "power"}, "cannot take"), ({"X": "cubic"}, "Choose"), ("NOTE", "Group")],
)
def test_candidates_that_are_refused(covariates, words):
    with pytest.raises(ValueError, match=words):
        bql.screen_covariates(bql.fit(line.fix(LINE), with_covariates(line_frame())), covariates)


@pytest.mark.slow
def test_a_variance_at_zero_and_a_covariate_that_is_in_the_model():
    @bql.model(theta={name: line.parameters[name] for name in line.theta} | dict(x=bql.Real(0)), eta=line.effects)
    def sloped(theta, eta, subject):
        return bql.Normal(theta.mean + theta.x * subject.X + eta.b + theta.slope * subject.time, sd=theta.s)

    frame = with_covariates(line_frame(40, params=LINE | {"sd(b)": 0}, seed=2)).assign(Z=lambda rows: np.log(rows.WT))
    model = sloped.fix({"sd(b)": 1e-5})
    table = bql.screen_covariates(fit := bql.fit(model, frame), ["X", "WT"]).table().set_index("covariate")

    @bql.model(theta={name: model.parameters[name] for name in model.theta} | dict(z=bql.Real(0)))
    def larger(theta, eta, subject):
        return bql.Normal(
            theta.mean + theta.x * subject.X + theta.z * subject.Z + theta.slope * subject.time, sd=theta.s
        )

    assert np.isnan(table.statistic["X"])
    assert table.statistic["WT"] == pytest.approx(fit.minus2ll - bql.fit(larger, frame).minus2ll, rel=0.1, abs=0.02)


def test_phenobarbital_is_ranked_as_by_refits(shared):
    data = bql.read_data(shared / "nonmem/pheno_focei/pheno.dta")
    for free in ([], patients.PAIRS[:2]):
        assert patients.against_refits(patients.phenobarbital.free(free), data).refit.is_monotonic_decreasing


def test_fits_side_by_side():
    frame = line_frame()
    fits = dict(flat=bql.fit(line.fix({"slope": 0}), frame), full=bql.fit(line, frame), omit=bql.fit(line, frame, "m1"))
    result = bql.compare_fits(fits)
    table = result.table()
    assert table.loc["change in -2LL", "full"] == pytest.approx(
        -bql.likelihood_ratio_test(*list(fits.values())[:2]).statistic
    )
    assert np.isnan(table.loc["change in -2LL", "omit"]) and table.loc["estimated"].tolist() == [3, 4, 4]
    assert table.loc["slope"].tolist() == [fit.params["slope"] for fit in fits.values()]
    assert "0 (fixed)" in str(result) and "AIC favours full" in result.verdict and "rule: omit" in result.verdict
    assert list(bql.compare_fits(list(fits.values())).table()) == ["1: line", "2: line", "3: line"]
    assert len(result.plot().axes) == 4
