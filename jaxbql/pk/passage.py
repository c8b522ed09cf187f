"""Carries any system, closed form or ODE, through one subject's knots."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbql.pk.knots import ByCompartment, Knots, Segment
from jaxbql.pk.schedule import Dosing
from jaxbql.pk.sparse import choose, total
from jaxbql.runtime.staging import Tree

State: TypeAlias = Tree  # of scalars
Row: TypeAlias = Tree  # the parameters on one row

_FEW_KNOTS = 32  # up to this many, comparing a record with each is quicker than a binary search


class System(Protocol):
    def initial(self) -> State:
        """The state at the start and after a reset."""

    def add(self, state: State, bolus: ByCompartment) -> State:
        """The state just after a bolus."""

    def advance(self, state: State, inflow: ByCompartment, time: Array, length: Array) -> State:
        """The state at `time + length` under a constant inflow."""

    def settle(self, cycle: tuple[Segment, ...], time: Array, wanted: Array) -> State:
        """The steady state of repeating `cycle` for ever; anything finite unless `wanted`."""

    def superpose(self, state: State, steady: State) -> State:
        """`state` plus a steady state."""


class Moment(NamedTuple):
    """Where things stand just after a knot."""

    time: Array
    state: State
    inflow: ByCompartment
    running: ByCompartment


def from_last_knot(
    system_of: Callable[[Row], System],
    by_record: Tree,
    knots: Knots,
    dosing: Dosing,
    time: Array,
    *,
    sort: bool,
    timed: bool,
) -> tuple[State, Array]:
    """The state at each record of a system that is empty before its first knot, and whether a knot has passed.

    `by_record` is a tree of (records,) arrays that change only at a reset, and `system_of` makes a system from it or
    from one row of it. One pass over the knots, then one step to every record at once. With `timed`, a record's place
    among the knots is found from the clock, and otherwise taken from the schedule.
    """
    count, clock, passed = len(knots.time), dosing.per_record["clock"], dosing.per_record["passed"]
    system = system_of(by_record)
    if count == 1 or dosing.features.crossover:  # no knot depends on an earlier one
        knot = _take(knots, 0 if count == 1 else jnp.maximum(passed.astype(int) - 1, 0))
        steady = None if knot.steady is None else system.settle(knot.cycle, knot.time, knot.steady)
        last = _apply(system, _begin(system, knots, knot.time), knot, steady)
        begun = knot.clock <= clock if timed else passed > 0
    else:  # unrolling even four knots compiles more slowly than this loop, and runs no faster
        own = _take(by_record, dosing.per_event.get("record", jnp.zeros(count)).astype(int))
        knots, own = _take((knots, own), jnp.argsort(knots.clock)) if sort else (knots, own)
        moments = _scan(system_of, _begin(system, knots, knots.time[0]), knots, (own, own), dosing)
        if timed:
            passed = jnp.searchsorted(
                knots.clock, clock, side="right", method="compare_all" if count <= _FEW_KNOTS else "scan"
            )
        last, begun = _take(moments, jnp.maximum(passed.astype(int) - 1, 0)), passed > 0
    length = jnp.where(begun, _elapsed(last.time, time), 0.0)
    return system.advance(last.state, last.inflow, last.time, length), begun


def row_by_row(
    system_of: Callable[[Row], System],
    by_row: Tree,
    knots: Knots,
    dosing: Dosing,
    time: Array,
    emptied: ByCompartment | None = None,
) -> State:
    """The state at each record, by one pass over knots and records together.

    `by_row` is a tree of (records,) arrays, and `system_of` makes a system from one row of it. An interval takes the
    row at its end, or with `carry_forward` the row at its start. `emptied` flags the rows after which a compartment is
    emptied, for a system that has the method `empty`.
    """
    events, records, clock = len(knots.time), len(time), dosing.per_record["clock"]
    merged = jax.tree.map(lambda x: jnp.pad(x, (0, records)), knots)._replace(
        time=jnp.concatenate([knots.time, time]),
        clock=jnp.concatenate([knots.clock, clock]),
        cycle=jax.tree.map(lambda x: jnp.pad(x, (0, records), constant_values=1), knots.cycle),
    )
    order = jnp.argsort(merged.clock)
    merged, is_record = _take(merged, order), order >= events
    merged = merged._replace(time=jnp.where(merged.clock > clock[-1], time[-1], merged.time))  # no record sees these
    row = jnp.minimum(jnp.cumsum(is_record) - is_record, records - 1)
    own = _take(by_row, row)
    during = _take(by_row, jnp.maximum(row - 1, 0)) if dosing.features.carry_forward else own
    start = _begin(system_of(_take(by_row, 0)), knots, dosing.per_record["origin"][0])
    flags = jax.tree.map(lambda flag: jnp.where(is_record, flag[row], 0.0), emptied)
    return _take(_scan(system_of, start, merged, (during, own), dosing, flags).state, jnp.argsort(order)[events:])


def without_zero_slopes(amount: Array) -> Array:
    """The same values, with no derivative where they are exactly zero.

    Before any drug has arrived, a model that takes the log or root of the result sends back 0 x infinity.
    """
    return jnp.where(amount == 0, 0.0, amount)


def _scan(
    system_of: Callable[[Row], System],
    start: Moment,
    knots: Knots,
    rows: tuple[Row, Row],
    dosing: Dosing,
    emptied: ByCompartment | None = None,
) -> Moment:
    def settle(item: Tree) -> State:
        knot, own = item
        return _floats(system_of(own).settle(knot.cycle, knot.time, knot.steady))

    def step(moment: Moment, item: tuple[Knots, tuple[Row, Row], State, Tree]) -> tuple[Moment, Moment]:
        knot, (during, own), steady, flags = item
        moment = _floats(_apply(system_of(own), _reach(system_of(during), moment, knot), knot, steady))
        if flags:
            return moment._replace(state=system_of(own).empty(moment.state, flags)), moment  # type: ignore[attr-defined]
        return moment, moment

    steady = None
    if knots.steady is not None:  # a steady state costs several steps, so it is solved only where one may be wanted
        some = _take((knots, rows[1]), jnp.argsort(~knots.steady)[: dosing.features.steady])
        steady = _take(lax.map(settle, some), jnp.maximum(jnp.cumsum(knots.steady) - 1, 0))
    return lax.scan(step, _floats(start), (knots._replace(cycle=()), rows, steady, emptied))[1]


def _begin(system: System, knots: Knots, time: Array) -> Moment:
    return Moment(time, system.initial(), dict.fromkeys(knots.inflow, 0), dict.fromkeys(knots.inflow, 0))


def _reach(system: System, moment: Moment, knot: Knots) -> Moment:
    length = _elapsed(moment.time, knot.time)
    length = length if knot.reset is None else jnp.where(knot.reset, 0.0, length)
    return moment._replace(time=knot.time, state=system.advance(moment.state, moment.inflow, moment.time, length))


def _apply(system: System, moment: Moment, knot: Knots, steady: State) -> Moment:
    if knot.reset is not None:
        moment = _select(knot.reset, _begin(system, knot, moment.time), moment)
    state = moment.state
    if knot.steady is not None:
        state = _select(knot.steady, system.superpose(state, steady), state)
    running = jax.tree.map(total, moment.running, knot.running)
    # Rates that were added and taken away again leave rounding, which would act as an endless infusion.
    inflow = {cmt: choose(running[cmt] == 0, 0, total(moment.inflow[cmt], knot.inflow[cmt])) for cmt in running}
    return Moment(knot.time, system.add(state, knot.bolus), inflow, running)


def _elapsed(start: Array, end: Array) -> Array:
    """max(end - start, 0), with the derivative of the difference: a tie must not cut a lag off from later records."""
    length = end - start
    return length - lax.stop_gradient(jnp.minimum(length, 0.0))


def _select(condition: Array, yes: Tree, no: Tree) -> Tree:
    return jax.tree.map(partial(choose, condition), yes, no)


def _take(tree: Tree, index: Array | int) -> Tree:
    return jax.tree.map(lambda x: x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), tree)


def _floats(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float64), tree)
