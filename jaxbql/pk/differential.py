"""Models given as differential equations, under the same dosing events as the closed forms."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbql.errors import ModelError
from jaxbql.modeling.subject import Subject
from jaxbql.pk.jacobians import through_jacobian
from jaxbql.pk.knots import ByCompartment, Modifiers, PerDose, Segment, describe, parameter, place_knots, read_modifiers
from jaxbql.pk.passage import row_by_row, without_zero_slopes
from jaxbql.pk.periodic import LONGEST_PAST, after_long_run, steady_state
from jaxbql.pk.pieces import Reader, in_pieces, just_after, next_switch
from jaxbql.pk.rates import Rates, States, trace_rates
from jaxbql.pk.schedule import Dosing, Features
from jaxbql.pk.sparse import product, total
from jaxbql.pk.stepping import Field, Options, Progress, Vector, integrate
from jaxbql.pk.switches import Moving, Switch
from jaxbql.runtime.staging import Tree


def ode(
    rates: Callable[[Array, States], Tree],
    subject: Subject,
    *,
    init: Mapping[str, ArrayLike],
    lag: PerDose = None,
    f: PerDose = None,
    rate: PerDose = None,
    duration: PerDose = None,
    empty: Mapping[int, ArrayLike] | None = None,
    breaks: ArrayLike | Sequence[ArrayLike] | None = None,
    stiff: bool = False,
    rtol: float = 1e-6,
    atol: float | None = None,
    max_steps: int = 20_000,
) -> States:
    """The amounts at each record, each of shape (records,), where d(state)/dt = rates(t, state) plus the doses.

    `init` names the states, numbers the compartments from 1, and holds the amounts on the subject's first row and
    after a reset. `rates` returns a dict with the same keys. `lag`, `f`, `rate` and `duration` are as in
    `one_compartment`. `empty={cmt: flag}` empties a compartment just after each row whose flag is not 0, as a urine
    collection does. `stiff` selects an implicit method. `atol` defaults to rtol / 10,000 of each state's peak so
    far. An interval between records that needs more than `max_steps` gives NaN from there on.

    The solver finds the jumps, kinks and pulses in `rates` as a function of `t`, and stops at each. It also stops at
    the times in `breaks`, for any that it cannot see.
    """
    if not isinstance(init, Mapping) or not init:
        raise ModelError("init= must name each state and its initial amount, as in init=dict(depot=0, central=0).")
    if not (0 < rtol < 1 and (atol is None or atol > 0) and max_steps >= 1):
        raise ModelError(f"pk.ode needs 0 < rtol < 1, atol > 0 and max_steps >= 1, not {rtol}, {atol} and {max_steps}.")
    names, options = list(init), Options(bool(stiff), float(rtol), atol and float(atol), int(max_steps))
    options = options.finer() if subject._fine else options
    amounts = tuple(parameter(subject, f"The initial amount of {name}", init[name]) for name in names)
    features, *arrays = subject._dosing()
    modifiers = read_modifiers(subject, features, names, lag=lag, f=f, rate=rate, duration=duration)
    emptied = _emptied(subject, names, {} if empty is None else empty)
    traced, captured = trace_rates(rates, subject, names, breaks)
    if features.superposed and not all(traced.linear):
        raise ModelError(
            "The data have SS = 2, which adds one regimen's steady state to another's. That holds only for rates that "
            "are linear in the states, and these are not. Give the earlier doses of those regimens with ADDL."
        )
    subject._usage.switches |= traced.timed or traced.compares_states
    subject._usage.stiff |= options.stiff
    subject._usage.thresholds |= traced.compares_states
    at_zero = [not isinstance(x, jax.core.Tracer) and not np.any(x) for x in init.values()]
    traced = traced.with_drains(at_zero)
    if not features.routes:
        subject._usage.needs_doses |= any(traced.stay_empty(at_zero))
    varying = traced.varying or any(x.ndim for x in jax.tree.leaves((amounts, modifiers)))

    def solve(_: Tree, *args: Tree) -> Vector:
        # One Jacobian for the whole subject is cheapest, unless each row has parameters of its own.
        whole = partial(_solve, features, traced, options, varying)
        return whole(*args) if varying else through_jacobian(whole, *args)

    # Kernel caches do not look inside the call. They see its name, and the equations that make this unused operand.
    solve.__name__ = "_".join(map(str, ("jaxbql_ode", len(names), *options, *traced.drains))) + describe(modifiers)
    solve.__name__ += "".join(f"_empty{cmt}" for cmt in emptied)
    witness = jax.core.eval_jaxpr(traced.jaxpr, captured, *jaxbql_any_point(subject.time, 1 + len(names)))
    fixed = lax.stop_gradient((witness, arrays, subject.time, emptied))
    solved = zip(names, jax.jit(solve)(*fixed, captured, amounts, modifiers), strict=True)
    return States(
        # A state that starts at an estimated value may be zero and still have a derivative.
        {name: y if isinstance(init[name], Array) else without_zero_slopes(y) for name, y in solved},
        lambda name: subject._usage.compartments.update({names.index(name) + 1: name}),
    )


def _emptied(subject: Subject, names: list[str], flags: Mapping[int, ArrayLike]) -> ByCompartment:
    if not isinstance(flags, Mapping) or not all(cmt in range(1, len(names) + 1) for cmt in flags):
        raise ModelError(f"empty= takes {{cmt: flag}}, with compartments from 1 to {len(names)}, not {flags!r:.60}.")
    return {cmt: parameter(subject, "empty", flags[cmt] + 0 * subject.time) for cmt in sorted(flags)}


@partial(jax.jit, static_argnums=1)
def jaxbql_any_point(time: Array, count: int) -> list[Array]:
    """Traced scalars, at which to record the equations of the rates."""
    return [time[0] + index for index in range(count)]


def _solve(
    features: Features,
    rates: Rates,
    options: Options,
    varying: bool,
    arrays: list,
    time: Array,
    emptied: ByCompartment,
    captured: list[Array],
    init: Vector,
    modifiers: Modifiers,
) -> Vector:
    dosing = Dosing(features, *arrays)
    knots, validity = place_knots(dosing, modifiers)
    entries = [x if by_row else None for x, by_row in zip(captured, rates.by_row, strict=True)]

    def system_of(item: tuple) -> _Equations:
        row, entries, init = item
        values = [whole if entry is None else entry for whole, entry in zip(captured, entries, strict=True)]
        return _Equations(rates, options, varying, (values, row), init)

    by_row = jnp.arange(len(time)), entries, tuple(jnp.broadcast_to(x, time.shape) for x in init)
    solved = row_by_row(system_of, by_row, knots, dosing, time, emptied)
    return tuple(product(x, validity) for x in solved.amounts)


class _Equations(NamedTuple):
    rates: Rates
    options: Options
    varying: bool
    inputs: tuple  # what `rates` needs besides the time and the amounts
    init: Vector

    def initial(self) -> Progress:
        return Progress(self.init, jnp.asarray(1e100), (jnp.zeros(()),) * len(self.init))

    def add(self, state: Progress, bolus: ByCompartment) -> Progress:
        return state._replace(amounts=_plus(state.amounts, bolus))

    def empty(self, state: Progress, flags: ByCompartment) -> Progress:
        amounts = (jnp.where(flags.get(cmt, 0) != 0, 0.0, y) for cmt, y in enumerate(state.amounts, 1))
        return state._replace(amounts=tuple(amounts))

    def advance(self, state: Progress, inflow: ByCompartment, time: Array, length: Array) -> Progress:
        return self._call(_advance, state, inflow, time, length)

    def settle(self, cycle: tuple[Segment, ...], time: Array, wanted: Array) -> Progress:
        return self._call(_settle, self.initial(), cycle, time, wanted)

    def superpose(self, state: Progress, steady: Progress) -> Progress:
        amounts = jax.tree.map(lambda now, init, new: (now - init) + new, state.amounts, self.init, steady.amounts)
        return Progress(amounts, state.step, jax.tree.map(jnp.maximum, state.peaks, steady.peaks))

    def _call(self, function: Callable, state: Progress, *args: Tree) -> Progress:
        function = partial(function, self.rates, self.options)
        args = (self.inputs, lax.stop_gradient(state)._replace(amounts=state.amounts), *args)
        return through_jacobian(function, *args) if self.varying else function(*args)


def _plus(amounts: Vector, given: ByCompartment) -> Vector:
    return tuple(total(amount, given.get(cmt, 0)) for cmt, amount in enumerate(amounts, 1))


def _advance(
    rates: Rates, options: Options, inputs: tuple, state: Progress, inflow: ByCompartment, time: Array, length: Array
) -> Progress:
    def field(t: Array, y: Vector) -> Vector:
        return _plus(rates(inputs[0], inputs[1], t, y), inflow)

    coupling = rates.coupling(inflow)
    if not rates.timed:
        return integrate(field, coupling, state, time, length, options)
    read = _reader(rates, inputs[0], field, state.amounts, time)
    return in_pieces(field, coupling, read, state, time, length, options)


def _reader(rates: Rates, captured: list[Array], field: Field, amounts: Vector, start: Array) -> Reader:
    """The switches at any time from `start`, with the clocks running and the other states held.

    An empty state is held at 1, so that it does not hide the shape of a function of time that it multiplies.
    """
    held = [lax.stop_gradient(jnp.where(amount == 0, 1.0, amount)) for amount in amounts]
    parts = list(zip(rates.clocks, amounts, field(start, amounts), held, strict=True))

    def read(time: Array) -> Switch:
        now = [Moving(y + rate * (time - start), rate) if clock else Moving(fixed) for clock, y, rate, fixed in parts]
        return rates.switches(captured, time, now)

    return read


def _settle(
    rates: Rates, options: Options, inputs: tuple, state: Progress, cycle: tuple, time: Array, wanted: Array
) -> Progress:
    def stacked(parts: list[ByCompartment]) -> ByCompartment:
        return {cmt: jnp.stack([part.get(cmt, 0.0) for part in parts]) for cmt in sorted(set().union(*parts))}

    bolus, inflow, length = map(list, zip(*cycle, strict=True))
    lengths = jnp.stack(length)
    to_end = lengths[::-1].cumsum()[::-1]

    def segment(state: Progress, item: tuple) -> tuple[Progress, None]:
        return _advance(rates, options, inputs, state._replace(amounts=_plus(state.amounts, item[0])), *item[1:]), None

    def interval(state: Progress, earlier: Array) -> Progress:
        starts = time - earlier * to_end[0] - to_end
        return lax.scan(segment, state, (stacked(bolus), stacked(inflow), starts, lengths))[0]

    if not rates.timed:
        return steady_state(interval, state, wanted, options)
    alike = _unchanging(rates, inputs, *lax.stop_gradient((time - LONGEST_PAST * to_end[0], time)))
    periodic = steady_state(interval, state, wanted & alike, options)
    return jax.tree.map(partial(jnp.where, alike), periodic, after_long_run(interval, state, wanted & ~alike, options))


def _unchanging(rates: Rates, inputs: tuple, start: Array, end: Array) -> Array:
    """Whether the rates stay the same from `start` until just before `end`."""

    def field(t: Array, y: Vector) -> Vector:
        return rates(inputs[0], inputs[1], t, y)

    amounts, last = tuple(jnp.asarray(1.0 + k) for k in range(len(rates.clocks))), -just_after(-end)
    early, late = (jnp.stack(field(time, amounts)) for time in (start, last))
    bracket = next_switch(_reader(rates, inputs[0], field, amounts, start), start, last)
    return ~bracket.found & (early == late).all()
