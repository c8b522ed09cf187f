"""From a Y with EPS in it to the arguments of `Normal`. NONMEM takes Y to be linear in each EPS about zero."""

from itertools import combinations

from jaxbql.nonmem.declarations import Matrix
from jaxbql.nonmem.expressions import (
    Call,
    Expression,
    Leaf,
    Variable,
    call,
    keys,
    leaves,
    resolved,
    substituted,
    total,
    variables,
)
from jaxbql.nonmem.program import covariance, residual_sd


def normal_law(y: Expression, sigma: Matrix) -> dict[str, Expression]:
    """The mean, with sd or with prop and perhaps add. Without any residual error there is only the mean."""
    numbers = keys("eps", y)
    at_zero = substituted(
        {0: y} | {k: _slope_by(Leaf("eps", k), y) for k in numbers}, {Leaf("eps", k): 0.0 for k in numbers}
    )
    mean = at_zero.pop(0)
    slopes = {k: slope for k, slope in at_zero.items() if slope != 0 and residual_sd(sigma, k) != 0}
    spreads = {k: call("*", slope, residual_sd(sigma, k)) for k, slope in slopes.items()}
    pairs = combinations(slopes, 2)
    cross = total(call("*", call("*", slopes[i], slopes[j]), covariance(sigma, i, j)) for i, j in pairs)
    proportional = [k for k, slope in slopes.items() if resolved(slope) == resolved(mean)]
    others = [spread for k, spread in spreads.items() if k not in proportional]
    if cross == 0 and len(proportional) == 1 and len(others) <= 1:
        return dict(mean=mean, prop=residual_sd(sigma, proportional[0])) | dict(zip(["add"], others, strict=False))
    if len(spreads) <= 1:
        return dict(mean=mean) | dict(zip(["sd"], others, strict=False))
    squares = [call("**", spread, 2.0) for spread in spreads.values()]
    return dict(mean=mean, sd=call("SQRT", total([*squares, call("*", 2.0, cross)])))


def spread_of(law: dict[str, Expression]) -> Expression:
    """The standard deviation."""
    added, proportional = law.get("sd", law.get("add", 0.0)), call("*", law.get("prop", 0.0), law["mean"])
    return call("SQRT", total(call("**", part, 2.0) for part in (added, proportional)))


def _slope_by(eps: Leaf, y: Expression) -> Expression:
    known: dict[Variable, Expression] = {}

    def slope(part: Expression) -> Expression:
        if eps not in leaves(part):
            return 0.0
        if not isinstance(part, Call):
            return known[part] if isinstance(part, Variable) else 1.0
        if part.operator == "where":
            return call("where", part.operands[0], *map(slope, part.operands[1:]))
        return _chain_rule(part, *map(slope, part.operands))

    for variable in variables([y]):
        known[variable] = slope(variable.value)
    return slope(y)


def _chain_rule(whole: Call, da: Expression, db: Expression = 0.0) -> Expression:
    a, b = whole.operands[0], whole.operands[-1]
    match whole.operator:
        case "+" | "-":
            return call(whole.operator, da, db)
        case "negative":
            return call("negative", da)
        case "*":
            return call("+", call("*", da, b), call("*", a, db))
        case "/":
            return call("/", call("-", da, call("*", whole, db)), b)
        case "**":
            by_base = call("*", call("*", b, call("**", a, call("-", b, 1.0))), da)
            return call("+", by_base, call("*", call("*", whole, call("LOG", a)), db) if db != 0 else 0.0)
        case "EXP":
            return call("*", whole, da)
        case "LOG":
            return call("/", da, a)
        case "SQRT":
            return call("/", da, call("*", 2.0, whole))
    return Leaf("refused", f"an EPS stands inside {whole.operator}. Write Y as a prediction plus a weight times EPS.")
