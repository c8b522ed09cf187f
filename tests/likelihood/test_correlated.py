"""`Serial` and `Joint` against SciPy's multivariate normal, on linear models with a random intercept."""

import functools

import features
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxbql as bql
from jaxbql import Real

FRACTION = Real(0.5, lower=0, upper=1)
declared = functools.partial(bql.model, eta=bql.Diagonal(sd=dict(b=0.5)))
THETA = dict(level=Real(0), s=bql.Positive(1), phi=FRACTION)


@declared(theta=THETA)
def markov(theta, eta, subject):
    return bql.Normal(theta.level - 0.1 * subject.time + eta.b, sd=theta.s, corr=bql.Serial(theta.phi))


@declared(theta=THETA | dict(power=Real(1, 0, 2), share=FRACTION))
def general(theta, eta, subject):
    corr = bql.Serial(theta.phi, theta.power, theta.share, by="PLACE")
    return bql.Normal(theta.level - 0.1 * subject.time + eta.b, sd=theta.s, corr=corr)


@declared(theta=THETA | dict(phi=Real(0, -1, 1)))
def joint(theta, eta, subject):
    mean = theta.level - 0.1 * subject.time + eta.b
    laws = {
        1: bql.Normal(mean, sd=theta.s),
        2: bql.LogNormal(jnp.exp(mean), sd=theta.s),
        3: bql.Normal(mean, sd=theta.s),
    }
    return bql.Joint(laws, jnp.array([[1, theta.phi, 0.3], [theta.phi, 1, 0], [0.3, 0, 1]]))


@declared(theta=dict(level=Real(0), s=bql.Positive(1)))
def independent(theta, eta, subject):
    return bql.Normal(theta.level - 0.1 * subject.time + eta.b, sd=theta.s)


# One letter a record: quantified, below, above, in an interval, missing; and a reset.
PATTERNS = ["qqqqqq", "qbbqbb", "bbbbqq", "qaabq", "iibaiq", "qb|bbq", "bmbqmq", "b"]


def table(endpoints=False):
    generator, rows = np.random.default_rng(0), []
    for subject, pattern in enumerate(PATTERNS):
        times = np.cumsum(generator.uniform(0.3, 2, len(pattern)))
        for k, (kind, value) in enumerate(zip(pattern, generator.normal(size=len(pattern)), strict=True)):
            ends = dict(b=(-np.inf, value), a=(value, np.inf), i=(value - 0.7, value)).get(kind, (value, value))
            time, dvid = (times[k // 3], 1 + k % 3) if endpoints else (times[k], 1)
            rows.append((subject, time, dvid, (5 * k) % 7, kind, pattern[: k + 1].count("|"), *ends))
    return pd.DataFrame(rows, columns=["ID", "TIME", "DVID", "PLACE", "kind", "period", "low", "high"])


def read(frame):
    frame = frame[frame.kind != "|"].assign(period=0) if frame.DVID.max() > 1 else frame
    measured = frame[["low", "high"]].where(frame.DVID != 2, np.exp(frame[["low", "high"]]), axis=0)
    return bql.read_data(
        frame[["ID", "TIME", "DVID", "PLACE"]].assign(
            EVID=3 * (frame.kind == "|"),
            DV=measured.high.where(frame.kind != "a", measured.low).where(~frame.kind.isin(["m", "|"])),
            CENS=frame.kind.map(dict(b=1, i=1, a=-1)).fillna(0),
            LIMIT=measured.low.where(frame.kind == "i"),
        )
    )


def correlation(model, p, own):
    if model is joint:
        matrix = np.array([[1, p["phi"], 0.3], [p["phi"], 1, 0], [0.3, 0, 1]])
        return matrix[np.ix_(own.DVID - 1, own.DVID - 1)] * np.equal.outer(*[own.TIME.to_numpy()] * 2)
    place, period = own["PLACE" if model is general else "TIME"].to_numpy(), own.period.to_numpy()
    matrix = p.get("share", 1) * p["phi"] ** np.abs(place[:, None] - place) ** p.get("power", 1)
    return np.where(np.eye(len(own)), 1, matrix * np.equal.outer(period, period))


def reference(model, p, frame, kinds="qbai"):
    """The random intercept is integrated out in closed form."""
    values = []
    for _, own in frame.groupby("ID"):
        own = own[own.kind.isin(list(kinds))]
        covariance = p["s"] ** 2 * correlation(model, p, own) + p["sd(b)"] ** 2
        low, high = (own[end].to_numpy() - p["level"] + 0.1 * own.TIME.to_numpy() for end in ("low", "high"))
        q, c = np.flatnonzero(own.kind == "q"), np.flatnonzero(own.kind != "q")
        total = -own.low[(own.kind == "q") & (own.DVID == 2)].sum()
        total += stats.multivariate_normal(cov=covariance[np.ix_(q, q)]).logpdf(low[q]) if len(q) else 0
        if len(c):
            weights = np.linalg.solve(covariance[np.ix_(q, q)], covariance[np.ix_(q, c)]).T
            rest = covariance[np.ix_(c, c)] - weights @ covariance[np.ix_(q, c)]
            law = stats.multivariate_normal(weights @ low[q], rest, seed=0, maxpts=40_000, abseps=0, releps=0)
            total += np.log(law.cdf(high[c], lower_limit=low[c]))
        values.append(total)
    return np.array(values)


@functools.cache
def likelihood(model, method="m3"):
    return bql.Likelihood(model, read(table(model is joint)), method)


MODELS = [pytest.param(markov, id="markov")]
MODELS += [pytest.param(model, id=model.name, marks=pytest.mark.slow) for model in (general, joint)]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=6)
@given(
    st.floats(-1, 1), st.floats(0.8, 2), st.floats(0, 0.8), st.floats(0.1, 1.5), st.floats(0.4, 2), st.floats(0.3, 0.95)
)
def test_any_censoring_against_the_multivariate_normal(model, level, s, phi, sd, power, share):
    drawn = {"level": level, "s": s, "phi": phi, "sd(b)": sd, "power": power, "share": share}
    p = {name: drawn[name] for name in model.init}
    expected = reference(model, p, table(model is joint))
    assert np.asarray(likelihood(model).per_subject(p)) == pytest.approx(expected, abs=3e-3)


@pytest.mark.parametrize("model", MODELS)
def test_scores_are_those_of_the_multivariate_normal(model):
    p, frame = model.init | dict(phi=0.7), table(model is joint)
    for name, scores in likelihood(model).scores(p).items():
        ahead, behind = (reference(model, p | {name: p[name] + step}, frame) for step in (0.005, -0.005))
        assert np.asarray(scores) == pytest.approx((ahead - behind) / 0.01, abs=0.02, rel=0.005), name


@pytest.mark.slow
def test_no_correlation_gives_the_independent_result():
    p = dict(level=0.3, s=0.9) | {"sd(b)": 0.6}
    expected = np.asarray(likelihood(independent).per_subject(p))
    assert np.asarray(likelihood(markov).per_subject(p | dict(phi=0.0))) == pytest.approx(expected, abs=1e-5)
    unshared = p | dict(phi=0.8, power=1.0, share=0.0)
    assert np.asarray(likelihood(general).per_subject(unshared)) == pytest.approx(expected, abs=1e-5)
    assert np.isfinite(list(likelihood(markov).scores(p | dict(phi=0.0)).values())).all()


@pytest.mark.slow
def test_omitted_records_are_marginalised_out_and_substituted_ones_stay_correlated():
    p, frame = markov.init | dict(phi=0.7), table()
    omitted = reference(markov, p, frame, "qa")
    assert np.asarray(likelihood(markov, "m4-omit").per_subject(p)) == pytest.approx(omitted, abs=1e-3)
    ahead, behind = (p | dict(phi=0.7 + step) for step in (0.005, -0.005))
    dropped = [reference(markov, at, frame) - reference(markov, at, frame, "qa") for at in (ahead, behind)]
    assert np.asarray(likelihood(markov).dropped_scores(p)["phi"]) == pytest.approx(
        np.subtract(*dropped) / 0.01, abs=0.03
    )

    frame = frame[frame.ID == 1].assign(high=lambda f: f.high.where(f.kind == "q", 0.4))
    later = (frame.kind == "b") & (frame.kind.shift() == "b")
    for method, value, kept in (("m5", 0.2, frame), ("m6", 0.2, frame[~later]), ("m7", 0.0, frame)):
        replaced = kept.assign(low=kept.low.where(kept.kind == "q", value), kind="q")
        assert bql.Likelihood(markov, read(frame), method)(p) == pytest.approx(reference(markov, p, replaced)[0])


@bql.model()
def standard(theta, eta, subject):
    return bql.Normal(0.0, sd=1.0, corr=bql.Serial(subject.PHI))


def runs(*subjects):
    """Each is a phi and its values, where None is below -1."""
    rows = [
        (k, t, phi, y or -1 * (y is None), 1 * (y is None))
        for k, (phi, ys) in enumerate(subjects)
        for t, y in enumerate(ys)
    ]
    return pd.DataFrame(rows, columns=["ID", "TIME", "PHI", "DV", "CENS"])


@pytest.mark.slow
def test_runs_without_any_parameter_or_random_effect():
    """The value for a hundred comes from a Gauss-Legendre recursion with 300 nodes."""
    data = runs((0.8, [None] * 2), (0.0, [None] * 2), (0.8, [0.5, None, 0]), (0.9, [None] * 20), (0.9, [None] * 100))
    lik = bql.Likelihood(standard, data)
    expected = [-2.32650368, -3.68204329, -7.31612732, -5.61133, -19.8504]
    assert (np.abs(lik.per_subject({}) - np.array(expected)) < [1e-5, 1e-8, 1e-8, 4e-3, 0.03]).all()
    assert lik.under("m4-omit").per_subject({})[2] == pytest.approx(-1.78612043, abs=1e-8)
    fit = bql.fit(standard, data, tolerance=0.02)
    assert fit.converged and fit.minus2ll == pytest.approx(-2 * sum(expected), abs=0.02)


@pytest.mark.slow
def test_a_sample_before_any_drug_is_certain_and_breaks_no_link():
    @bql.model(theta=dict(v=bql.Positive(10)))
    def oral(theta, eta, subject):
        conc = bql.pk.one_compartment(subject, cl=1.0, v=theta.v, ka=1.0)
        return bql.LogNormal(conc, sd=0.3, corr=bql.Serial(0.8))

    frame = pd.DataFrame(dict(ID=1, TIME=[0, 0, 1, 3], AMT=[0, 100, 0, 0], DV=[1, None, 5, 7], CENS=[1, 0, 0, 0]))
    mean = np.log(100 / 10 / 0.9 * (np.exp(-0.1 * np.array([1, 3])) - np.exp(-np.array([1, 3]))))
    expected = stats.multivariate_normal(mean, 0.09 * np.array([[1, 0.64], [0.64, 1]])).logpdf(np.log([5, 7]))
    value, gradient = jax.value_and_grad(bql.Likelihood(oral, frame))(oral.init)
    assert value == pytest.approx(expected - np.log(35)) and np.isfinite(gradient["v"])


@pytest.mark.parametrize("model", [markov, general, joint], ids=lambda model: model.name)
def test_simulated_values_have_the_covariance(model):
    design = table(model is joint).query("ID == 5").assign(kind=lambda f: f.kind.replace("b", "q"))
    p = model.init | dict(phi=0.7)
    data = bql.simulate(
        model, read(pd.concat([design.assign(ID=k) for k in range(2000)], ignore_index=True)), p, seed=0
    )
    values, own = data.rows.dv[data.rows.evid == 0].reshape(2000, -1), design[design.kind == "q"]
    values[:, own.DVID == 2] = np.log(values[:, own.DVID == 2])
    assert np.cov(values.T) == pytest.approx(correlation(model, p, own) + 0.25, abs=0.11)


def law(corr):
    return declared(theta=THETA)(lambda theta, eta, subject: bql.Normal(eta.b, sd=1.0, corr=corr(theta, eta, subject)))


def pair(corr, second=lambda: bql.Normal(0.0, sd=1.0)):
    first = functools.partial(bql.Normal, 0.0, sd=1.0)
    return bql.model()(lambda *_: bql.Joint({1: first(), 2: second(), 3: first()}, corr))


def series(times, **columns):
    return pd.DataFrame(dict(ID=7, TIME=times, DV=0.5) | columns)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (markov, series([0, 1, 1]), r"row 1 \(ID 7\) and .* row 2 \(ID 7\) are at the same time.*share="),
        (general.fix({"share": 1}), series([0, 1], PLACE=3), "at the same PLACE.*share="),
        (standard, runs((0.5, [0.1]), (1.2, [0.1, 0.2])), r"ID 1\): Serial has phi = 1.2.*lower=0, upper=1"),
        (standard, runs((-0.5, [0.1, 0.2])), "phi = -0.5"),
        (law(lambda *_: bql.Serial(0.9, power=2)), series(np.arange(30) / 9), "ID 7.*not positive definite.*share="),
        (law(lambda *_: bql.Serial(0.9, share=0.5)), series(np.arange(501)), "ID 7.*over 500 records"),
        (law(lambda *_: bql.Serial(0.9, share=0.5)), series(np.arange(101), CENS=1), "ID 7.*over 100 censored"),
        (markov, series(np.arange(1002), CENS=1), "ID 7.*over 1,000 censored"),
        (law(lambda t, eta, s: bql.Serial(jax.nn.sigmoid(eta.b))), series([0, 1]), "a random effect"),
        (law(lambda t, e, subject: bql.Serial(0.5 + 0 * subject.time)), series([0, 1]), "not one a record"),
        (law(lambda t, e, subject: bql.Serial(0.5, by=subject.time)), series([0, 1]), "name of a column"),
        (law(lambda *_: bql.Serial(0.5, by="visit")), series([0, 1]), "VISIT.*no such column"),
        (law(lambda *_: 0.5), series([0, 1]), r"takes Serial\(phi\)"),
        (pair(1.5), series([0, 0], DVID=[1, 2]), "ID 7.*correlation of 1.5"),
        (pair(-0.7), series([0, 0], DVID=[1, 2]), "ID 7.*not positive definite"),
        (pair(np.tril(np.ones((3, 3)))), series([0, 0], DVID=[1, 2]), "symmetric"),
        (pair(np.eye(2)), series([0, 0], DVID=[1, 2]), "3 x 3"),
        (pair(0.1, lambda: bql.StudentT(0.0, df=4, sd=1.0)), series([0, 0], DVID=[1, 2]), "Put it beside"),
    ],
)
def test_refusals_name_the_place_and_the_remedy(model, data, message):
    with pytest.raises(bql.ModelError, match=message):
        bql.Likelihood(model, data)


@pytest.mark.parametrize("method", ["m2", "m4-beal"])
def test_truncating_methods_are_refused_with_the_reason(method):
    with pytest.raises(bql.ModelError, match="does not define a joint law"):
        bql.Likelihood(markov, bql.read_data(series([0, 1]), lloq=0.1), method)


@pytest.mark.slow
def test_simulate_refit_and_check(tmp_path):
    design = pd.DataFrame(dict(ID=np.repeat(range(150), 6), TIME=np.tile(range(6), 150), DV=9))
    truth = markov.init | dict(level=0.4, phi=0.8)
    data = bql.simulate(markov, bql.read_data(design, lloq=-0.3), truth, seed=3)
    fit = bql.fit(markov, data)
    assert fit.converged and abs(fit.params["phi"] - 0.8) < 3 * fit.se["phi"] < 0.25

    errors = bql.npde(bql.fit(markov.fix(truth), data))
    assert stats.kstest(errors.table().NPDE, "norm").pvalue > 0.01 and "consistent" in errors.verdict
    assert "no correlation" in bql.autocorrelation(fit).verdict
    assert "try Serial" in bql.autocorrelation(bql.fit(independent, data)).verdict
    assert bql.vpc(fit, n=200).table().outside.mean() < 0.2

    impact, omitted = bql.omission_impact(fit).table(), bql.fit(markov, data, "m4-omit")
    assert abs(impact.predicted["level"] - omitted.params["level"]) < 0.3 * fit.se["level"]
    vectors = {name: np.array([value, 0.9 * value]) for name, value in fit.params.items()}
    alone = [fit.likelihood({name: values[k] for name, values in vectors.items()}) for k in range(2)]
    assert np.asarray(fit.likelihood.batch(vectors)) == pytest.approx(np.array(alone))
    assert bql.bootstrap(fit, 4).replicates.converged.all()

    fit.save(tmp_path / "fit.json")
    assert -2 * bql.load_fit(tmp_path / "fit.json", markov, data).likelihood(fit.params) == pytest.approx(fit.minus2ll)
    other = declared(theta=THETA)(
        lambda t, eta, s: bql.Normal(t.level - 0.1 * s.time + eta.b, sd=t.s, corr=bql.Serial(t.phi, share=0.9))
    )
    with pytest.raises(bql.ModelError, match="another model"):
        bql.load_fit(tmp_path / "fit.json", other, data)


@pytest.mark.parametrize(("options", "expected"), [({}, -604.508), (dict(power=0.7, share=0.8), -418.946)])
def test_serial_100_against_sobol_points_in_scipy(shared, options, expected):
    lik = bql.Likelihood(features.serial(**options), shared / "workloads/serial_100.csv")
    assert -2 * lik(features.SERIAL_TRUTH) == pytest.approx(expected, abs=0.02)


def test_viral_loads_against_scipy_and_skewlmm(shared):
    fit = bql.fit(features.viral("VISIT"), features.viral_loads(shared))
    assert fit.converged and -fit.minus2ll / 2 == pytest.approx(-399.817, abs=0.01)
    assert [fit.params[name] for name in ("phi", "s", "sd(b)")] == pytest.approx([0.5297, 0.7166, 0.7836], abs=0.002)
    assert fit.params["mean"][[0, 7]] == pytest.approx([3.6258, 4.7966], abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("start", [0.5, 0.99])
def test_phi_is_found_when_time_is_in_seconds(start):
    design = pd.DataFrame(dict(ID=np.repeat(range(60), 6), TIME=np.tile(range(6), 60)))
    model = declared(theta=THETA)(
        lambda theta, eta, subject: bql.Normal(theta.level + eta.b, sd=theta.s, corr=bql.Serial(theta.phi))
    )
    hourly = bql.simulate(model, design, model.init | dict(phi=0.7), seed=0).to_frame()
    in_hours, fit = bql.fit(model, hourly), bql.fit(model.with_init(dict(phi=start)), hourly.eval("TIME = 3600 * TIME"))
    assert fit.converged and fit.params["phi"] ** 3600 == pytest.approx(in_hours.params["phi"], abs=0.005)
