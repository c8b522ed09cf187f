"""A model: declarations and one pure function of one subject."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxbql.errors import ModelError
from jaxbql.modeling.parameters import Diagonal, Real, entry_names
from jaxbql.modeling.space import Space
from jaxbql.runtime.staging import is_traced

MOST_PARAMETERS = 5000

ModelFunction: TypeAlias = Callable[..., Any]  # (theta, eta, subject) to a law; what it returns is checked when traced
Value: TypeAlias = Any  # of a parameter: a number, a NumPy or JAX array, or a tracer
Vector: TypeAlias = Any  # with one entry a parameter on its last axis: a NumPy or JAX array


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `@model` makes. It is immutable: `with_init`, `fix` and `free` return copies."""

    function: ModelFunction
    shapes: Mapping[str, tuple[int, ...]]  # of each theta as declared
    effects: tuple[Diagonal, ...]
    parameters: Mapping[str, Real]  # scalars: the entries of theta, then each block's

    def __post_init__(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.check(name)
        for block in self.effects:
            matrix = np.eye(len(block.names))
            for at, name in block.pairs().items():
                matrix[at] = self.parameters[name].init
            if np.linalg.eigvalsh(matrix)[0] <= 0:
                raise ModelError(
                    f"The correlations among {', '.join(block.names)} are not positive definite. Start them nearer 0."
                )

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "model")

    @cached_property
    def theta(self) -> tuple[str, ...]:
        """The parameters that do not describe a random effect."""
        return tuple(entry for name in self.shapes for entry in self._entries[name])

    @cached_property
    def _entries(self) -> dict[str, list[str]]:
        """The scalar parameters behind each declared name."""
        blocks = {name: () for block in self.effects for name in block.parameters}
        return {name: entry_names(name, shape) for name, shape in {**self.shapes, **blocks}.items()}

    @property
    def init(self) -> dict[str, Value]:
        """The starting value of every parameter, fixed ones included."""
        return self.named(self.complete(None))

    def with_init(self, values: Mapping[str, Value]) -> "Model":
        """A copy that starts these parameters at these values."""
        return self._changed(values, None)

    def fix(self, values: Mapping[str, Value] | Iterable[str]) -> "Model":
        """A copy that holds these parameters at these values or, given names alone, where they start."""
        return self._changed(values, True)

    def free(self, values: Mapping[str, Value] | Iterable[str]) -> "Model":
        """A copy that estimates these parameters."""
        return self._changed(values, False)

    def _changed(self, values: Mapping[str, Value] | Iterable[str], fixed: bool | None) -> "Model":
        if not isinstance(values, Mapping):
            values = {name: self.parameters[name].init for name in self.require(values)}
        parameters = dict(self.parameters)
        for name, value in self.by_entry(values).items():
            old = parameters[name]
            parameters[name] = Real(value, old.lower, old.upper, fixed=old.fixed if fixed is None else fixed)
        return replace(self, parameters=parameters)

    def by_entry(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Plain `values` with each array spread over its entries. One number may stand for a whole array."""
        result: dict[str, Value] = {}
        for name in sorted(values, key=lambda name: name not in self.shapes):  # an entry overrides its array
            entries, shape = self.require(name), self.shapes.get(name, ())
            if np.shape(values[name]) not in ((), shape):
                raise self._misshapen(name, np.shape(values[name]))
            result.update(zip(entries, np.broadcast_to(values[name], shape).ravel(), strict=True))
        return result

    def _misshapen(self, name: str, given: tuple[int, ...]) -> ModelError:
        declared = self.shapes.get(name, ())
        return ModelError(f"{name} is given with shape {given}, but {self.name}() declares it with shape {declared}.")

    def require(self, names: str | Iterable[str]) -> list[str]:
        """The scalar parameters that `names` stand for: an array's name stands for all of its entries."""
        entries = []
        for name in [names] if isinstance(names, str) else names:
            if name not in self._entries and name not in self.parameters:
                raise ModelError(f"{self.name}() has no parameter {name!r}. It has: {', '.join(self._entries)}.")
            entries += self._entries.get(name, [name])
        return entries

    def reserve(self, columns: Iterable[str], task: str) -> None:
        """Refuse a parameter named like one of the `columns` that `task` puts beside the parameters' own."""
        for name in columns:
            if name in self.parameters:
                raise ModelError(f"The table of {task} has its own column {name!r}. Give that parameter another name.")

    def complete(self, params: Mapping[str, Value] | None) -> Vector:
        """One value for each of `parameters` on the last axis, after any axes that all the values share.

        Fixed parameters may be left out, and None stands for the starting values.
        """
        if params is None:
            return np.array([parameter.init for parameter in self.parameters.values()])
        if not hasattr(params, "keys"):
            raise ModelError(f"Parameters are a dict by name, such as model.init, not {type(params).__name__}.")
        given = set(self.require(params.keys()))
        if missing := [name for name, own in self._entries.items() if any(self._lacks(given, each) for each in own)]:
            raise ModelError(
                f"The parameters lack {', '.join(missing)}. To change only some, pass model.init | {{...}}."
            )
        xp = jnp if any(map(is_traced, jax.tree.leaves([params[name] for name in params.keys()]))) else np  # noqa: SIM118
        pieces = [piece for name in self._entries for piece in self._pieces(params, name, xp)]
        if len(shapes := {piece.shape[:-1] for piece in pieces} - {()}) > 1:
            raise ModelError(
                f"The parameters have shapes {sorted(shapes)}, but must be scalars or arrays of one length."
            )
        leading = max(shapes, default=())
        widened = [xp.broadcast_to(piece, leading + piece.shape[-1:]) for piece in pieces]
        return xp.concatenate(widened, axis=-1) if pieces else np.zeros(0)

    def _lacks(self, given: set[str], name: str) -> bool:
        return name not in given and not self.parameters[name].fixed

    def _pieces(self, params: Mapping[str, Value], name: str, xp: ModuleType) -> list[Vector]:
        """The entries of one declared name on the last axis: whole, unless `params` has some by their own names."""
        shape, entries = self.shapes.get(name, ()), self._entries[name]
        whole = np.array([self.parameters[entry].init for entry in entries])
        if name in params:
            whole = xp.asarray(params[name], dtype=float)
            if whole.shape[whole.ndim - len(shape) :] != shape:
                raise self._misshapen(name, whole.shape)
            whole = whole.reshape(*whole.shape[: whole.ndim - len(shape)], len(entries))
        if not shape or not any(entry in params for entry in entries):
            return [whole]
        return [
            xp.asarray(params[entry] if entry in params else whole[..., k], dtype=float)[..., None]
            for k, entry in enumerate(entries)
        ]

    def named(self, vector: Vector) -> dict[str, Value]:
        """The reverse of `complete`: by declared name, with each array whole."""
        result, start = {}, 0
        for name, entries in self._entries.items():
            piece = vector[..., start : (start := start + len(entries))]
            piece = piece.reshape(vector.shape[:-1] + self.shapes.get(name, ()))
            result[name] = float(piece) if isinstance(piece, np.ndarray) and not piece.ndim else piece
        return result

    @cached_property
    def space(self) -> Space:
        return Space(self.parameters, self.theta, self.effects)

    def to_vector(self, params: Mapping[str, Value] | None = None) -> Vector:
        """The free parameters as one unconstrained vector, in the order of `model.space.free`."""
        return self.space.unconstrain(self.complete(params))

    def from_vector(self, vector: Vector) -> dict[str, Value]:
        """Every parameter on its natural scale, from any real vector. It works under JAX's transformations."""
        if np.shape(vector)[-1:] != (len(self.space.free),):
            raise ModelError(
                f"The vector has shape {np.shape(vector)}; it needs one entry for each of {self.space.free}."
            )
        return self.named(self.space.constrain(vector))

    def __repr__(self) -> str:
        def start(name: str, value: Value) -> str:
            fixed = " (fixed)" if all(self.parameters[entry].fixed for entry in self._entries[name]) else ""
            return f"{name}=array{value.shape}{fixed}" if np.ndim(value) else f"{name}={value:g}{fixed}"

        return f"Model {self.name}({', '.join(start(*item) for item in self.init.items())})"


def model(
    *, theta: Mapping[str, Real] | None = None, eta: Diagonal | Sequence[Diagonal] | None = None
) -> Callable[[ModelFunction], Model]:
    """Declare a model around `function(theta, eta, subject)`, which returns the law of one subject's records."""
    effects = tuple(eta) if isinstance(eta, list | tuple) else () if eta is None else (eta,)
    declared = dict(theta or {})
    for name, parameter in declared.items():
        if not isinstance(parameter, Real):
            raise ModelError(
                f"theta {name} is {parameter!r}. Declare it as Positive({parameter!r}) or Real({parameter!r})."
            )
    if (count := sum(np.size(parameter.init) for parameter in declared.values())) > MOST_PARAMETERS:
        raise ModelError(f"theta has {count:,} entries, over the limit of {MOST_PARAMETERS:,}. Use smaller arrays.")
    shapes = {name: np.shape(parameter.init) for name, parameter in declared.items()}
    parameters = {entry: one for name, parameter in declared.items() for entry, one in parameter.entries(name).items()}
    if len(parameters) < count:
        raise ModelError("A theta is named like an entry of an array, as in w[0]. Give it another name.")
    for block in effects:
        if not isinstance(block, Diagonal):
            raise ModelError(f"eta= holds {block!r}. Give Diagonal(sd=...), Block(sd=...), or a list of them.")
        if twice := [name for name in block.parameters if name in parameters]:
            raise ModelError(f"{twice[0]} is declared twice. Give each random effect its own name.")
        parameters |= block.parameters
    return lambda function: Model(function, shapes, effects, parameters)
