"""Reading a jaxpr, the list of equations that JAX records when it traces a function."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.typing import ArrayLike

Atom: TypeAlias = core.Var | core.Literal  # an equation's operand

_OWN_PREFIX = "jaxbql_"  # of a jitted function that is this package's code, whatever model calls it


def bind(equation: core.JaxprEqn, *inputs: ArrayLike) -> list[Array]:
    """The equation's results for these inputs."""
    result = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params))
    return list(result) if equation.primitive.multiple_results else [result]


def array_type(atom: Atom) -> ShapedArray:
    """The shape and dtype of an operand. JAX also has operands without either, but a model makes none."""
    return cast(ShapedArray, atom.aval)


def shape_of(atom: Atom) -> tuple[int, ...]:
    return array_type(atom).shape


def is_own(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"].startswith(_OWN_PREFIX)


def called(equation: core.JaxprEqn) -> Any:
    """The closed jaxpr that a plain call runs on the equation's inputs; None for any other equation."""
    return equation.params.get({"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(equation.primitive.name, ""))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation, with those inside calls, branches and loops."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def has_loop(jaxpr: core.Jaxpr) -> bool:
    """Whether a jaxpr iterates to a tolerance, as an ODE solver does, and so carries more than rounding noise."""
    return any(equation.primitive.name == "while" for equation in equations(jaxpr))


def dependents(jaxpr: core.Jaxpr, sources: Iterable[core.Var]) -> set[core.Var]:
    """`sources` and every variable that may be computed from them."""
    reached = set(sources)
    for equation in jaxpr.eqns:
        if among(equation.invars, reached):
            reached.update(equation.outvars)
    return reached


def among(atoms: Iterable[Atom], variables: Container[core.Var]) -> bool:
    """Whether any of `atoms`, which may be literals, is one of `variables`."""
    return any(isinstance(atom, core.Var) and atom in variables for atom in atoms)


def scan_layout(equation: core.JaxprEqn) -> tuple[int, int]:
    """Where a scan's carried values start and end among its operands. Constants precede them, and items follow."""

    def unstacked(atoms: Iterable[Atom], inside: Iterable[ShapedArray]) -> int:
        return sum(len(shape_of(atom)) == inner.ndim for atom, inner in zip(atoms, inside, strict=True))

    body = equation.params["jaxpr"]
    carried, end = unstacked(equation.outvars, body.out_avals), unstacked(equation.invars, body.in_avals)
    return end - carried, end


def needed_for(jaxpr: core.Jaxpr, wanted: Iterable[Atom], known: Container[core.Var] = ()) -> list[core.JaxprEqn]:
    """In their order, the equations that lead from the `known` variables to the `wanted` ones."""
    lacking, needed = {atom for atom in wanted if isinstance(atom, core.Var) and atom not in known}, []
    for equation in reversed(jaxpr.eqns):
        if among(equation.outvars, lacking):
            needed.append(equation)
            lacking.update(atom for atom in equation.invars if isinstance(atom, core.Var) and atom not in known)
    return needed[::-1]


def evaluate(traced: core.ClosedJaxpr, given: Mapping[core.Var, Any], wanted: Sequence[Atom]) -> list[Any]:
    """The `wanted` variables, from values for any others that determine them."""
    known = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True)) | dict(given)

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in needed_for(traced.jaxpr, wanted, known):
        for var, result in zip(equation.outvars, bind(equation, *map(read, equation.invars)), strict=True):
            known.setdefault(var, result)
    return list(map(read, wanted))
