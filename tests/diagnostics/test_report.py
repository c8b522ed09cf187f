import hypothesis
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from matplotlib.figure import Figure
from reference import line, line_frame

import jaxbql as bql
from jaxbql.data.binning import time_bins

SCHEDULES = [[1, 24], [2, 12, 24], [0.25, 0.5, 1, 2, 4, 6, 8, 12, 24, 36], [0.5, 1, 2, 4, 168.5, 169, 170, 172]]


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.sampled_from(SCHEDULES),
    st.integers(3, 300),
    st.integers(0, 99),
    st.sampled_from([None, 3, 6]),
    st.sampled_from([2, 6]),
)
def test_bins_never_split_a_nominal_time(schedule, subjects, seed, bins, digits):
    generator = np.random.default_rng(seed)
    nominal = np.repeat(schedule, generator.integers(subjects // 2 + 1, subjects + 1, len(schedule)))
    found = time_bins(
        (nominal * (1 + 0.04 * generator.uniform(-1, 1, len(nominal)) / (1 + (nominal > 100) * 60))).round(digits), bins
    )
    if len(nominal) > 20:
        assert (pd.Series(found).groupby(nominal).nunique() == 1).all() and len(set(found)) <= (bins or 20)


def test_few_recorded_times_are_told_apart_by_who_was_sampled():
    times = np.array([[1, 168.5, 169, 191.9], [1, 168.5, 169, 192], [1.05, 168.5, 169, 192.1]])
    assert time_bins(times.ravel(), None, np.arange(3).repeat(4)).tolist() == [0, 1, 2, 3] * 3


def test_continuous_sampling_gets_bins_of_like_size():
    sizes = np.bincount(time_bins(np.random.default_rng(0).uniform(0, 48, 1000)))
    assert 7 <= len(sizes) <= 20 and sizes.min() > 25


def test_without_bql_records_nothing_is_drawn_of_them_and_axes_have_the_data_s_names():
    frame = line_frame(20, lloq=-99).rename(columns={"TIME": "Time (h)", "DV": "Conc (mg/L)"}).drop(columns="LLOQ")
    fit = bql.fit(line, frame)
    sections = fit.diagnostics()
    assert not sections.keys() & {"omission", "pattern"} and "BQL" not in str(sections["vpc"])
    (axes,) = sections["vpc"].plot(Figure()).axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Time (h)", "Conc (mg/L)") and len(
        axes.lines[0].get_xdata()
    ) == 100
    spread = sections["residuals"].table().IWRES.std()
    assert f"shrinkage is {100 * (1 - spread):.0f}%" in sections["residuals"].verdict
    assert fit.condition_number == pytest.approx(np.linalg.cond(fit.cov / np.outer(*[list(fit.se.values())] * 2)))


@pytest.mark.slow
def test_curves_follow_the_doses_and_break_at_a_reset():
    @bql.model(eta=bql.Diagonal(sd=dict(k=0.3), fixed=True))
    def bolus(theta, eta, subject):
        return bql.LogNormal(bql.pk.one_compartment(subject, cl=0.1 * jnp.exp(eta.k), v=1), sd=0.1)

    frame = pd.DataFrame(dict(ID=1, TIME=[0, 30, 33, 40], EVID=[1, 0, 4, 0], AMT=[1, 0, 1, 0], DV=[0, 0.5, 0, 0.4]))
    fit = bql.fit(bolus, frame.assign(II=12, ADDL=[2, 0, 0, 0]))
    profiles, k = bql.individual_profiles(fit), 0.1 * np.exp(fit.etas.k[1])
    curves = profiles.curves
    since = curves.TIME.to_numpy()[:, None] - np.where(curves[["period"]] == 1, [0, 12, 24], [33, 99, 99])
    assert curves.IPRED.to_numpy() == pytest.approx((np.exp(-k * since) * (since >= 0)).sum(1)) and len(curves) > 150
    drawn = [each.get_xdata() for each in profiles.plot(Figure()).axes[0].lines if each.get_label() == "individual"]
    assert np.array([[min(x), max(x)] for x in drawn]) == pytest.approx(np.array([[0, 33], [33, 40]]), abs=1e-5)
    assert bql.vpc(fit, x="TAD").table().TAD.unique().tolist() == [6, 7]


def test_a_report_is_written_when_the_bql_records_cannot_be_conditioned_on(tmp_path):
    frame = line_frame(20).assign(MDV=lambda rows: rows.CENS, SEX=lambda rows: rows.ID % 2)
    page = bql.fit(line, frame, "m4-omit").report(tmp_path / "report.html").read_text("utf-8")
    assert "Covariate screen" in page and "mdv_bql" in page
