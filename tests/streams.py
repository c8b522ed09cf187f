"""Control streams and data for the tests of `read_nonmem`."""

import jaxbql as bql

ORAL = """\
$PROBLEM One compartment
$INPUT ID TIME AMT DV WT BLQ
$DATA study.csv IGNORE=@
$SUBROUTINE ADVAN2 TRANS2
$PK
CL = THETA(1) * (WT/70)**0.75 * EXP(ETA(1)) ; clearance
V = THETA(2) * EXP(ETA(2))
KA = THETA(3)
S2 = V
$ERROR
Y = F + F*EPS(1)
$THETA (0, 3) ; TVCL
$THETA (0, 30) ; TVV
$THETA (0, 1.2) ; TVKA
$OMEGA 0.09 0.04
$SIGMA 0.04
$ESTIMATION METHOD=1 INTERACTION
"""

ROWS = """\
ID,TIME,AMT,DV,WT,BLQ
1,0,100,.,70,0
1,1,.,2.4,70,0
1,6,.,1.7,70,0
1,24,.,0.2,70,1
2,0,100,.,90,0
2,2,.,3.1,90,0
2,12,.,0.9,90,0
2,36,.,0.2,90,1
"""

GENERAL = """\
$PROB Most of the syntax ; a comment
$INP ID DAT1=DROP TIME DOSE=AMT CONC=DV CMT EVID OCC BLQ NOTE=DROP
$DATA general.csv IGNORE=@ IGNORE=(NOTE.EQ.skip, OCC.GT.5)
$SUBS ADVAN13 TOL=6
$ABBR REPLACE THETA(CL,V)=THETA(1,2)
$MODEL NCOMP=3 COMP=(DEPOT, DEFDOSE) COMP (CENTRAL DEFOBS) COMP=(URINE INITIALOFF)
$PK
IF (NEWIND.NE.2) TDOS = 0
IF (AMT.GT.0) TDOS = TIME
IF (OCC.EQ.1) THEN
  IOV = ETA(3)
ELSE IF (OCC == 2 .AND. .NOT. EVID > 4) THEN
  IOV = ETA(4)
ELSE
  IOV = 0
END IF
MU_1 = LOG(THETA(CL))
CL = DEXP(MU_1 + ETA(1) + &
          IOV)
V = THETA(V) * EXP(ETA(2))
ALAG1 = 2.5D-1
S2 = V
$DES
DADT(1) = -THETA(3) * A(1) * (1 + MIN(T - TDOS, 1.))
DADT(2) = -DADT(1) - CL / V * A(2)
DADT(3) = CL / V * A(2)
$ERROR (ONLY OBSERVATIONS)
W = SQRT(THETA(4)**2 + (THETA(5) * F)**2)
IF (BLQ.EQ.0) THEN
  F_FLAG = 0
  Y = F + W * EPS(1)
ELSE
  F_FLAG = 1
  Y = PHI((0.1 - F) / W)
ENDIF
$THETA (0, 3, 100) (0, 30) (0 1.2 FIX) (0.1)X2
$OMEGA BLOCK(2) 0.09 0.01 0.04
$OMEGA BLOCK(1) 0.02
$OMEGA BLOCK SAME
$SIGMA 1 FIX
$EST METHOD=COND LAPLACE INTER
$TABLE ID PRED FILE=general.tab
"""

GENERAL_ROWS = """\
ID,DAT1,TIME,AMT,DV,CMT,EVID,OCC,BLQ,NOTE
1,30/01/2024,08:00,.,.,3,2,1,0,on
1,30/01/2024,08:00,100,.,1,1,1,0,dose
1,30/01/2024,09:30,.,2.4,2,0,1,0,a
1,31/01/2024,08:00,.,80,-3,0,1,0,urine
1,01/02/2024,08:00,100,.,1,1,2,0,dose
1,01/02/2024,10:00,.,lost,2,0,2,0,skip
1,03/02/2024,08:00,.,.,2,0,2,1,a
2,30/01/2024,08:00,100,.,1,1,1,0,dose
2,30/01/2024,12:00,.,1.9,2,0,1,0,a
"""


def write(folder, stream=ORAL, rows=ROWS, **changes):
    """Save the stream, with the record or line that starts with each keyword replaced, and return its path."""
    lines = stream.split("\n")
    for start, new in changes.items():
        (place,) = [k for k, line in enumerate(lines) if line.lstrip("$").split(" ")[0] == start]
        lines[place] = new
    for name in ("study.csv", "general.csv"):
        (folder / name).write_text(rows, "utf-8")
    (folder / "run1.mod").write_text("\n".join(lines), "utf-8")
    return folder / "run1.mod"


def convert(folder, stream=ORAL, rows=ROWS, options=None, **changes):
    return bql.read_nonmem(write(folder, stream, rows, **changes), **options or {})


def ext(values, ofv):
    """The text of an .ext file with these final estimates, by their headers."""
    cells = "".join(f"{value:13.5E}" for value in values.values())
    return f"TABLE NO.  1: Problem=1\n ITERATION  {' '.join(values)} OBJ\n  -1000000000{cells}  {ofv:.6f}\n"
