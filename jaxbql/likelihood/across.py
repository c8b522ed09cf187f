"""Refuses a model that computes across its records, whose result would depend on padding and dose rows."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxbql.errors import ModelError
from jaxbql.likelihood.tracing import ACROSS_RECORDS, Snapshot, place_in
from jaxbql.modeling.model import Model
from jaxbql.runtime.jaxprs import Atom, among, called, dependents, is_own, scan_layout, shape_of

_ODD_LENGTH = 211  # no table in a model is likely to have it, so in a trace of this length it marks the records' axis
_MIXING = ("conv_general_dilated", "fft", "reduce_window")  # these may keep the length, and name no axis
_SUMMARIES = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod"}
_QUANTILES = {prefix + name for prefix in ("", "nan") for name in ("median", "quantile", "percentile")}
_SOLVERS = ("jaxbql_linear", "jaxbql_ode")
_ONE_SYSTEM = (
    "That result has one value a record, so it would be held constant between rows. Write both as states of one pk.ode."
)


def refuse_crossing(model: Model, trace: Snapshot, retrace: Callable[[int], Snapshot], *, padded: bool) -> None:
    """Raise at the model's first operation across records. `retrace(n)` traces it again for n records.

    `padded` says that some subject's arrays hold more than its observations, so that even their length means nothing.
    An axis that only happens to have the records' length can look like theirs; a second trace settles that.
    """
    jaxpr = trace.whole.jaxpr
    constants = [var for var in trace.column_variables.values() if not shape_of(var)]
    _refuse(model, _first(jaxpr, constants, _summarises_scalar), "takes a mean, median, sum or extreme of one value")

    crossing = _crossing(trace)
    by_place = _by_place(trace) if padded else None
    counts = padded and _reads_lengths(getattr(model.function, "__code__", None))
    if crossing or by_place or counts:
        with contextlib.suppress(TypeError, ValueError):  # an array of fixed length does not fit: the findings stand
            other = retrace(_ODD_LENGTH)
            crossing = _crossing(other)
            by_place = (_by_place(other) or _differing_number(trace, other)) if counts else None
    _refuse(model, crossing, "takes a sum, mean, extreme or index over records")
    _refuse(model, by_place, "uses the number of records, or their places")
    _refuse(model, _driven_by_records(jaxpr), "feeds one pk function's result to another", _ONE_SYSTEM)


def interpolates(trace: Snapshot) -> bool:
    """Whether the model gives the records to `jnp.interp` as its table, which is right if it has every row."""
    reached = dependents(trace.whole.jaxpr, _record_inputs(trace))
    tables = (equation.invars[1:3] for equation in trace.whole.jaxpr.eqns if _name(equation) == "_interp")
    return any(among(table, reached) for table in tables)


def _refuse(model: Model, equation: JaxprEqn | None, problem: str, remedy: str = ACROSS_RECORDS) -> None:
    if equation is not None:
        frames = getattr(equation.source_info.traceback, "frames", [])
        place = place_in(model, [(frame.file_name, frame.line_num) for frame in frames])
        raise ModelError(f"{model.name}() {problem}{place}. {remedy}")


def _record_inputs(trace: Snapshot) -> list[Var]:
    inputs = [trace.inputs.time, *trace.inputs.eta, *trace.column_variables.values()]
    return [var for var in inputs if shape_of(var)]


def _name(equation: JaxprEqn) -> str:
    return equation.params["name"] if equation.primitive.name == "jit" else equation.primitive.name


def _first(jaxpr: Jaxpr, sources: list[Var], test: Callable[[JaxprEqn, list[Var]], bool]) -> JaxprEqn | None:
    """The first equation at which, or inside which, `test` holds for the operands that derive from `sources`."""
    reached = dependents(jaxpr, sources)
    for equation in jaxpr.eqns:
        flags = [among([atom], reached) for atom in equation.invars]
        if not any(flags) or is_own(equation) or _name(equation) == "_interp":
            continue
        if test(equation, [atom for atom in equation.invars if isinstance(atom, Var) and atom in reached]):
            return equation
        for inner in jaxprs_in_params(equation.params):
            marks = flags if called(equation) is not None else [True] * len(inner.invars)
            if _first(inner, [var for var, mark in zip(inner.invars, marks, strict=True) if mark], test):
                return equation
    return None


def _driven_by_records(jaxpr: Jaxpr) -> JaxprEqn | None:
    """The first dynamic model that takes an input from the records of another."""
    solvers = [equation for equation in jaxpr.eqns if _name(equation).startswith(_SOLVERS)]
    solved = dependents(jaxpr, [var for equation in solvers[:-1] for var in equation.outvars])
    return next((equation for equation in solvers if among(equation.invars, solved)), None)


def _summarises_scalar(equation: JaxprEqn, operands: list[Var]) -> bool:
    """As `jnp.median(subject.WT)` does, which gives the subject's own weight."""
    return _name(equation) in _SUMMARIES | _QUANTILES and equation.invars[0] in operands and not shape_of(operands[0])


def _crossing(trace: Snapshot) -> JaxprEqn | None:
    (length,) = shape_of(trace.inputs.time)

    def test(equation: JaxprEqn, operands: list[Var]) -> bool:
        by_record = [var for var in operands if length in shape_of(var)]
        if not by_record:
            return False
        if equation.primitive.name == "scan":  # a loop along the records that carries something from one to the next
            start, end = scan_layout(equation)
            return equation.params["length"] == length and start < end and among(equation.invars[end:], by_record)
        if any(True for _ in jaxprs_in_params(equation.params)) and not _name(equation).startswith("scatter"):
            return False
        before, after = (max(shape_of(var).count(length) for var in side) for side in (by_record, equation.outvars))
        along = (shape_of(var)[axis] for var, axis in _axes_worked_along(equation) if var in by_record)
        return after < before or length in along

    return _first(trace.whole.jaxpr, _record_inputs(trace), test)


def _axes_worked_along(equation: JaxprEqn) -> Iterator[tuple[Atom, int]]:
    """The operands' axes whose entries an equation mixes or reorders, though its result may have their length."""
    name, params, first = equation.primitive.name, equation.params, equation.invars[0]
    axes: Iterable[int] = ()
    if name.startswith("cum"):
        axes = [params["axis"]]
    elif name in ("sort", "rev"):
        axes = params.get("dimensions") or [params.get("dimension")]
    elif name == "gather":
        axes = params["dimension_numbers"].start_index_map
    elif name.startswith("scatter"):
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
    elif name == "dynamic_update_slice":
        axes = np.flatnonzero(np.not_equal(shape_of(first), shape_of(equation.invars[1])))
    elif name == "dot_general":
        axes, others = params["dimension_numbers"][0]
        yield from ((equation.invars[1], axis) for axis in others)
    elif name == "pad":
        axes = [axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]
    elif name.startswith(_MIXING):
        axes = range(len(shape_of(first)))
    yield from ((first, axis) for axis in axes)


def _by_place(trace: Snapshot) -> JaxprEqn | None:
    """The first equation that makes or reads an array with the records' length and entries of its own."""
    jaxpr, shape = trace.whole.jaxpr, shape_of(trace.inputs.time)
    by_record = dependents(jaxpr, _record_inputs(trace))
    constants = zip(jaxpr.constvars, trace.whole.consts, strict=True)
    fixed = {var for var, array in constants if shape_of(var) == shape and len(np.unique(jax.device_get(array))) > 1}
    for equation in jaxpr.eqns:
        results = [var for var in equation.outvars if shape_of(var) == shape and var not in by_record]
        made = results and shape != (1,) and _name(equation) in ("iota", "concatenate", "stack")
        if made or among(equation.invars, fixed):
            return equation
    return None


def _differing_number(trace: Snapshot, other: Snapshot) -> JaxprEqn | None:
    """The first equation in which a plain number changes with the number of records."""

    def numbers(equation: JaxprEqn) -> str:
        return repr([np.asarray(atom.val).tolist() for atom in equation.invars if isinstance(atom, Literal)])

    pairs = zip(trace.whole.jaxpr.eqns, other.whole.jaxpr.eqns, strict=False)
    return next((one for one, two in pairs if _name(one) == _name(two) and numbers(one) != numbers(two)), None)


def _reads_lengths(code: object) -> bool:
    """Whether a function, or one defined inside it, asks for a length, which leaves no equation in the trace."""
    if not isinstance(code, CodeType):
        return False
    return bool({"len", "shape", "size"} & set(code.co_names)) or any(map(_reads_lengths, code.co_consts))
