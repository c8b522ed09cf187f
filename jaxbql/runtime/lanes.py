"""Vectorise a function over a trailing axis.

`jax.vmap` moves the mapped axis to the front at every broadcast, which leaves a CPU's vector units running along
the handful of records. Keeping it last lets them run along the nodes, which is two to three times as fast.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxbql.runtime.devices import on_cpu
from jaxbql.runtime.jaxprs import Atom, among, bind, dependents, scan_layout, shape_of
from jaxbql.runtime.logarithm import vector_log
from jaxbql.runtime.staging import Tree

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "rem", "floor", "ceil", "round"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "acos", "atan2", "erf", "erfc"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "convert_element_type", "select_n", "clamp", "stop_gradient"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"),
}
_Value = tuple[Array, bool]  # an array, and whether it carries the trailing axis


def map_last(function: Callable[..., Tree], *args: Tree, mapped: Sequence[bool]) -> Tree:
    """Like `vmap(function, in_axes=-1, out_axes=-1)` over the arguments that `mapped` marks."""
    flags = [flag for arg, flag in zip(args, mapped, strict=True) for _ in jax.tree.leaves(arg)]
    leaves, tree = jax.tree.flatten(args)
    values = list(zip(leaves, flags, strict=True))
    lanes = next(leaf.shape[-1] for leaf, flag in values if flag)
    single = [jax.ShapeDtypeStruct(leaf.shape[:-1] if flag else leaf.shape, leaf.dtype) for leaf, flag in values]
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*jax.tree.unflatten(tree, single))
    return jax.tree.unflatten(jax.tree.structure(shapes), _widened(traced, values, lanes))


def _evaluate(traced: core.ClosedJaxpr, args: Sequence[_Value], lanes: int) -> list[_Value]:
    jaxpr = traced.jaxpr
    known: dict[core.Var, _Value] = {
        var: (const, False) for var, const in zip(jaxpr.constvars, traced.consts, strict=True)
    }
    known.update(zip(jaxpr.invars, args, strict=True))

    def read(var: Atom) -> _Value:
        return (var.val, False) if isinstance(var, core.Literal) else known[var]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _apply(equation, [read(v) for v in equation.invars], lanes), strict=True))
    return [read(var) for var in jaxpr.outvars]


def _apply(equation: core.JaxprEqn, operands: list[_Value], lanes: int) -> list[_Value]:
    primitive, params = equation.primitive, equation.params
    arrays, plain = [array for array, _ in operands], partial(bind, equation)
    if not any(flag for _, flag in operands):
        return [(result, False) for result in plain(*arrays)]
    if primitive.name == "jit":
        return _evaluate(params["jaxpr"], operands, lanes)
    if primitive.name in _NESTED and not (primitive.name == "cond" and operands[0][1]):
        return _NESTED[primitive.name](equation, operands, lanes)
    shape = shape_of(equation.outvars[0]) if equation.outvars else ()
    if primitive.name == "log" and on_cpu() and arrays[0].dtype == np.float64:
        results = [vector_log(arrays[0])]
    elif primitive.name in _ELEMENTWISE:
        results = plain(*(_widen(operand, shape, lanes) for operand in operands))
    elif primitive.name == "broadcast_in_dim":
        results = [lax.broadcast_in_dim(arrays[0], (*shape, lanes), (*params["broadcast_dimensions"], len(shape)))]
    elif primitive.name == "reduce_sum" and on_cpu() and arrays[0].ndim == 2 and tuple(params["axes"]) == (0,):
        # XLA would fuse the whole producer into a scalar reduction loop; a product keeps it vectorised.
        results = [lax.dot(jnp.ones(len(arrays[0]), arrays[0].dtype), arrays[0])]
    else:
        results = jax.vmap(plain, in_axes=tuple(-1 if flag else None for _, flag in operands), out_axes=-1)(*arrays)
    return [(result, True) for result in results]


def _widened(traced: core.ClosedJaxpr, args: Sequence[_Value], lanes: int) -> list[Array]:
    results = _evaluate(traced, args, lanes)
    return [_widen(result, aval.shape, lanes) for result, aval in zip(results, traced.out_avals, strict=True)]


def _with_rule(equation: core.JaxprEqn, operands: list[_Value], lanes: int) -> list[_Value]:
    """Map the function now, and its custom derivative if that is ever asked for."""
    arrays, flags = zip(*operands, strict=True)

    def along(primals: dict[int, Array], tangents: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        moving = {i: primals[i] for i in tangents}
        return jax.jvp(lambda moving: bind(equation, *(primals | moving).values()), (moving,), (tangents,))

    def rule(primals: tuple, tangents: tuple) -> tuple[list[Array], list[Array]]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        return map_last(
            lambda *args: along(
                dict(enumerate(args[: len(flags)])), dict(zip(moving, args[len(flags) :], strict=True))
            ),
            *primals,
            *(tangents[i] for i in moving),
            mapped=[*flags, *(flags[i] for i in moving)],
        )

    call = jax.custom_jvp(
        lambda *arrays: _widened(equation.params["call_jaxpr"], list(zip(arrays, flags, strict=True)), lanes)
    )
    call.defjvp(rule, symbolic_zeros=True)
    return [(result, True) for result in call(*map(jnp.asarray, arrays))]


def _scan(equation: core.JaxprEqn, operands: list[_Value], lanes: int) -> list[_Value]:
    params, body = equation.params, equation.params["jaxpr"]
    (start, end), flags = scan_layout(equation), [flag for _, flag in operands]
    carried = end - start
    for _ in range(carried + 1):
        reached = _reached(body.jaxpr, flags)
        flags[start:end] = [a or b for a, b in zip(flags[start:end], reached, strict=False)]
    wide = flags[start:end] + reached[carried:]

    def conform(values: Sequence[_Value]) -> list[Array]:
        parts = zip(values, body.out_avals, wide, strict=False)
        return [_widen(value, aval.shape, lanes) if flag else value[0] for value, aval, flag in parts]

    def step(carry: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        results = conform(_evaluate(body, [*operands[:start], *zip(carry + items, flags[start:], strict=True)], lanes))
        return results[:carried], results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = lax.scan(step, conform(operands[start:end]), [array for array, _ in operands[end:]], **options)
    return list(zip(last + stacked, wide, strict=True))


def _reached(jaxpr: core.Jaxpr, flags: Sequence[bool]) -> list[bool]:
    """Which results may depend on the flagged inputs."""
    marked = dependents(jaxpr, [var for var, flag in zip(jaxpr.invars, flags, strict=True) if flag])
    return [among([var], marked) for var in jaxpr.outvars]


def _while(equation: core.JaxprEqn, operands: list[_Value], lanes: int) -> list[_Value]:
    """Run until every lane has finished, holding those that already have."""
    params = equation.params
    middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def call(traced: core.ClosedJaxpr, consts: list[_Value], carry: list[Array]) -> list[Array]:
        return _widened(traced, [*consts, *((array, True) for array in carry)], lanes)

    def tested(carry: list[Array]) -> tuple[Array, list[Array]]:
        return call(params["cond_jaxpr"], operands[:middle], carry)[0], carry

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        going, carry = state
        pairs = zip(call(params["body_jaxpr"], operands[middle:start], carry), carry, strict=True)
        return tested([jnp.where(going, new, old) for new, old in pairs])

    first = [_widen(value, shape_of(var), lanes) for value, var in zip(operands[start:], equation.outvars, strict=True)]
    return [(array, True) for array in lax.while_loop(lambda state: state[0].any(), step, tested(first))[1]]


def _cond(equation: core.JaxprEqn, operands: list[_Value], lanes: int) -> list[_Value]:
    """For a choice that all lanes share."""
    branches = [partial(_widened, branch, operands[1:], lanes) for branch in equation.params["branches"]]
    return [(array, True) for array in lax.switch(operands[0][0], branches)]


_NESTED = {"custom_jvp_call": _with_rule, "scan": _scan, "while": _while, "cond": _cond}


def _widen(value: _Value, shape: tuple[int, ...], lanes: int) -> Array:
    array, has_lanes = value
    axes = (*range(np.ndim(array) - 1), len(shape)) if has_lanes else tuple(range(np.ndim(array)))
    return array if has_lanes and array.shape[:-1] == shape else lax.broadcast_in_dim(array, (*shape, lanes), axes)
