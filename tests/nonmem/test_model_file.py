"""The generated file: it is readable, and holds nothing of the stream as code."""

import ast

import numpy as np
import pytest
import streams
from hypothesis import given
from hypothesis import strategies as st
from streams import convert

from jaxbql.nonmem.expressions import Leaf
from jaxbql.nonmem.on_rows import Values


def test_it_keeps_the_names_and_comments(tmp_path):
    source = convert(tmp_path).source
    assert "TVCL=bql.Positive(3.0),  # THETA(1)" in source
    assert "CL = theta.TVCL * (subject.WT / 70) ** 0.75 * jnp.exp(eta.CL)  # clearance" in source
    assert "bql.pk.one_compartment(subject, cl=CL, v=V, ka=KA)" in source
    assert "bql.Normal(F, prop=theta.sd_EPS1)" in source


@pytest.mark.parametrize(
    "text",
    [
        '"""; raise SystemExit #',
        "a\rraise SystemExit",
        "a\x0craise SystemExit\x00\u2028b",
        "coding: utf-7 +AAo-raise",
        "\\",
    ],
)
def test_text_stays_a_comment(tmp_path, text):
    def code(run):
        return ast.dump(ast.parse(run.source.encode()).body[-1].body[0])

    stream = streams.ORAL.replace("clearance", text).replace("TVV", text).replace("One compartment", text)
    if "\r" in text:  # which ends a line of the stream too
        with pytest.raises(ValueError, match="line"):
            convert(tmp_path, stream)
        return
    run = convert(tmp_path, stream)
    assert code(run) == code(convert(tmp_path))
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(run.source.encode())))


ARITHMETIC = st.recursive(
    st.sampled_from(["WT", "THETA(3)", "2", "0.5", "1", "3."]),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["+", "-", "*", "/"]), inner).map("".join),
        inner.map("({})".format),
        inner.map("(-{})".format),
        inner.map("ABS({})**(-THETA(3))**2".format),
        inner.map("(-WT**2+{})".format),
    ),
    max_leaves=8,
)


@given(ARITHMETIC)
def test_arithmetic_means_what_it_does_in_fortran(tmp_path_factory, text):
    """Python reads these expressions as Fortran does, so it serves as the reference."""
    with np.errstate(all="ignore"):
        try:
            expected = eval(text, dict(WT=np.float64(70), THETA=lambda _: np.float64(1.2), ABS=abs))
        except ZeroDivisionError:
            return
    if not np.isfinite(expected):
        return
    run = convert(tmp_path_factory.mktemp("run"), KA=f"KA = {text}")
    inputs = {Leaf("column", "WT"): 70.0, Leaf("theta", 3): 1.2}
    assert Values(1, inputs.get)(run.translation.roots["closed", "ka"])[0] == pytest.approx(expected)
    (line,) = [line.strip() for line in run.source.split("\n") if line.startswith("    KA = ")]
    names = dict(jnp=np, subject=type("", (), dict(WT=np.float64(70))), theta=type("", (), dict(TVKA=np.float64(1.2))))
    assert eval(line.removeprefix("KA = "), names) == pytest.approx(expected)


def test_a_value_that_is_still_needed_keeps_a_name_of_its_own(tmp_path):
    source = convert(tmp_path, KA="KA = THETA(3)\nIF (WT.GT.80) THEN\nKA = 2\nV = V * KA\nENDIF").source
    assert "KA_2 = 2.0" in source and "V * KA_2" in source and "KA = jnp.where(subject.WT > 80, KA_2, KA)" in source


def test_same_blocks_become_occasions(tmp_path):
    run = convert(tmp_path, streams.GENERAL, streams.GENERAL_ROWS)
    assert [(block.names, block.per) for block in run.model.effects] == [(("CL", "V"), None), (("IOV",), "OCC")]
    derived = convert(
        tmp_path,
        KA="IOV = ETA(3)\nIF (TIME.GT.5) IOV = ETA(4)\nKA = THETA(3) * EXP(IOV)",
        OMEGA="$OMEGA 0.1 0.1\n$OMEGA BLOCK(1) 0.1\n$OMEGA BLOCK(1) SAME",
    )
    assert derived.data.column(derived.model.effects[-1].per).tolist() == [1, 1, 2, 2, 1, 1, 2, 2]


def test_a_value_carried_from_the_data_becomes_a_column(tmp_path):
    run = convert(tmp_path, KA="IF (NEWIND.NE.2) N = 0\nN = N + 1\nKA = THETA(3) * N")
    assert run.data.column("LAST_N").tolist() == [0, 1, 2, 3, 0, 1, 2, 3]


M3 = "W = 0.2 * F + 0.01\nIF (BLQ.EQ.0) THEN\nY = F + W*EPS(1)\nELSE\nF_FLAG = {}\nY = {}\nENDIF"


@pytest.mark.parametrize(
    ("flag", "y", "cens", "limits"),
    [
        (1, "PHI((0.3 - F) / W)", 1, [0.3, 0.3]),
        (1, "1 - PHI((F - DV) / W) + 1E-30", 1, [0.2, 0.2]),
        (2, "-2 * LOG(PHI((WT / 100 - F) / W))", 1, [0.7, 0.9]),
        (1, "1 - PHI((9 - F) / W)", -1, [9, 9]),
        (1, "PHI((0.3 - F) / (2 * W))", 0, None),  # another SD than the measured records have
        (1, "(PHI((0.3 - F) / W) - PHI(-F / W)) / PHI(F / W)", 0, None),
        (1, "PHI((THETA(3) - F) / W)", 0, None),
    ],
)
def test_only_a_true_tail_of_the_law_is_censoring(tmp_path, flag, y, cens, limits):
    run = convert(tmp_path, Y=M3.format(flag, y), SIGMA="$SIGMA 1 FIX")
    assert run.data.rows.cens.tolist() == [0, 0, 0, cens] * 2
    assert ("Distribution" in run.source) == (not cens)
    assert not cens or run.to_frame().query("CENS != 0")["DV"].tolist() == limits
