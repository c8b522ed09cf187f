"""Which rows `Run.with_bql` takes for BQL records."""

import pytest
import streams
from streams import convert

import jaxbql as bql

FLAGGED = """\
C,ID,TIME,AMT,DV,MDV,WT,BLQ,WHY,LOQ
.,1,0,100,.,1,70,0,0,0.5
.,1,1,.,2.4,0,70,0,0,0.5
.,1,2,.,9.9,0,70,0,2,0.5
.,1,6,.,.,1,70,0,0,0.5
.,1,24,.,BLQ,0,70,1,1,0.5
.,1,36,.,.,1,70,1,0,0.5
.,2,0,100,.,1,90,0,0,0.4
.,2,2,.,3.1,0,90,0,0,0.4
C,2,24,.,0,0,90,1,0,0.4
.,2,36,.,0.2,0,90,1,0,0.4
.,3,0,100,.,1,150,0,0,0.4
.,3,24,.,.,0,150,1,1,0.4
"""
READING = dict(
    INPUT="$INPUT C ID TIME AMT DV MDV WT BLQ WHY",
    DATA="$DATA study.csv IGNORE=C IGNORE=(WHY.NE.0, WT.GT.100)",
)


def test_only_rows_left_out_for_being_bql_come_back(tmp_path):
    run = convert(tmp_path, rows=FLAGGED, **READING)
    restored = run.with_bql()
    reasons = {6: "IGNORE(WHY.NE.0)", 7: "MDV = 1", 10: "IGNORE=C", 11: "taken as measured"}
    assert restored.put_back["reason"].to_dict() == reasons
    assert restored.to_frame().query("CENS == 1")["DV"].to_dict() == {6: 0.5, 7: 0.5, 10: 0.4, 11: 0.4}
    assert (run.data.counts[:4], restored.data.counts[:4]) == ((2, 2, 3, 0), (2, 2, 2, 4))


def test_without_a_flag_the_limit_decides(tmp_path):
    changes = dict(INPUT="$INPUT ID TIME AMT DV WT", DATA="$DATA study.csv IGNORE=@ IGNORE=(DV.EQ.0.2)")
    rows = streams.ROWS.replace("BLQ", "X")
    assert convert(tmp_path, rows=rows, **changes).with_bql().put_back.empty
    assert convert(tmp_path, rows=rows, options=dict(lloq=0.5), **changes).with_bql().put_back.index.tolist() == [5, 9]


def test_it_asks_for_a_limit_on_the_scale_of_dv(tmp_path):
    ignoring = dict(DATA="$DATA study.csv IGNORE=@ IGNORE=(BLQ.EQ.1)")
    with pytest.raises(bql.DataError, match=r"line 5: 2 BQL records, .*--read lloq=0.1"):
        convert(tmp_path, **ignoring).with_bql()
    with pytest.raises(bql.DataError, match=r"line 8: 1 measured values lie under the limit 1.5.*logarithms"):
        convert(tmp_path, options=dict(lloq=1.5), Y="Y = LOG(F) + EPS(1)", **ignoring).with_bql()
    with pytest.raises(bql.DataError, match="4 measured values lie under the limit 500"):
        convert(tmp_path, options=dict(lloq=500), **ignoring).with_bql()


def test_a_subject_that_was_left_out_whole_comes_back_with_its_dose(tmp_path):
    rows = streams.ROWS + "2,40,100,.,90,1\n3,0,100,.,60,1\n3,24,.,0.1,60,1\n"
    run = convert(tmp_path, rows=rows, options=dict(lloq=0.5), DATA="$DATA study.csv IGNORE=@ IGNORE=(BLQ.EQ.1)")
    assert run.with_bql().put_back["limit"].fillna(0).to_dict() == {5: 0.5, 9: 0.5, 11: 0, 12: 0.5}


def test_imputed_records_lose_the_error_that_the_stream_gave_them(tmp_path):
    run = convert(tmp_path, options=dict(lloq=0.4), Y="W = 0.1\nIF (BLQ.EQ.1) W = 7\nY = F + W*EPS(1)")
    assert "subject.BLQ_" in run.source and "BLQ" not in run.with_bql().source
