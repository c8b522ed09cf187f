"""Damaged input converts, or is refused with a line. It never raises anything else."""

import random
import re

import pytest
import streams

import jaxbql as bql
from jaxbql.likelihood.study import Study

PIECES = [
    *"()=,;*/+-.&$\"'@#\t\0\\é",
    *("**", "$PK", "\n$ERROR\n", "\n$THETA ", "\n$OMEGA ", "BLOCK(2)", "SAME", "FIX", "X999999", "VALUES(1,2)", "INF"),
    *(
        "IF (",
        "\nENDIF\n",
        "\nELSE\n",
        ".EQ.",
        "THEN",
        "\nDO WHILE (T.GT.0)\n",
        "ETA(9)",
        "EPS(1)",
        "A(7)",
        "A(1)",
        "DV",
    ),
    *(
        "1E999",
        "9**9**9**9",
        "0",
        "-1",
        "99999999999999999999",
        "T",
        "F",
        "Y",
        "DROP",
        "PHI(",
        "IGNORE=",
        "ADVAN5",
        "12:30",
    ),
]
RESULTS = streams.ext(
    dict.fromkeys(("THETA1", "THETA2", "THETA3"), 2)
    | {"SIGMA(1,1)": 0.1, "OMEGA(1,1)": 0.1, "OMEGA(2,1)": 0, "OMEGA(2,2)": 0.1},
    12.5,
)


def damaged(text, generator):
    for _ in range(generator.choice([1, 1, 2, 4])):
        parts = re.findall(generator.choice([r"(?s).", r"\w+|\W", r".*\n"]), text) or [""]
        place, kind = generator.randrange(len(parts)), generator.randrange(9)
        new = generator.choice(PIECES if kind % 2 else parts)
        if kind == 8:
            parts = parts[:place]
        else:
            parts[place : place + (kind < 6)] = [new] * (kind >= 2)
        text = "".join(parts)
    return text


def attempt(folder, seed):
    """The run, or None if it was refused."""
    generator = random.Random(seed)
    files = generator.choice([[streams.ORAL, streams.ROWS, RESULTS], [streams.GENERAL, streams.GENERAL_ROWS, None]])
    which = generator.choice([0, 0, 0, 0, 1, 2 if files[2] else 1])
    files[which] = damaged(files[which], generator)
    (folder / "run1.ext").unlink(missing_ok=True)
    if files[2] and which == 2:
        (folder / "run1.ext").write_text(files[2], "utf-8")
    try:
        return streams.convert(folder, *files[:2], options=dict(lloq=0.1)).with_bql()
    except (bql.ModelError, bql.DataError) as error:
        assert re.search(r"line \d+", str(error)), (seed, error)
        return None


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 1500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_damage_is_refused_with_a_line(tmp_path, seeds):
    converted = [attempt(tmp_path, seed) is not None for seed in seeds]
    assert 0.1 < sum(converted) / len(seeds) < 0.6


@pytest.mark.slow
def test_what_still_converts_can_be_traced(tmp_path):
    runs = [run for seed in range(120) if (run := attempt(tmp_path, seed))]
    assert len(runs) > 15
    assert all(Study(run.model, run.data).families for run in runs)


@pytest.mark.parametrize(
    "code",
    [
        "KA = " + "(" * 5000 + "1" + "+WT)" * 5000,
        "KA = " + "WT+" * 4000 + "1",
        "KA = " + "-" * 5000 + "WT",
        "IF (WT.GT.0) THEN\n" * 100,
        "KA = 9**9**9**9",
        "IF (WT.EQ.0) THEN\n" + "KA = WT\nELSE IF (WT.EQ.1) THEN\n" * 400 + "ENDIF",
    ],
    ids=["nested", "long", "signs", "blocks", "huge", "branches"],
)
def test_extreme_statements_are_refused(tmp_path, code):
    with pytest.raises(bql.ModelError, match=r"run1.mod line \d+"):
        streams.convert(tmp_path, KA=code)


def test_long_and_self_doubling_programs_convert(tmp_path):
    run = streams.convert(tmp_path, KA="KA = THETA(3)\n" + "KA = (KA + KA) / 2\n" * 1200)
    assert run.source.count("KA = (KA + KA) / 2") == 1200
    with pytest.raises(bql.ModelError, match="too long"):
        streams.convert(tmp_path, Y="Y = F + EPS(1)\n" + "Y = Y * Y\n" * 60)
