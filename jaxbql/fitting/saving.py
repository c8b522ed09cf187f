"""Saved fits: versioned JSON. A new format needs a migration from the last, and a stored example in the tests."""

import json
import re
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jaxbql.data import Data
from jaxbql.data.sources import Source
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.status import Flag, Problem, Status
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.likelihood.nearby import Nearby
from jaxbql.likelihood.prediction import Predicted
from jaxbql.modeling.model import Model
from jaxbql.modeling.scaled import Scaled
from jaxbql.quadrature import rules
from jaxbql.quadrature.refinement import error_tolerance

if TYPE_CHECKING:
    from jaxbql.fitting.outcome import Fit

FORMAT, VERSION = "jaxbql fit", 2
Json: TypeAlias = Any
_RULES = {rule.__name__: rule for rule in (rules.Laplace, rules.GaussHermite, rules.QuasiMonteCarlo, rules.FixedNodes)}
_SAME_PREDICTION, _SAME_SOLUTION = 1e-9, 1e-5  # relative, in closed form and from a solver
_SENTENCES_OF_FORMAT_1 = {
    Status.INTEGRAL_FAILED: r"An integral failed().*",
    Status.STOPPED_SHORT: r"The optimiser stopped short().*",
    Status.ROUGH_VALUE: r"The integration tolerance of (\S+) was not met.*",
    Status.UNIDENTIFIABLE: r"Unidentifiable from these data: (.*)\. Fix or remove.*",
    Status.ROUGH_SOLVER: r"The ODE solution is not accurate: a finer solve (.*)\. Name the times.*",
}


def _plain(value: object) -> Json:
    """Strict JSON values, with null for whatever is not finite."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def _declarations(fit: "Fit") -> Json:
    """All that defines the model but its function. Starting values do not."""
    parameters = {
        name: [p.lower, p.upper, p.init if p.fixed else None] for name, p in fit.likelihood.model.parameters.items()
    }
    study = fit.likelihood.study
    laws = [
        [dvid, law.logged, getattr(law.standard, "df", None)] if isinstance(law, Scaled) else [dvid, "Distribution"]
        for dvid, law in study.families.items()
    ]
    links = [[link.endpoints, getattr(link.pattern, "by", "Joint")] for link in study.snapshot.links]
    return _plain({"parameters": parameters, "laws": laws} | ({"correlations": links} if links else {}))


def _probe(fit: "Fit") -> np.ndarray:
    """Sums by subject at set random effects: of predictions, of scales, and of what else defines its laws.

    Unlike a digest of source or traced code, these recognise the model and its covariates in any later release.
    """
    study, subject = fit.likelihood.study, fit.data.rows.subject
    u = np.resize([0.5, -0.3, 0.2, -0.4, 0.1], (fit.data.n_subjects, fit.likelihood.engine.traits.d))
    predicted = Predicted(study, fit.x, u)
    parts = [predicted.value * study.scaled, predicted.scale * study.scaled]
    if not study.scaled.all():
        parts.append(predicted.log_terms(fit.likelihood.terms) * ~study.scaled)
    for series, values in predicted.correlations():
        parts += [(series.number >= 0) * each for each in (series.place, *values[subject].T)]
    return np.array([np.bincount(subject, np.where(np.isfinite(part), np.abs(part), 0)) for part in parts])


def dumps(fit: "Fit") -> bytes:
    rule = fit.likelihood.integration
    content = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"jaxbql {metadata.version('jaxbql')}",
        "model": {"name": fit.model.name, "declarations": _declarations(fit), "probe": _probe(fit)},
        "data": {"source": fit.data.source, "digest": fit.data.digest},
        "method": fit.method,
        "integration": {"rule": type(rule).__name__, "arguments": vars(rule)},
        "results": {
            "params": fit.estimates,
            "minus2ll": fit.minus2ll,
            "refined": fit.refined,
            "problems": [{"status": problem.status.name, "details": problem.details} for problem in fit.problems],
            "covariances": fit.covariances,
            "covariance": fit.covariance,
            "flags": fit.flags,
            "measured_error": fit.integration_error,
            "measured_se_error": fit.measured_se_error,
            "other_maxima": fit.other_maxima,
            "device": fit.device,
            "tolerance": fit.tolerance,
        },
        "modes": fit.modes,
    }
    return json.dumps(_plain(content), indent=1, allow_nan=False).encode()


def _from_format_1(results: Json) -> Json:
    """It held each problem as a sentence, and had no error of the standard errors, other maxima or tolerance."""
    problems = [
        {"status": status.name, "details": match[1]}
        for sentence in results["problems"]
        for status, pattern in _SENTENCES_OF_FORMAT_1.items()
        if (match := re.fullmatch(pattern, sentence, re.DOTALL))
    ]
    if len(problems) != len(results["problems"]):
        raise KeyError("problems")
    return results | {"problems": problems, "measured_se_error": None, "other_maxima": [], "tolerance": None}


def load(path: Path, model: Model, data: Source | Data, kind: "type[Fit]") -> "Fit":
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise KeyError("format")
        if content["version"] > VERSION:
            raise DataError(f"{path} was saved in format {content['version']} by a newer jaxbql. Upgrade to open it.")
        results = _from_format_1(content["results"]) if content["version"] == 1 else content["results"]
        rule = (
            None
            if results["refined"]
            else _RULES[content["integration"]["rule"]](**content["integration"]["arguments"])
        )
        minus2ll, error = (float(np.array(results[name], float)) for name in ("minus2ll", "measured_error"))
        members: Json = {name: results[name] for name in ("covariance", "measured_se_error", "device")} | {
            "estimates": results["params"],
            "problems": [Problem(Status[problem["status"]], problem["details"]) for problem in results["problems"]],
            "covariances": {name: np.array(matrix, float) for name, matrix in results["covariances"].items()},
            "other_maxima": [(value, params) for value, params in results["other_maxima"]],
            "flags": {name: Flag[flag.upper()] for name, flag in results["flags"].items()},
        }
        tolerance = results["tolerance"]
        method, saved, fitted, modes = (content[name] for name in ("method", "model", "data", "modes"))
        declarations, probe, digest = saved["declarations"], np.array(saved["probe"], float), fitted["digest"]
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as cause:
        raise DataError(
            f"{path} cannot be read as a saved fit ({cause!r}). Give a whole file that fit.save wrote."
        ) from None

    likelihood = Likelihood(model, data, method, rule)
    fit = kind(likelihood, minus2ll=minus2ll, tolerance=tolerance or error_tolerance(len(likelihood.scored)), **members)
    if fit.data.digest != digest:
        raise DataError(
            f"{path} is a fit to {fitted['source']}, whose records differ from these. Give the data that were "
            "fitted, read the same way."
        )
    if _declarations(fit) != declarations or list(model.parameters) != list(fit.estimates):
        raise ModelError(
            f"{path} is a fit of {saved['name']}(), whose parameters, bounds or laws differ from this model's. "
            "Give the model that was fitted."
        )
    differs = ~np.isclose(
        _probe(fit), probe, rtol=_SAME_SOLUTION if fit.likelihood.engine.traits.noisy else _SAME_PREDICTION, atol=0
    ).all(0)
    if differs.any():
        raise ModelError(
            f"{path} is a fit of another model or other covariates: the predictions for ID {fit.data.ids[differs][0]} "
            "differ from the saved ones. Give the model and data that were fitted."
        )
    fit.likelihood.nearby = Nearby(fit.x, error=error, value=-minus2ll / 2, tolerance=fit.tolerance)
    vars(fit)["modes"] = np.array(modes, float)
    return fit
