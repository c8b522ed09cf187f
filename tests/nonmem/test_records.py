"""$INPUT, $DATA and the declarations, as NM-TRAN documents them."""

import numpy as np
import pytest
import streams
from streams import convert

import jaxbql as bql


def test_synonyms_drops_dates_and_ignore(tmp_path):
    run = convert(tmp_path, streams.GENERAL, streams.GENERAL_ROWS)
    frame = run.to_frame()
    assert frame.index.tolist() == [2, 3, 4, 5, 6, 8, 9, 10]
    assert frame["TIME"].tolist() == [0, 0, 1.5, 24, 48, 96, 0, 4]
    assert frame["AMT"].tolist() == [0, 100, 0, 0, 100, 0, 100, 0]
    assert "NOTE" not in frame and run.params is None
    assert run.data.counts[:4] == (2, 3, 3, 1) and frame.loc[8, "DV"] == 0.1


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ("IGNORE=I", [2, 3, 4, 5, 6, 7, 8, 9]),
        ("IGNORE @ IGNORE(BLQ.EQ.1)", [2, 3, 4, 6, 7, 8]),
        ("ignore='@' ign=(blq=1, TIME>=12)", [2, 3, 4, 6, 7]),
        ("IGNORE=@ IGNORE=(WT.EQ.70.0)", [2, 3, 4, 5, 6, 7, 8, 9]),  # as text, 70.0 is not 70
        ("IGNORE=@ IGNORE=(WT.EQN.70.0)", [6, 7, 8, 9]),
        ("IGNORE=@ ACCEPT=(ID.EQ.2, TIME.LT.2)", [2, 3, 6, 7, 8, 9]),
        ("IGNORE=@ RECORDS=3", [2, 3, 4]),
    ],
)
def test_rows_that_are_kept(tmp_path, options, lines):
    assert convert(tmp_path, DATA=f"$DATA study.csv {options}").to_frame().index.tolist() == lines


@pytest.mark.parametrize(
    "spelled",
    [
        lambda rows: rows.replace(",", "   "),
        lambda rows: rows.replace(",", "\t").replace(".\t", "\t"),
        lambda rows: "\ufeffA title\n,,,\n" + rows.replace("\n", ",extra\r\n") + "\n",
        lambda rows: rows.replace("100", "1D2").replace("2.4", "24-1").replace(",.,", ",,"),
    ],
    ids=["spaces", "tabs", "windows", "fortran"],
)
def test_spellings_of_the_data(tmp_path, spelled):
    assert convert(tmp_path, rows=spelled(streams.ROWS)).data.digest == convert(tmp_path).data.digest


def test_letter_case_abbreviations_and_later_problems(tmp_path):
    other = streams.ORAL.lower().replace("$subroutine", "  $sub").replace("$estimation", "$est")
    other = other.replace("kA = theta(3)", "$PK\nka = theta(3)") + "$PROBLEM Another\n$MIX\n"
    assert convert(tmp_path, other).source.lower() == convert(tmp_path).source.lower()


def test_an_id_that_returns_is_a_new_subject(tmp_path):
    run = convert(tmp_path, rows=streams.ROWS + "1,0,100,.,60,0\n1,3,.,2,60,0\n", KA="KA = THETA(3) * ID")
    assert run.data.ids.tolist() == run.to_frame()["ID"].unique().tolist() == ["1", "2", "1#2"]
    assert "subject.ID_" in run.source and run.data.baseline("ID_").tolist() == [1, 2, 1]


def test_clock_times_are_rounded_and_translated(tmp_path):
    rows = "1,08:00,100,.,70,0\n1,08:20,.,2,70,0\n1,20:00,.,1,70,0\n"
    assert convert(tmp_path, rows=rows).data.rows.time.tolist() == [0, 0.33, 12]
    days = convert(tmp_path, rows=rows, DATA="$DATA study.csv TRANSLATE=(TIME/24/3)")
    assert days.data.rows.time.tolist() == [0, 0.014, 0.5]


def test_columns_that_nonmem_does_not_know_play_no_role(tmp_path):
    run = convert(tmp_path, INPUT="$INPUT ID TIME AMT DV LLOQ CENS", CL="CL = THETA(1) * LLOQ * EXP(ETA(1))")
    assert run.data.counts.quantified == 6 and "subject.LLOQ_" in run.source


@pytest.mark.parametrize(
    ("record", "sds", "correlation"),
    [
        ("$OMEGA DIAGONAL(2) 0.09 (0.2 SD)", (0.3, 0.2), None),
        ("$OMEGA (0.09)X2", (0.3, 0.3), None),
        ("$OMEGA BLOCK(2) 0.09 0.03 0.04", (0.3, 0.2), 0.5),
        ("$OMEGA BLOCK(2) 0.09 0 0.04", (0.3, 0.2), None),
        ("$OMEGA BLOCK(2) VALUES(0.04, 0.01)", (0.2, 0.2), 0.25),
        ("$OMEGA BLOCK(2) SD CORR 0.3 -0.5 0.2", (0.3, 0.2), -0.5),
        ("$OMEGA BLOCK(2) CHOLESKY 0.3 0.3 0.4", (0.3, 0.5), 0.6),
    ],
)
def test_forms_of_omega(tmp_path, record, sds, correlation):
    init = convert(tmp_path, OMEGA=record).model.init
    assert (init["sd(CL)"], init["sd(V)"]) == pytest.approx(sds)
    assert init.get("corr(CL,V)") == (correlation and pytest.approx(correlation))


def test_what_is_fixed_and_bounded(tmp_path):
    stream = (
        streams.ORAL.replace("(0, 3) ;", "(1, 3, 1000000) ;")
        .replace("(0, 30)", "30 FIX")
        .replace("(0, 1.2)", "(-INF 1 2)")
    )
    model = convert(
        tmp_path, stream, KA="KA = THETA(3) * EXP(ETA(3) + ETA(4))", OMEGA="$OMEGA BLOCK(3) 1 .1 1 0 .1 1\n$OMEGA 0 FIX"
    ).model
    assert [(p.lower, p.upper) for p in map(model.parameters.get, ("TVCL", "TVKA"))] == [(1, np.inf), (-np.inf, 2)]
    assert set(model.parameters) - set(model.space.free) == {"TVV", "corr(CL,KA)"}


def test_final_estimates_come_from_the_ext_file(tmp_path):
    values = {"THETA1": 4, "THETA2": 40, "THETA3": 2, "SIGMA(1,1)": 0.01, "OMEGA(1,1)": 0.25, "OMEGA(2,1)": 0}
    (tmp_path / "run1.ext").write_text(streams.ext(values | {"OMEGA(2,2)": 0.16}, -3.25))
    run = convert(tmp_path)
    assert run.ofv == -3.25
    assert run.params == pytest.approx({"TVCL": 4, "TVV": 40, "TVKA": 2, "sd_EPS1": 0.1, "sd(CL)": 0.5, "sd(V)": 0.4})
    (tmp_path / "run1.ext").write_text(streams.ext(values, -3.25))
    with pytest.raises(bql.DataError, match=r"line 15: \$OMEGA has 3 values, but run1.ext has 2"):
        convert(tmp_path)


def test_or_else_from_the_listing(tmp_path):
    final = """
 #OBJV:********************************************      -3.250       ************************************
 FINAL PARAMETER ESTIMATE
 THETA - VECTOR OF FIXED EFFECTS PARAMETERS
         TH 1      TH 2      TH 3
         4.12E+00  4.00E+01  2.00E+00
 OMEGA - COV MATRIX FOR RANDOM EFFECTS - ETAS
 ETA1
+        2.50E-01
 ETA2
+        0.00E+00  1.60E-01
 SIGMA - COV MATRIX FOR RANDOM EFFECTS - EPSILONS
+        1.00E-02
"""
    search = " #METH: First Order\n NPARAMETR:  {}  4.0000E+01  2.0000E+00  2.5000E-01  1.6000E-01  1.0000E-02\n"
    for last, expected in (("4.1234E+00", 4.1234), ("3.9000E+00", 4.12)):
        (tmp_path / "other.txt").write_text(search.format(last) + final)
        run = convert(tmp_path, options=dict(results=tmp_path / "other.txt"))
        assert (run.ofv, run.params["TVCL"], run.params["sd(V)"]) == (-3.25, expected, 0.4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(SIGMA="$SIGMA 0.04\n$MIX"), r"line 17: the record \$MIX"),
        (dict(SIGMA="$SIGMA 0.04\n$PRIOR NWPRI"), r"line 17: the record \$PRIOR"),
        (dict(SIGMA="$SIGMA 0.04\n$SIM (1)"), "line 17: the run fits simulated values"),
        (dict(INPUT="$INPUT ID TIME AMT DV WT L2"), "line 2: the data item L2"),
        (dict(DATA="$DATA study.csv IGNORE=@ (6F8.0)"), "line 3: .*6F8.0"),
        (dict(DATA="$DATA study.csv"), "study.csv line 1: ID is 'ID', not a number"),
        (dict(DATA="$DATA absent.csv"), "line 3: there is no data file 'absent.csv'"),
        (dict(SUBROUTINE="$SUBROUTINE ADVAN2 TRANS2 OTHER=my.f90"), "line 4: the routine 'OTHER'"),
        (dict(KA='"  KA = 1'), "line 8: verbatim Fortran"),
        (dict(KA=""), "line 4: KA is needed, but nothing sets it"),
        (dict(KA="KA = THETA(4)"), r"line 8: THETA\(4\) is not declared"),
        (dict(KA="KA = FUNCA(WT)"), "line 8: FUNCA is no known function"),
        (dict(KA="KA = MIXNUM"), "line 8: MIXNUM"),
        (dict(KA="IF (NEWIND.NE.2) KA = THETA(3)"), "line 8: KA is carried from one record to the next"),
        (dict(KA="IF (TIME.GT.2) X = WT\nKA = X"), "line 8: X is not set for study.csv line 3"),
        (dict(KA="KA = 1\nDO WHILE (KA.LT.WT)\nKA = 2*KA\nENDDO"), "line 9: a DO WHILE loop"),
        (dict(OMEGA="$OMEGA BLOCK(1) 0.1\n$OMEGA BLOCK(1) SAME"), "line 15: two repeats of this block"),
        (dict(Y="YLO = 0.1\nY = F + EPS(1)"), 'line 11: YLO .*method="m2"'),
        (dict(Y="IF (BLQ.EQ.0) Y = F + EPS(1)"), "line 11: Y is not set for study.csv line 5"),
        (dict(Y="Y = F"), "line 11: Y has no residual error"),
        (dict(Y="Y = F + DV*EPS(1)"), "line 11: the prediction or its error depends on DV"),
        (dict(Y="IF (F.LT.1) F_FLAG = 1\nY = F + EPS(1)"), "line 12: F_FLAG must be"),
    ],
)
def test_refusals_name_the_line(tmp_path, changes, message):
    with pytest.raises((bql.ModelError, bql.DataError), match=message):
        convert(tmp_path, **changes)


def test_what_the_likelihood_does_not_need_is_not_refused(tmp_path):
    idle = "S2 = V\nIF (NEWIND.NE.2) PEAK = 0\nIF (CL.GT.PEAK) PEAK = CL\n"
    idle += "Z = FUNCA(MIXNUM)\nIF (ICALL.EQ.4) CALL SIMETA(ETA)"
    assert convert(tmp_path, S2=idle).source == convert(tmp_path).source
