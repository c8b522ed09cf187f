"""Checks that the data say what the model takes them to say: doses, sampled compartments and endpoints."""

import numpy as np

from jaxbql.data import Data
from jaxbql.data.names import HEADERS, spelling
from jaxbql.errors import DataError, ModelError
from jaxbql.likelihood.methods import refuse_rows
from jaxbql.likelihood.tracing import Snapshot
from jaxbql.pk.knots import ON_ARRIVAL
from jaxbql.runtime.jaxprs import among, dependents

_DOSE_ROLES = ("amt", "rate", "duration", "ii", "addl", "ss", "cmt", "evid")
_AMOUNT_WORDS = ("DOS", "AMT", "AMOUNT")


def refuse_mismatches(model: str, data: Data, trace: Snapshot) -> None:
    """Raise where the model named `model` would run on these data but answer another question."""
    read = {column.name for column in trace.columns}
    if trace.usage.needs_doses and not data.counts.doses:
        raise DataError(
            f"{model}() has a compartment that only doses fill, but {data.source} has no dose. {_find_doses(data)}"
        )
    if not read & {"DVID", "CMT"}:
        _refuse_several_endpoints(model, data, trace)
    keyed_by_cmt = None not in trace.families and (data.rows.cmt == data.rows.dvid)[data.rows.evid == 0].all()
    informative = "cmt" in data.roles and (data.rows.cmt > 1).any()  # files for other programs have 1 on every row
    if informative and "CMT" not in read and not keyed_by_cmt:
        _refuse_other_compartment(model, data, trace.usage.compartments)
    _refuse_dose_columns_on_arrival(model, data, trace)


def _find_doses(data: Data) -> str:
    unused = [header for header in data.columns if header not in data.roles.values()]
    likely = [header for header in unused if any(word in spelling(header) for word in _AMOUNT_WORDS)]
    if likely:
        return (
            f"If {' or '.join(likely)} holds the amounts, name it, as in read_data(..., amt={likely[0]!r}). "
            "Each dose needs a row of its own."
        )
    return (
        f"Name the column of amounts with amt=; there are {', '.join(data.columns)}. If nobody is dosed, add a row "
        "with EVID = 1 and AMT = 0."
    )


def _refuse_several_endpoints(model: str, data: Data, trace: Snapshot) -> None:
    rows = data.rows
    for name, codes, remedy in (("DVID", rows.dvid, ""), ("CMT", rows.cmt, ' with dvid="CMT", cmt="CMT"')):
        stated = (rows.evid == 0) & (codes > 0) & (None in trace.families)
        problem = (
            f"the observations have several values of {name}, but {model}() returns one law. Read the data{remedy} "
            "and return a dict of laws keyed by DVID, or remove the other endpoints' rows."
        )
        refuse_rows(data, stated & (codes != codes[stated.argmax()]), problem, ModelError)


def _refuse_other_compartment(model: str, data: Data, compartments: dict[int, str]) -> None:
    """A sample's CMT of 0 stands for the usual one. Beside samples of a modelled compartment, others are responses."""
    samples = data.rows.evid == 0
    if compartments and samples.any() and not np.isin(data.rows.cmt[samples], [0, *compartments]).any():
        listing = " and ".join(f"{number} ({name})" for number, name in sorted(compartments.items()))
        problem = (
            f"the sample is from compartment {data.rows.cmt[samples][0]}, but {model}() reads compartment {listing}. "
            "If the doses are oral, give the model a depot, as ka= does. For another compartment's contents, write "
            "the model with pk.ode and return that state. If CMT does not say what was sampled, set it to 0 on the "
            'samples, or read the data with ignore="CMT" if every dose goes into compartment 1.'
        )
        refuse_rows(data, samples, problem, ModelError)


def _refuse_dose_columns_on_arrival(model: str, data: Data, trace: Snapshot) -> None:
    """The row after a dose's arrival is seldom a dose, so a column that describes doses means nothing there."""
    jaxpr = trace.traced.jaxpr
    marked = [equation.invars[0] for equation in jaxpr.eqns if equation.params.get("name") == ON_ARRIVAL]
    dose_headers = {HEADERS[role][0] for role in _DOSE_ROLES} | {
        spelling(header) for role, header in data.roles.items() if role in _DOSE_ROLES
    }
    for column, var in trace.column_variables.items():
        if trace.columns[column] and marked and among(marked, dependents(jaxpr, [var])):
            on_samples = np.asarray(data.column(column.name))[data.rows.evid == 0]
            if spelling(column.name) in dose_headers or (len(on_samples) and not on_samples.any()):
                raise ModelError(
                    f"{model}() computes f=, rate= or duration= from {column.name}, which describes the dose rows. A "
                    "lagged or ADDL dose takes these from the row after its arrival, as in NONMEM. To take them from "
                    "the dose's own row, write f=bql.pk.at_dose(...)."
                )
