"""Run the user's function once on abstract values, and keep what it computed.

Kernels are built from this snapshot, so a likelihood never changes after it is made, and an edited constant or
helper is seen by the next one.
"""

import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Var

from jaxbql.errors import ModelError
from jaxbql.likelihood.returned import Link, laws_in, links_among, with_outputs
from jaxbql.likelihood.typical import TypicalValues
from jaxbql.modeling.model import Model
from jaxbql.modeling.subject import Subject, Usage
from jaxbql.modeling.supplied import Supplied
from jaxbql.modeling.terms import Family
from jaxbql.pk.schedule import Dosing, Schedule
from jaxbql.runtime.fingerprint import fingerprint
from jaxbql.runtime.jaxprs import Atom, among, array_type, dependents, evaluate, has_loop, needed_for, shape_of
from jaxbql.runtime.staging import AnyArray, Tree, is_traced

ACROSS_RECORDS = (
    "A model sees one subject's rows, padded to a common length, so each record's value must come from that record "
    "alone. For a subject's baseline value, write bql.baseline(subject, \"WT\"). For a study's median, take "
    'data.median("WT") outside the model and use that number. For Cmax or AUC, give individuals() a window=. Compute '
    "anything else as a column of the data."
)
_SCALAR = jax.ShapeDtypeStruct((), np.float64)


class Declared:
    """`theta` or `eta` inside a model function: values by attribute or by key."""

    def __init__(self, values: Mapping[str, Array], model: str, kind: str) -> None:
        self._values, self._model, self._kind = values, model, kind

    def __getitem__(self, name: str) -> Array:
        if name not in self._values:
            declared = ", ".join(self._values) or "nothing"
            raise ModelError(f"{self._model}() reads {self._kind}.{name}, which is not declared. Declared: {declared}.")
        return self._values[name]

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


class Column(NamedTuple):
    name: str  # in capitals
    first: bool  # whether the model reads the subject's first value alone


class Setting(NamedTuple):
    """What a trace needs to know of the study."""

    schedule: Schedule
    varies: Callable[[Column], bool]  # whether a column varies within any subject; it refuses one that cannot be read
    slots: int  # the most columns that the model can read
    endpoints: tuple[str, ...]  # the names in DVID, if it holds names
    every_row: bool
    fine: bool


class _Inputs(NamedTuple):
    """Shapes, then tracers, then the trace's variables."""

    theta: list[AnyArray]
    eta: list[AnyArray]
    time: AnyArray
    doses: Tree
    slots: Tree  # a scalar and an array for each column, since a trace's inputs are fixed before the model asks for any


class Outputs(NamedTuple):
    """Arrays, or the trace's variables for them."""

    laws: list[list[AnyArray]]  # each endpoint's parts
    correlations: list[AnyArray]  # each link's values


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What the model computes for one subject."""

    whole: ClosedJaxpr
    traced: ClosedJaxpr  # the part of it that the likelihood needs
    inputs: _Inputs  # their variables
    outputs: Outputs  # likewise
    named: dict[str, Atom]  # and those of the outputs that the model returns beside its laws
    families: dict[int | None, Family]  # by DVID; None stands for every record
    links: list[Link]
    columns: dict[Column, bool]  # the columns that it reads, and whether each varies in time
    usage: Usage
    key: Hashable  # determines the computation; None if it holds Python code that a key cannot see

    @cached_property
    def noisy(self) -> bool:
        return has_loop(self.traced.jaxpr)

    @cached_property
    def typical(self) -> TypicalValues:
        return TypicalValues(self.traced, [var for var in self.inputs.eta if not shape_of(var)], self.inputs.theta)

    @property
    def column_variables(self) -> dict[Column, Var]:
        pairs = zip(self.columns.items(), self.inputs.slots, strict=False)
        return {column: slot[varying] for (column, varying), slot in pairs}

    def given(self, eta: list[Array], time: Array, columns: list[Array], doses: Tree) -> dict[Var, AnyArray]:
        """A value for each of the trace's inputs but theta. `columns` are in the order of `self.columns`."""
        given = dict(zip([*self.inputs.eta, self.inputs.time], [*eta, time], strict=True))
        given.update(zip(self.column_variables.values(), columns, strict=True))
        if self.usage.dosed:
            given.update(zip(*map(jax.tree.leaves, (self.inputs.doses, doses)), strict=True))
        return given

    def evaluate(self, given: Mapping[Var, AnyArray], wanted: Tree) -> Tree:
        """The arrays for a tree of the trace's variables."""
        variables, tree = jax.tree.flatten(wanted)
        return jax.tree.unflatten(tree, map(jax.numpy.asarray, evaluate(self.whole, given, variables)))


def snapshot(model: Model, shape: tuple[int, int], setting: Setting) -> Snapshot:
    """Trace `model` for a subject of `shape` (records, events)."""
    by_record, by_event = (jax.ShapeDtypeStruct((size,), np.float64) for size in shape)
    effects = {name: by_record if block.per else _SCALAR for block in model.effects for name in block.names}
    columns: dict[Column, bool] = {}
    families: dict[int | None, Family] = {}
    links: list[Link] = []
    names: list[str] = []
    schedule, usage = setting.schedule, Usage()

    def run(inputs: _Inputs) -> tuple[Outputs, list[Array]]:
        def column(name: str, *, first: bool = False) -> Array:
            key = Column(name.upper(), first)
            if key not in columns:
                columns[key] = setting.varies(key)
            return inputs.slots[list(columns).index(key)][columns[key]]

        def dosing() -> Dosing:
            usage.dosed = True
            return Dosing(schedule.features, *inputs.doses)

        result = model.function(
            Declared(dict(zip(model.shapes, inputs.theta, strict=True)), model.name, "theta"),
            Declared(dict(zip(effects, inputs.eta, strict=True)), model.name, "eta"),
            Subject(inputs.time, column, dosing, every_row=setting.every_row, fine=setting.fine, usage=usage),
        )
        result, named = with_outputs(model, result, shape[0])
        laws = laws_in(model, result, setting.endpoints)
        names.extend(named)
        try:
            split = [law.split(shape[0]) for law in laws.values()]
        except ModelError as error:
            raise ModelError(f"{model.name}() {error}") from None
        families.update(zip(laws, (family for family, _ in split), strict=True))
        found = links_among(list(laws.values()))
        links.extend(link for link, _ in found)
        return Outputs([parts for _, parts in split], [values for _, values in found]), list(named.values())

    doses = (dict.fromkeys(schedule.per_record, by_record), dict.fromkeys(schedule.per_event, by_event), by_event)
    slots = [(_SCALAR, by_record)] * setting.slots
    theta = [jax.ShapeDtypeStruct(each, np.float64) for each in model.shapes.values()]
    shapes = _Inputs(theta, list(effects.values()), by_record, doses, slots)
    try:
        traced, returned = jax.make_jaxpr(run, return_shape=True)(shapes)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, IndexError) as error:
        if (advice := _advice(model, error)) is None:
            raise
        raise ModelError(advice) from None
    if any(map(is_traced, traced.consts)):
        raise ModelError(
            f"{model.name}() closes over an array that JAX is tracing, as under jax.grad or jax.jit. Declare it as a "
            'parameter, with theta=dict(w=Real(array)), and differentiate the likelihood by params["w"].'
        )
    whole = traced = traced.replace(
        consts=[const.copy() if isinstance(const, np.ndarray) else const for const in traced.consts]
    )
    inputs = jax.tree.unflatten(jax.tree.structure(shapes), traced.jaxpr.invars)
    outputs, named = jax.tree.unflatten(jax.tree.structure(returned), traced.jaxpr.outvars)
    if among(outputs.correlations, dependents(traced.jaxpr, inputs.eta)):
        raise ModelError(
            f"{model.name}() gives a correlation a random effect. Let it depend on theta and columns alone."
        )
    if named or any(isinstance(family, Supplied) for family in families.values()):
        traced = _leading_to(jax.tree.leaves(outputs), whole)
        for (dvid, family), parts in zip(families.items(), outputs.laws, strict=True):
            families[dvid] = _with_roles(family, parts, traced, inputs) if isinstance(family, Supplied) else family
    seen = all(family.digest for family in families.values() if isinstance(family, Supplied))
    digest = fingerprint(_leading_to(whole.jaxpr.outvars, whole) if named else traced) if seen else None
    key = digest and (digest, repr((families, links)), tuple(columns.items()), schedule.features, setting.every_row)
    by_name = dict(zip(names, named, strict=True))
    return Snapshot(whole, traced, inputs, outputs, by_name, families, links, columns, usage, key)


def _leading_to(wanted: list[Atom], whole: ClosedJaxpr) -> ClosedJaxpr:
    """Without the rest, which could look like a jump: an output's comparison, or a distribution's check of bounds."""
    jaxpr = whole.jaxpr
    marks = [equation.outvars[0] for equation in jaxpr.eqns if equation.primitive.name == "name"]
    debug_info = jaxpr.debug_info._replace(result_paths=("",) * len(wanted))
    part = jaxpr.replace(eqns=needed_for(jaxpr, [*wanted, *marks]), outvars=wanted, debug_info=debug_info)
    return ClosedJaxpr(part, whole.consts)


def _with_roles(family: Supplied, parts: list[Var], traced: ClosedJaxpr, inputs: _Inputs) -> Supplied:
    moving = dependents(traced.jaxpr, [*inputs.theta, *inputs.eta])
    by_record = dependents(traced.jaxpr, filter(shape_of, jax.tree.leaves(inputs._replace(theta=[]))))
    axes = [[axis for axis, size in enumerate(shape_of(part)) if size == family.records] for part in parts]
    return replace(
        family,
        moving=tuple(among([part], moving) and array_type(part).dtype.kind == "f" for part in parts),
        by_record=tuple(among([part], by_record) and own == [0] for part, own in zip(parts, axes, strict=True)),
    )


def place_in(model: Model, frames: Iterable[tuple[str, int | None]]) -> str:
    """As in " at model.py line 12", for the first of these files and lines that is in the model's own file."""
    source = getattr(getattr(model.function, "__code__", None), "co_filename", None)
    return next((f" at {file} line {line}" for file, line in frames if file == source), "")


def _advice(model: Model, error: Exception) -> str | None:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    place = place_in(model, [(frame.filename, frame.lineno) for frame in frames])
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return (
            f"{model.name}() uses a Python `if`, `and`, `or`, `min` or `max` on a parameter or covariate{place}. "
            "Write jnp.where(condition, a, b), jnp.minimum or jnp.maximum instead."
        )
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            f"{model.name}() treats a parameter or covariate as a plain number{place}. Use jax.numpy functions "
            "(jnp.exp, not math.exp or np.exp), index with jnp.asarray(table)[column.astype(int)], and select with "
            "jnp.where."
        )
    if "Too many indices" in str(error):
        return f"{model.name}() indexes a scalar{place}, as a column is if no subject's value varies. {ACROSS_RECORDS}"
    return None
