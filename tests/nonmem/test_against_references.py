"""Converted models against SciPy, and the check and the audit against output that NumPy writes in NONMEM's place."""

import shlex

import nonmem_runs
import numpy as np
import pandas as pd
import pytest
import streams
from scipy import linalg, optimize, stats
from streams import convert

import jaxbql as bql
from jaxbql.cli import main

pytestmark = pytest.mark.slow

TIMES = [0.5, 2.0, 9.0]
K, K12, K21, K13, K31, KA = 0.3, 0.5, 0.2, 0.1, 0.04, 1.5


def rate_matrix(peripheries, depot):
    size = 1 + peripheries + depot
    matrix, c = np.zeros((size, size)), int(depot)
    flows = [(c, c + 1, K12), (c + 1, c, K21), (c, c + 2, K13), (c + 2, c, K31)][: 2 * peripheries]
    for source, target, rate in flows + [(0, 1, KA)] * depot:
        matrix[[source, target], source] += [-rate, rate]
    matrix[c, c] -= K
    return matrix


def exponents(peripheries):
    rates = np.sort(-linalg.eigvals(rate_matrix(peripheries, False)).real)[::-1]
    return dict(zip(("ALPHA", "BETA", "GAMMA"), rates, strict=False))


ALPHA, BETA = exponents(1).values()
LIBRARY = [
    (1, 1, dict(K=K)),
    (2, 2, dict(CL=10 * K, V=10)),
    (3, 1, dict(K=K, K12=K12, K21=K21)),
    (3, 3, dict(CL=10 * K, V=10, Q=10 * K12, VSS=35)),
    (3, 5, dict(AOB=(ALPHA - K21) / (K21 - BETA)) | exponents(1)),
    (4, 4, dict(CL=10 * K, V2=10, Q=10 * K12, V3=25)),
    (4, 6, dict(K32=K21) | exponents(1)),
    (11, 4, dict(CL=10 * K, V1=10, Q2=10 * K12, V2=25, Q3=10 * K13, V3=25)),
    (11, 6, dict(K21=K21, K31=K31) | exponents(2)),
    (12, 1, dict(K=K, K23=K12, K32=K21, K24=K13, K42=K31)),
    (12, 4, dict(CL=10 * K, V2=10, Q3=10 * K12, V3=25, Q4=10 * K13, V4=25)),
]


def predicted(folder, routine, pk, rows, inputs="ID TIME AMT DV CMT", error="Y = F + EPS(1)"):
    stream = f"$PROB\n$INPUT {inputs}\n$DATA study.csv\n$SUB {routine}\n$PK\n{pk}\n$ERROR\n{error}\n$SIGMA 1"
    run = convert(folder, stream, rows)
    table = bql.predict(run.model, run.data)
    return table["PRED"][table["EVID"] == 0].to_numpy()


@pytest.mark.parametrize(("advan", "trans", "values"), LIBRARY)
def test_library_routines(tmp_path, advan, trans, values):
    peripheries, depot = {1: 0, 2: 0, 3: 1, 4: 1}.get(advan, 2), advan % 2 == 0
    pk = "\n".join(f"{name} = {value}" for name, value in (values | dict(KA=KA, SC=4, F1=0.8, ALAG1=0.25)).items())
    amounts = np.array([80 * linalg.expm(rate_matrix(peripheries, depot) * (t - 0.25))[:, 0] for t in TIMES])
    rows = "1,0,100,.,.\n" + "".join(f"1,{t},.,1,.\n" for t in TIMES)
    assert predicted(tmp_path, f"ADVAN{advan} TRANS{trans}", pk, rows) == pytest.approx(amounts[:, int(depot)] / 4)
    if trans == 4:  # the last compartment, which no closed form gives
        last = f"Y = A({amounts.shape[1]}) + EPS(1)"
        assert predicted(tmp_path, f"ADVAN{advan} TRANS4", pk, rows, error=last) == pytest.approx(amounts[:, -1], 1e-5)


def test_general_linear_model_with_defaults_a_duration_and_an_initial_amount(tmp_path):
    routine = "ADVAN7\n$MODEL COMP=(PERIPH) COMP=(CENTRAL DEFDOSE)"
    pk = f"K20 = {K}\nK2T1 = {K12}\nK12 = {K21}\nD2 = 0.25\nS2 = 4\nIF (A_0FLG.EQ.1) THEN\nA_0(1) = 7\nENDIF"
    matrix = rate_matrix(1, False)
    step = linalg.expm(matrix * 0.25)
    at_end = step @ [0, 7] + np.linalg.solve(matrix, (step - np.eye(2)) @ [400, 0])
    rows = "1,0,100,.,-2\n" + "".join(f"1,{t},.,1,.\n" for t in TIMES)
    expected = [(linalg.expm(matrix * (t - 0.25)) @ at_end)[0] / 4 for t in TIMES]
    assert predicted(tmp_path, routine, pk, rows, "ID TIME AMT DV RATE") == pytest.approx(expected, 1e-5)


def test_urine_is_collected_only_while_its_compartment_is_on(tmp_path):
    rows = "1,0,100,.,1,1\n1,1,.,.,2,2\n1,3,.,1,-2,0\n1,4,.,.,2,2\n1,6,.,1,2,0\n1,8,.,1,2,0\n"
    left = lambda t: 100 * np.exp(-K * t)  # noqa: E731
    expected = 0.4 * np.array([left(1) - left(3), left(4) - left(6), left(4) - left(8)]) / 2
    assert predicted(
        tmp_path, "ADVAN1", f"K = {K}\nF0 = 0.4\nS2 = 2", rows, "ID TIME AMT DV CMT EVID"
    ) == pytest.approx(expected, 1e-5)


def test_an_additional_dose_precedes_a_sample_at_its_time(tmp_path):
    rows = "1,0,100,.,12,2\n1,12,.,1,.,.\n"
    assert predicted(tmp_path, "ADVAN1", f"K = {K}", rows, "ID TIME AMT DV II ADDL") == pytest.approx(
        100 + 100 * np.exp(-12 * K)
    )


def test_saturable_elimination(tmp_path):
    expected = [optimize.brentq(lambda a, t=t: 100 - a + 20 * np.log(100 / a) - 15 * t, 1e-9, 100) for t in TIMES]
    rows = "1,0,100,.,.\n" + "".join(f"1,{t},.,1,.\n" for t in TIMES)
    assert predicted(tmp_path, "ADVAN10", "VM = 15\nKM = 20", rows) == pytest.approx(expected, 1e-5)


def test_correlated_eps_and_another_likelihood_under_pred(tmp_path):
    stream = """$PROB\n$INPUT ID TYPE DV\n$DATA study.csv\n$PRED
M = THETA(1)
Y = M * EXP(EPS(1)) + EPS(2)
IF (TYPE.EQ.2) THEN
  F_FLAG = 2
  Y = -2 * (DV * LOG(M) - M - GAMLN(DV + 1))
ENDIF
$THETA 3\n$SIGMA BLOCK(2) 0.04 0.01 0.25"""
    run = convert(tmp_path, stream, "1,1,2.5\n1,2,4\n2,2,0\n")
    expected = stats.norm.logpdf(2.5, 3, np.sqrt(9 * 0.04 + 6 * 0.01 + 0.25)) + stats.poisson.logpmf([4, 0], 3).sum()
    assert bql.Likelihood(run.model, run.data)(run.model.init) == pytest.approx(expected)


DECAY = """\
$PROBLEM A bolus
$INPUT ID TIME AMT DV BLQ
$DATA study.csv IGNORE=@ IGNORE=(BLQ.EQ.1)
$SUBROUTINE ADVAN1
$PK
K = THETA(1) * EXP(ETA(1))
S1 = THETA(2)
$ERROR
Y = F * (1 + EPS(1))
$THETA (0, 0.3) (0, 20)
$OMEGA 0.1
$SIGMA 0.1
$ESTIMATION METHOD=1 INTERACTION
$TABLE ID PRED NOAPPEND FILE=run1.tab
"""
METHODS = dict(FO="METHOD=0", FOCE="METHOD=COND", FOCEI="METHOD=1 INTER", Laplace="METHOD=1 LAPLACE INTER")


def one_subject(method, t, y):
    """The objective and mode by Wang (2007), at k = 0.2, v = 10, omega = 0.09 and sigma = 0.04."""

    def f(eta):
        return 10 * np.exp(-0.2 * np.exp(eta) * t)

    def deviance(eta):
        variance = 0.04 * f(eta * (method in ("FOCEI", "Laplace"))) ** 2
        return (np.log(variance) + (y - f(eta)) ** 2 / variance).sum() + eta**2 / 0.09

    mode = optimize.minimize_scalar(deviance, (-0.1, 0.1), tol=1e-12).x
    at = 0.0 if method == "FO" else mode
    g = -0.2 * np.exp(at) * t * f(at)
    if method in ("FO", "FOCE"):
        covariance, residual = 0.09 * np.outer(g, g) + np.diag(0.04 * f(0) ** 2), y - f(at) + g * at
        return np.linalg.slogdet(covariance)[1] + residual @ np.linalg.solve(covariance, residual), mode
    curvature = 1 / 0.09 + ((g / f(at)) ** 2).sum() * (1 / 0.04 + 2)
    if method == "Laplace":
        curvature = (deviance(mode + 1e-4) - 2 * deviance(mode) + deviance(mode - 1e-4)) / 2e-8
    return deviance(mode) + np.log(0.09 * curvature), mode


def finished_run(folder, method="FOCEI"):
    """The stream's path, and the data, with all the output of a run beside it."""
    generator, times = np.random.default_rng(1), np.array([0, 1, 4, 8, 12, 16.0])
    frame = pd.DataFrame(dict(ID=np.repeat(range(1, 31), 6), TIME=np.tile(times, 30)))
    frame["AMT"] = 100 * (frame.TIME == 0)
    true = 10 * np.exp(-0.2 * np.exp(0.3 * generator.standard_normal(30).repeat(6)) * frame.TIME)
    frame["DV"] = (true * (1 + 0.2 * generator.standard_normal(180))).round(4) * (frame.TIME > 0)
    frame["BLQ"] = ((frame.DV < 0.5) & (frame.TIME > 0)).astype(int)
    kept = frame[frame.BLQ == 0]
    samples = kept[kept.TIME > 0].groupby("ID")
    each, modes = np.array([one_subject(method, s.TIME.to_numpy(), s.DV.to_numpy()) for _, s in samples]).T
    values = {"THETA1": 0.2, "THETA2": 10, "SIGMA(1,1)": 0.04, "OMEGA(1,1)": 0.09}
    (folder / "run1.ext").write_text(streams.ext(values, each.sum()))
    (folder / "run1.lst").write_text(f" TOT. NO. OF OBS RECS: {len(kept) - 30}\n TOT. NO. OF INDIVIDUALS: 30\n")
    lines = [f"{k} {k} {mode:.5E} {own}" for k, (mode, own) in enumerate(zip(modes, each, strict=True), 1)]
    (folder / "run1.phi").write_text("\n".join(["TABLE NO. 1", " SUBJECT_NO ID ETA(1) OBJ", *lines]))
    lines = [f" {row.ID:.4E} {10 * np.exp(-0.2 * row.TIME):.4E}" for row in kept.itertuples()]
    (folder / "run1.tab").write_text("\n".join(["TABLE NO. 1", " ID PRED", *lines]))
    return streams.write(folder, DECAY, frame.to_csv(index=False), ESTIMATION=f"$EST {METHODS[method]}"), frame


@pytest.mark.parametrize("method", METHODS)
def test_each_approximation(tmp_path, method):
    run = bql.read_nonmem(finished_run(tmp_path, method)[0])
    check = run.check()
    assert check.passed and len(check.table()) == 5 and check.method == method
    assert check.ofv == pytest.approx(run.ofv, abs=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "failing"),
    [
        ("S1 = THETA(2)", "S1 = 1.0002 * THETA(2)", ["PRED"]),
        ("EXP(ETA(1))", "EXP(-ETA(1))", ["modes"]),
        ("(1 + EPS(1))", "(1 + 1.04 * EPS(1))", ["objective"]),
        (" IGNORE=(BLQ.EQ.1)", "", ["observations", "modes", "objective"]),
    ],
)
def test_a_run_that_differs_fails_its_check(tmp_path, old, new, failing):
    path, _ = finished_run(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    check = bql.read_nonmem(path).check()
    assert not check.passed and check.verdict.startswith("CHECK FAILED")
    assert [name.split()[0] for name in check.table().query("not agrees").index] == failing


def test_a_run_without_results_does_not_pass(tmp_path):
    check = convert(tmp_path).check()
    assert not check.passed and "no results were found" in check.verdict and len(check.plot().axes) == 1


def test_convert_and_audit(tmp_path, capsys):
    path, frame = finished_run(tmp_path)
    out, audited = tmp_path / "converted", tmp_path / "audited"
    assert main(["convert", str(path), "--out", str(out)]) == 0
    assert main(["convert", str(path), "--out", str(out)]) == 2
    assert main(["fit", str(out / "model.py"), str(out / "data.csv"), "--out", str(out)]) == 0
    assert main(["audit", str(path)]) == 2 and "--read lloq=" in capsys.readouterr().err

    assert main(["audit", str(path), "--read", "lloq=0.5", "--out", str(audited)]) == 0
    printed = capsys.readouterr().out
    assert f"Put back {frame.BLQ.sum()} BQL records" in printed and "including the BQL records" in printed
    assert pd.read_csv(audited / "put_back.csv")["line"].tolist() == (frame.index[frame.BLQ == 1] + 2).tolist()
    plain, beside = pd.read_csv(out / "estimates.csv"), pd.read_csv(audited / "nonmem.csv")
    assert beside["exact"].to_numpy() == pytest.approx(plain["estimate"].to_numpy(), rel=5e-3)
    assert "Check against NONMEM" in (audited / "report.html").read_text("utf-8")

    path.write_text(path.read_text().replace("S1 = THETA(2)", "S1 = 2 * THETA(2)"))
    assert main(["audit", str(path), "--read", "lloq=0.5"]) == 1
    assert capsys.readouterr().out.startswith("CHECK FAILED")


def test_every_shared_run_has_nonmems_counts_or_is_refused(shared):
    for name, entry in nonmem_runs.index().iterrows():
        try:
            data = nonmem_runs.read(name).data
        except bql.ModelError as error:
            assert entry.required == "no" and " line " in str(error)
        else:
            assert (data.n_subjects, (data.rows.evid == 0).sum()) == (entry.subjects, entry.observations)


@pytest.mark.parametrize(
    "name", ["theoph_fo", "mox_iov_log", "bauer_m3_laplace", "ddmore245_date", "ddmore294_zebrafish"]
)
def test_shared_runs_pass_their_check(shared, name):
    assert nonmem_runs.read(name).check().passed


def test_an_audit_that_is_stopped_claims_no_exact_value_and_can_go_on(tmp_path, capsys):
    path, out = finished_run(tmp_path)[0], tmp_path / "audited"
    assert main(["audit", str(path), "--read", "lloq=0.5", "--time-limit", "1e-4", "--out", str(out)]) == 1
    printed = capsys.readouterr().out
    assert "NOT converged" in printed and "The exact objective" not in printed
    assert main(shlex.split(printed.rpartition("this fit: jaxbql ")[2])) == 0
