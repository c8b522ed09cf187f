"""Random schedules against a matrix exponential, and the ODE route against the closed form."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from jaxbql import pk

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25, phases=[Phase.generate])
MODELS = {2: pk.one_compartment, 4: pk.two_compartment, 6: pk.three_compartment}
RANGES = dict(cl=(3, 9), v=(5, 15), q=(2, 9), vp=(3, 12), q2=(2, 9), vp2=(3, 12))
INFUSIONS = [{}, dict(RATE=8.0), dict(RATE=200.0), dict(DUR=2.5), dict(DUR=12.0), dict(RATE=-1), dict(RATE=-2)]


@st.composite
def schedules(draw, compartments, plain):
    """Rows on a grid of half hours, so that many are tied. A plain schedule has no steady state or model's rate."""
    rows, time = [], 0.0
    for _ in range(draw(st.integers(1, 9))):
        time += draw(st.sampled_from([0, 0, 0.5, 2, 4, 7.5, 12]))
        evid = draw(st.sampled_from([1, 0, 1, 0, 1, 0, 2, 3, 4]))
        time = draw(st.sampled_from([0, time])) if evid >= 3 else time
        row = dict(TIME=time, EVID=evid, SIZE=draw(st.sampled_from([1, 0.7, 1.4])))
        if evid in (1, 4):
            row |= dict(AMT=draw(st.sampled_from([100, 30])), CMT=draw(st.integers(1, compartments)))
            row |= draw(st.sampled_from(INFUSIONS[:5] if plain else INFUSIONS))
            addl, ss = draw(st.sampled_from([0, 0, 1, 3])), 0 if plain else draw(st.sampled_from([0, 0, 1, 2]))
            row |= dict(ADDL=addl, SS=ss, II=draw(st.sampled_from([4, 12]))) if addl or ss else {}
            row |= dict(AMT=0, II=0, ADDL=0) if ss == 1 and row.get("RATE") == 200 else {}
        rows.append(row)
    return [*rows, dict(TIME=time + draw(st.sampled_from([0, 3, 12, 30])), EVID=0, SIZE=1)]


def study_of(Study, rows, compartments, plain, **options):
    """A second subject has every kind of dose and no sample, so that all examples share their compiled code."""
    kinds = [INFUSIONS[i] for i in ((0, 1, 3) if plain else (0, 1, 3, 5, 6))]
    other = [dict(EVID=4, AMT=1, CMT=cmt + 1) | kind for cmt in range(compartments) for kind in kinds]
    other += [dict(EVID=1, AMT=1, CMT=1, SS=int(not plain), II=1, ADDL=1)]
    rows = rows + [dict(ID=2, TIME=0, SIZE=1) | row for row in other]
    return Study([dict(ID=1) | row for row in rows], records=24, events=150, **options)


def draw_case(data, size, depot, plain):
    values = {name: data.draw(st.floats(*RANGES[name])) for name in list(RANGES)[: 2 * size]}
    values |= dict(ka=data.draw(st.floats(0.3, 3))) if depot else {}
    count = size + depot
    modifiers = dict(
        lag={cmt + 1: data.draw(st.sampled_from([0.0, 0.713, 5.317])) for cmt in range(count)},
        f={1: data.draw(st.sampled_from([1.0, 0.413, 1.37]))},
        rate=11.3,
        duration=data.draw(st.sampled_from([0.9, 4.0, 13.1])),
    )
    return data.draw(schedules(count, plain)), count, values, {} if plain else modifiers


def constant(subject, values, modifiers):
    return MODELS[len(values) // 2 * 2](subject, **values, **modifiers)


def scaled(values, size):
    return values | {name: values[name] * size**power for name, power in (("cl", 1), ("v", 0.5), ("ka", -1))}


def varying(subject, values, modifiers):
    return constant(subject, scaled(values, subject.SIZE), modifiers)


def varying_ode(subject, values, modifiers):
    p = scaled(values, subject.SIZE)

    def rates(t, x):
        absorbed, moved = p["ka"] * x.depot, p["q"] * (x.central / p["v"] - x.tissue / p["vp"])
        return dict(tissue=moved, depot=-absorbed, central=absorbed - moved - p["cl"] / p["v"] * x.central)

    return pk.ode(rates, subject, init=dict(depot=0, central=0, tissue=0), **modifiers).central / p["v"]


@pytest.mark.parametrize(
    ("size", "depot", "plain"),
    [(1, False, False), (1, True, True), (2, True, False), (3, False, True), (3, True, False)],
)
@seeded
@given(data=st.data())
def test_constant_parameters(Study, by_expm, size, depot, plain, data):
    rows, count, values, modifiers = draw_case(data, size, depot, plain)
    found = study_of(Study, rows, count, plain)(constant, values, modifiers)
    expected = by_expm(rows, lambda row: values, **modifiers)[[row["EVID"] == 0 for row in rows]]
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    assert (found >= 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "carry_forward"), [(2, False), (3, True)])
@seeded
@given(data=st.data())
def test_varying_parameters(Study, by_expm, size, carry_forward, data):
    rows, count, values, modifiers = draw_case(data, size, True, False)
    study = study_of(Study, rows, count, False, every_row=True, carry_forward=carry_forward)
    found = study(varying, values, modifiers)[: len(rows)]
    expected = by_expm(rows, lambda row: scaled(values, row["SIZE"]), **modifiers, carry_forward=carry_forward)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


@seeded
@given(data=st.data())
def test_parameters_that_change_only_at_resets(Study, by_expm, data):
    rows, count, values, modifiers = draw_case(data, 2, True, False)
    for earlier, row in pairwise(rows):
        row["SIZE"] = row["SIZE"] if row["EVID"] >= 3 or row.get("SS") == 1 else earlier["SIZE"]
    found = study_of(Study, rows, count, False)(varying, values, modifiers)
    expected = by_expm(rows, lambda row: scaled(values, row["SIZE"]), **modifiers)
    np.testing.assert_allclose(found, expected[[row["EVID"] == 0 for row in rows]], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("modifiers", [{}, dict(lag={1: 2.5}, f={1: 0.4})])
def test_a_crossover(Study, by_expm, modifiers):
    def samples(size, *times):
        return [dict(TIME=time, EVID=0, SIZE=size) for time in times]

    rows = [*samples(1, 0), dict(TIME=1, EVID=1, AMT=100, CMT=1, SIZE=1), *samples(1, 1, 3, 9)]
    rows += [dict(TIME=0, EVID=4, AMT=30, CMT=2, SIZE=0.7), *samples(0.7, 0, 2)]
    rows += [dict(TIME=0, EVID=4, AMT=30, CMT=1, SIZE=2), *samples(2, 1)]
    rows += [dict(TIME=0, EVID=3, SIZE=1.4), *samples(1.4, 1), dict(TIME=2, EVID=1, AMT=50, CMT=1, SIZE=1.4)]
    rows += samples(1.4, 4, 30)
    study, values = Study(rows, events=12), dict(cl=4.0, v=9.0, q=3.0, vp=7.0, ka=1.1)
    expected = by_expm(rows, lambda row: scaled(values, row["SIZE"]), **modifiers)[[row["EVID"] == 0 for row in rows]]
    assert study.schedule.features.crossover
    np.testing.assert_allclose(study(varying, values, modifiers), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@seeded
@given(data=st.data())
def test_the_ode_agrees_with_the_closed_form(Study, data):
    rows, count, values, modifiers = draw_case(data, 2, True, False)
    study = study_of(Study, rows, count, False, every_row=True, carry_forward=False)
    found, expected = (study(predict, values, modifiers) for predict in (varying_ode, varying))
    np.testing.assert_allclose(found, expected, rtol=5e-6, atol=1e-8)
