import base64
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import LINE, line, line_frame
from scipy import stats

import jaxbql as bql
from jaxbql.examples import TRUTH, oral

STORED = Path(__file__).parent / "format1"


def test_predict_is_in_file_order_and_follows_nonmems_covariate_rule():
    model = bql.model()(lambda t, e, s: bql.Normal(bql.pk.one_compartment(s, cl=s.CL, v=10), add=1))
    frame = pd.DataFrame(dict(ID=1, TIME=[0, 20, 10], AMT=[100, 0, 0], CL=[1, 2, 2]))
    assert bql.predict(model, frame).PRED.tolist() == pytest.approx([10 * np.exp(-4), 1.35335283237])
    assert bql.predict(model, bql.read_data(frame, carry_forward=True)).PRED[1] == pytest.approx(3.67879441171)


def test_a_failed_solver_is_reported():
    def blow_up(theta, eta, subject):
        return bql.Normal(bql.pk.ode(lambda t, y: dict(y=y.y**2), subject, init=dict(y=1.0)).y, add=1)

    with pytest.raises(bql.ModelError, match=r"row 2 .*ODE solver failed"):
        bql.predict(bql.model()(blow_up), pd.DataFrame(dict(ID=1, TIME=[0, 0.5, 2])))


def test_simulate_follows_the_model_and_each_records_limit():
    design = line_frame(2000)[["ID", "TIME"]].assign(LLOQ=lambda f: np.where(f.TIME == 4, -0.5, -99))
    frame = bql.simulate(line, design, LINE, seed=1).to_frame()
    wide = frame.pivot(index="ID", columns="TIME", values="DV")
    assert stats.kstest(wide[0], stats.norm(1, np.hypot(0.8, 0.5)).cdf).pvalue > 0.01
    assert np.cov(wide[0], wide[1])[0, 1] == pytest.approx(0.64, abs=0.07)
    assert frame.groupby("TIME").CENS.mean().tolist() == pytest.approx(
        [0, 0, 0, 0, stats.norm.cdf(0.1 / 0.943)], abs=0.03
    )
    assert frame.equals(bql.simulate(line, design, LINE, seed=1).to_frame())


def test_a_fit_and_its_model_predict_and_simulate_at_the_estimates():
    frame = line_frame()
    fit = bql.fit(line, frame)
    assert fit.model.init == fit.params and line.init["slope"] == 0
    for source in (fit, fit.model):
        expected = fit.params["mean"] + fit.params["slope"] * frame.TIME
        assert bql.predict(source, frame).PRED.to_numpy() == pytest.approx(expected)
        assert bql.simulate(source, frame, seed=1).digest == bql.simulate(line, frame, fit.params, seed=1).digest


def test_estimates_that_have_rounded_to_their_bounds_still_make_a_model():
    declare = bql.model(eta=bql.Block(sd=dict(a=1, b=1, c=1)))
    model = declare(lambda t, e, s: bql.Normal(e.a + e.b + e.c, sd=1))
    params = dict.fromkeys(model.init, 1.0) | {"sd(a)": 0.0}
    params |= {"corr(a,b)": -0.5, "corr(a,c)": -0.5, "corr(b,c)": -0.5 - 1e-15}
    fit = bql.Fit(bql.Likelihood(model, line_frame(2)), params, 0.0, [], {}, None, {}, 0.0, [], "", 0.1)
    assert fit.model.init == pytest.approx(params)


def test_only_an_exponentiated_effect_has_a_cv(fitted):
    assert fitted.table().loc["sd(cl)", "cv%"] == pytest.approx(
        100 * stats.lognorm(fitted.params["sd(cl)"]).std() / stats.lognorm(fitted.params["sd(cl)"]).mean()
    )
    added = bql.fit(line, line_frame())
    assert added.table()["cv%"].isna().all() and "CV%" not in str(added)

    def function(t, e, s):
        ode = bql.pk.ode(lambda _, y: [-jnp.exp(e.in_rates) * y.y], s, init=dict(y=1)).y
        plain = jnp.exp(0.1 * s.time + e.summed + e.occasion) + jnp.exp(jnp.where(s.time > 1, e.chosen, 0.0))
        logits = jax.nn.sigmoid(e.sigmoid) + jnp.exp(e.odds) / (1 + jnp.exp(e.odds)) + 1 / (1 + jnp.exp(-e.negated))
        return bql.Normal(ode + plain + logits + jnp.exp(2 * e.scaled) + jnp.exp(e.both) + e.both, sd=1)

    names = ["in_rates", "summed", "chosen", "sigmoid", "odds", "negated", "scaled", "both", "unused"]
    effects = [bql.Diagonal(sd=dict.fromkeys(names, 1)), bql.Diagonal(sd=dict(occasion=1), per="ID")]
    study = bql.Likelihood(bql.model(eta=effects)(function), line_frame(2)).study
    assert study.exponentiated == {"in_rates", "summed", "chosen", "occasion"}


def test_save_and_load(fitted, tmp_path):
    loaded = bql.load_fit(fitted.save(tmp_path / "fit.json"), oral.with_init(TRUTH), fitted.data.to_frame())
    assert (loaded.params, loaded.minus2ll, loaded.verdict) == (fitted.params, fitted.minus2ll, fitted.verdict)
    pd.testing.assert_frame_equal(loaded.table(), fitted.table())
    assert (loaded.se_error, loaded.integration_error) == (fitted.se_error, fitted.integration_error)
    assert -2 * loaded.likelihood(loaded.params) == pytest.approx(loaded.minus2ll, abs=1e-8)
    assert [path.name for path in tmp_path.iterdir()] == ["fit.json"]


def test_load_refuses_another_model_or_data(fitted, tmp_path):
    path, frame = fitted.save(tmp_path / "fit.json"), fitted.data.to_frame()
    other = bql.Model(
        lambda t, e, s: bql.Normal(jnp.exp(e.cl) * s.WT, add=t.add), oral.shapes, oral.effects, oral.parameters
    )
    for model, data, words in [
        (oral, frame.assign(DV=frame.DV.where(frame.index != 4, 9.0)), "records differ"),
        (oral, frame.assign(WT=frame.WT + 0.1), "covariates"),
        (oral.fix("ka"), frame, "parameters"),
        (other, frame, "another model"),
    ]:
        with pytest.raises(ValueError, match=words):
            bql.load_fit(path, model, data)
    content = path.read_text()
    for text, words in [
        (content[:500], "cannot be read"),
        (json.dumps(json.loads(content) | {"version": 99}), "newer"),
    ]:
        path.write_text(text)
        with pytest.raises(bql.DataError, match=words):
            bql.load_fit(path, oral, frame)


@pytest.mark.parametrize("path", [STORED / "fit.json", STORED.with_name("format2") / "fit.json"], ids=["1", "2"])
def test_the_stored_example_of_each_format_opens_whole(path):
    loaded, fresh = bql.load_fit(path, line, STORED / "data.csv"), bql.fit(line, STORED / "data.csv")
    assert loaded.converged and loaded.minus2ll == pytest.approx(fresh.minus2ll, abs=0.01) and loaded.se_error < 0.01
    assert -2 * loaded.likelihood(loaded.params) == pytest.approx(loaded.minus2ll, abs=1e-6)
    pd.testing.assert_frame_equal(loaded.table(), fresh.table(), rtol=0.01)
    pd.testing.assert_frame_equal(loaded.etas, fresh.etas, atol=0.01)


def test_the_problems_of_a_fit_in_format_1_survive_saving_it_again(tmp_path):
    sentences = [
        "The optimiser stopped short of a maximum. Try other starting values, or a simpler model.",
        "The integration tolerance of 0.1 was not met even by the finest rule; integration_check(fit) lists the "
        "hardest subjects.",
        "Unidentifiable from these data: mean, slope. Fix or remove a parameter.",
    ]
    content = json.loads((STORED / "fit.json").read_text())
    content["results"] |= {"problems": sentences, "flags": {"mean": "unidentifiable"}}
    (tmp_path / "old.json").write_text(json.dumps(content))
    old = bql.load_fit(tmp_path / "old.json", line, STORED / "data.csv")
    new = bql.load_fit(old.save(tmp_path / "new.json"), line, STORED / "data.csv")
    assert old.verdict == new.verdict == " ".join(["NOT converged.", *sentences])
    assert new.flags == {"mean": "unidentifiable"}


def test_report_is_self_contained_and_keeps_text_inert(tmp_path):
    frame = line_frame(20).assign(ID=lambda f: "<script>$\\x$" + f.ID.astype(str))
    page = bql.fit(line, frame).report(tmp_path / "report.html").read_text("utf-8")
    pictures = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    assert len(pictures) == page.count("src=") == 10 and "Not available" not in page
    assert "&lt;script&gt;" in page and "<script" not in page and "http" not in page.replace("http-equiv", "")[:3000]
    assert not any(b"<script" in base64.b64decode(picture) for picture in pictures)
