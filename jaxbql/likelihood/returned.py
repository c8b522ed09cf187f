"""What a model function returns: laws by endpoint, their correlations, and named outputs."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbql.errors import ModelError
from jaxbql.modeling.correlations import Decay, Pattern
from jaxbql.modeling.laws import Law
from jaxbql.modeling.model import Model


class Link(NamedTuple):
    """A correlation among the records of these endpoints, which are places in `families`."""

    pattern: Pattern
    endpoints: tuple[int, ...]
    places: tuple[int, ...]  # of each in the pattern


def with_outputs(model: Model, result: Any, records: int) -> tuple[Any, dict[str, Array]]:
    """What stands for the laws, and the outputs, each a scalar or one value a record."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        return result, {}
    outputs = {}
    for name, value in result[1].items():
        try:
            outputs[name] = jnp.asarray(value, float)
        except (TypeError, ValueError):
            raise ModelError(f"{model.name}() returns the output {name!r} as {value!r:.40}. Give a number.") from None
        if not isinstance(name, str) or outputs[name].shape not in ((), (records,)):
            raise ModelError(
                f"{model.name}() returns the output {name!r} with shape {outputs[name].shape}. An output has text for "
                "its name, and is a scalar or has the shape of subject.time."
            )
    return result[0], outputs


def links_among(laws: list[Law]) -> list[tuple[Link, Array]]:
    """Each correlation, with its values. A `Serial` ties one endpoint, even if its law serves for several."""
    found: dict[Hashable, tuple[Link, Array]] = {}
    for endpoint, law in enumerate(laws):
        if law.corr is not None:
            pattern, values, place = law.corr
            key = (id(values), endpoint if isinstance(pattern, Decay) else None)
            link = found.get(key, (Link(pattern, (), ()),))[0]
            found[key] = Link(pattern, (*link.endpoints, endpoint), (*link.places, place)), values
    return list(found.values())


def laws_in(model: Model, result: Any, endpoints: tuple[str, ...]) -> dict[int | None, Law]:
    keyed = isinstance(result, Mapping) and result and all(isinstance(key, int | np.integer | str) for key in result)
    laws: dict[Any, Any] = {None: result}
    if keyed:
        laws = dict(zip(_endpoint_numbers(model, list(result), endpoints), result.values(), strict=True))
    for law in laws.values():
        if not isinstance(law, Law):
            raise ModelError(
                f"{model.name}() must return a law such as Normal(prediction, add=theta.add), or a dict of laws keyed "
                "by the values of DVID. Wrap another library's distribution in Distribution(...). Outputs follow the "
                "law, as in `return law, dict(cl=cl)`."
            )
    return laws


def _endpoint_numbers(model: Model, keys: list[Any], endpoints: tuple[str, ...]) -> list[int]:
    """The laws' keys as in `rows.dvid`. A name that the data lack gets a number that no row has."""
    if any(isinstance(key, str) != bool(endpoints) for key in keys):
        held = f"the names {', '.join(endpoints)}" if endpoints else "numbers, or is absent"
        raise ModelError(
            f"{model.name}() returns laws keyed by {keys}, but DVID holds {held}. Key the laws as the data do, or name "
            "another column with dvid=."
        )
    if not endpoints:
        return list(map(int, keys))
    wanted = [key.strip().casefold() for key in keys]
    if len(set(wanted)) < len(wanted):
        raise ModelError(f"{model.name}() returns laws keyed by {keys}, which name an endpoint twice. Keep one.")
    names = [*(name.casefold() for name in endpoints), *wanted]
    return [names.index(name) + 1 for name in wanted]
