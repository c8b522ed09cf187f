"""Models given as differential equations, under the same dosing events as the closed forms."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbql.errors import ModelError
from jaxbql.modeling.subject import Subject
from jaxbql.pk.engine import row_by_row, without_zero_slopes
from jaxbql.pk.forward import through_jacobian
from jaxbql.pk.knots import ByCompartment, Modifiers, PerDose, Segment, describe, parameter, place_knots, read_modifiers
from jaxbql.pk.periodic import steady_state
from jaxbql.pk.rates import Rates, States, trace_rates
from jaxbql.pk.schedule import Dosing, Features
from jaxbql.pk.sparse import product, total
from jaxbql.pk.stepping import Options, Progress, Vector, integrate


def ode(
    rates: Callable[[Array, States], Any],
    subject: Subject,
    *,
    init: Mapping[str, ArrayLike],
    lag: PerDose = None,
    f: PerDose = None,
    rate: PerDose = None,
    duration: PerDose = None,
    stiff: bool = False,
    rtol: float = 1e-6,
    atol: float | None = None,
    max_steps: int = 20_000,
) -> States:
    """The amounts at each record, each of shape (records,), where d(state)/dt = rates(t, state) plus the doses.

    `init` names the states, numbers the compartments from 1, and holds the amounts on the subject's first row and
    after a reset. `rates` returns a dict with the same keys. `lag`, `f`, `rate` and `duration` are as in
    `one_compartment`. `stiff` selects an implicit method. `atol` defaults to rtol / 10,000 of each state's peak so
    far. An interval between records that needs more than `max_steps` gives NaN from there on.
    """
    if not isinstance(init, Mapping) or not init:
        raise ModelError("init= must name each state and its initial amount, as in init=dict(depot=0, central=0).")
    if not (0 < rtol < 1 and (atol is None or atol > 0) and max_steps >= 1):
        raise ModelError(f"pk.ode needs 0 < rtol < 1, atol > 0 and max_steps >= 1, not {rtol}, {atol} and {max_steps}.")
    names, options = list(init), Options(bool(stiff), float(rtol), atol and float(atol), int(max_steps))
    amounts = tuple(parameter(subject, f"The initial amount of {name}", init[name]) for name in names)
    features, *arrays = subject._dosing()
    modifiers = read_modifiers(subject, features, names, lag=lag, f=f, rate=rate, duration=duration)
    traced, captured = trace_rates(rates, subject, names)
    varying = traced.varying or any(x.ndim for x in jax.tree.leaves((amounts, modifiers)))

    def solve(_: Any, *args: Any) -> Vector:
        # One Jacobian for the whole subject is cheapest, unless each row has parameters of its own.
        whole = partial(_solve, features, traced, options, varying)
        return whole(*args) if varying else through_jacobian(whole, *args)

    # Kernel caches do not look inside the call. They see its name, and the equations that make this unused operand.
    solve.__name__ = "_".join(map(str, ("jaxbql_ode", len(names), *options))) + describe(modifiers)
    point = [subject.time[0] + index for index in range(1 + len(names))]
    witness = jax.core.eval_jaxpr(traced.jaxpr, captured, *point)
    fixed = lax.stop_gradient((witness, arrays, subject.time))
    solved = zip(names, jax.jit(solve)(*fixed, captured, amounts, modifiers), strict=True)
    # A state that starts at an estimated value may be zero and still have a derivative.
    return States({name: y if isinstance(init[name], Array) else without_zero_slopes(y) for name, y in solved})


def _solve(
    features: Features,
    rates: Rates,
    options: Options,
    varying: bool,
    arrays: list,
    time: Array,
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
    return tuple(product(x, validity) for x in row_by_row(system_of, by_row, knots, dosing, time).amounts)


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

    def advance(self, state: Progress, inflow: ByCompartment, time: Array, length: Array) -> Progress:
        return self._call(_advance, state, inflow, time, length)

    def settle(self, cycle: tuple[Segment, ...], time: Array, wanted: Array) -> Progress:
        return self._call(_settle, self.initial(), cycle, time, wanted)

    def superpose(self, state: Progress, steady: Progress) -> Progress:
        amounts = jax.tree.map(lambda now, init, new: (now - init) + new, state.amounts, self.init, steady.amounts)
        return Progress(amounts, state.step, jax.tree.map(jnp.maximum, state.peaks, steady.peaks))

    def _call(self, function: Callable, state: Progress, *args: Any) -> Progress:
        function = partial(function, self.rates, self.options)
        args = (self.inputs, lax.stop_gradient(state)._replace(amounts=state.amounts), *args)
        return through_jacobian(function, *args) if self.varying else function(*args)


def _plus(amounts: Vector, given: ByCompartment) -> Vector:
    return tuple(total(amount, given.get(cmt, 0)) for cmt, amount in enumerate(amounts, 1))


def _advance(
    rates: Rates, options: Options, inputs: tuple, state: Progress, inflow: ByCompartment, time: Array, length: Array
) -> Progress:
    return integrate(lambda t, y: _plus(rates(inputs[0], inputs[1], t, y), inflow), state, time, length, options)


def _settle(
    rates: Rates, options: Options, inputs: tuple, state: Progress, cycle: tuple, time: Array, wanted: Array
) -> Progress:
    def stacked(parts: list[ByCompartment]) -> ByCompartment:
        return {cmt: jnp.stack([part.get(cmt, 0.0) for part in parts]) for cmt in sorted(set().union(*parts))}

    bolus, inflow, length = map(list, zip(*cycle, strict=True))
    lengths = jnp.stack(length)
    segments = stacked(bolus), stacked(inflow), time - lengths[::-1].cumsum()[::-1], lengths

    def segment(state: Progress, item: tuple) -> tuple[Progress, None]:
        return _advance(rates, options, inputs, state._replace(amounts=_plus(state.amounts, item[0])), *item[1:]), None

    return steady_state(lambda state: lax.scan(segment, state, segments)[0], state, wanted, options)
