"""The check where a mode is flat or one of several. Objectives are in closed form, or from SciPy."""

import numpy as np
import pytest
import streams
from scipy import optimize

pytestmark = pytest.mark.slow


def check(folder, y, method, sigma, values, ofv):
    stream = f"$PROB\n$INPUT ID DV\n$DATA study.csv\n$PRED\nY = {y} + EPS(1)\n$OMEGA 1\n$SIGMA {sigma}\n$EST {method}"
    (folder / "run1.ext").write_text(streams.ext({"SIGMA(1,1)": sigma, "OMEGA(1,1)": 1}, ofv))
    return streams.convert(folder, stream, "".join(f"{k},{value}\n" for k, value in enumerate(values, 1))).check()


@pytest.mark.parametrize(("wrong", "phi", "passed"), [(0, True, True), (0, False, False), (5, True, False)])
def test_only_a_flat_subject_is_set_aside(tmp_path, wrong, phi, passed):
    values = np.array([0.49, *np.linspace(-1, 0, 11)])
    each = values**2 + np.log(1 - 2 * values)  # the mode is at zero, with curvature 1 - 2y
    theirs = each + (np.arange(12) == wrong)
    if phi:
        rows = "".join(f"{k} {k} 0 {value}\n" for k, value in enumerate(theirs, 1))
        (tmp_path / "run1.phi").write_text("TABLE NO. 1\n SUBJECT_NO ID ETA(1) OBJ\n" + rows)
    result = check(tmp_path, "ETA(1)**2", "METHOD=1 LAPLACE", 1, values, theirs.sum())
    assert result.passed == passed and "ID 1 is almost flat" in result.verdict
    assert result.ofv == pytest.approx(each.sum(), abs=0.02)


def foce(y, bounds):
    def deviance(eta):
        return np.log(0.04) + (y - eta**2 - 0.5 * eta) ** 2 / 0.04 + eta**2

    mode = optimize.minimize_scalar(deviance, bounds=bounds, options=dict(xatol=1e-10)).x
    return deviance(mode) + np.log(1 + (2 * mode + 0.5) ** 2 / 0.04)


@pytest.mark.parametrize(
    ("elsewhere", "error", "passed"), [([1], 0, True), ([0, 2], 0, True), ([1], 0.05, False), ([0, 1, 2], 0, False)]
)
def test_at_most_two_subjects_may_be_at_another_mode(tmp_path, elsewhere, error, passed):
    values = [1.0, 2.0, 3.5, 5.0]
    best, other = (np.array([foce(y, bounds) for y in values]) for bounds in ((0, 4), (-4, -0.5)))
    ofv = best.sum() + (other - best)[elsewhere].sum() + error
    result = check(tmp_path, "ETA(1)**2 + 0.5*ETA(1)", "METHOD=1", 0.04, values, ofv)
    assert result.passed == passed and result.ofv == pytest.approx(best.sum(), abs=1e-3)
    assert not passed or f"but for ID {' and '.join(str(k + 1) for k in elsewhere)}." in result.verdict


def test_a_search_that_fails_does_not_confirm_the_mode_it_started_at(tmp_path):
    (tmp_path / "run1.phi").write_text("TABLE NO. 1\n SUBJECT_NO ID ETA(1) OBJ\n1 1 -3 0\n")
    result = check(tmp_path, "ASIN(ETA(1))", "METHOD=1", 1, [0.5], 0.0)
    assert not result.table()["agrees"].any() and result.table().index[0].startswith("modes")
