"""Simulated studies for the benchmarks."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from harness import SCRATCH, SHARED
from outside import SD, oral1, oral2, varied

import jaxbql as bql
from jaxbql import Positive

TIMES = np.array([0.25, 0.5, 1, 2, 4, 6, 8, 12, 24, 36])
TIMES2 = np.array([0.25, 0.5, 1, 2, 4, 8, 12, 23.5, 72.5, 73, 74, 76, 80, 84, 96, 120, 144, 168])
TRUTH2 = (
    dict(cl=8, v=30, q=6, vp=80, ka=1.5, s=0.2) | {f"sd({n})": 0.3 for n in ("cl", "v", "q", "vp")} | {"sd(ka)": 0.4}
)


@bql.model(
    theta=dict(
        vmax=Positive(8), km=Positive(1.5), v=Positive(30), ka=Positive(1), add=Positive(0.1), prop=Positive(0.2)
    ),
    eta=bql.Diagonal(sd=dict(vmax=SD, v=SD, ka=SD)),
)
def saturable(theta, eta, subject):
    vmax, v, ka = varied(theta, eta, "vmax v ka").values()

    def rates(t, y):
        return dict(depot=-ka * y.depot, central=ka * y.depot - vmax * y.central / (theta.km * v + y.central))

    conc = bql.pk.ode(rates, subject, init=dict(depot=0, central=0)).central / v
    return bql.Normal(conc, add=theta.add, prop=theta.prop)


EIGHT = dict(cl=8, v=20, q=20, vp=40, q2=3, vp2=150, ka=1.5)


@bql.model(
    theta={name: Positive(1.3 * value) for name, value in EIGHT.items()} | dict(s=Positive(0.3)),
    eta=bql.Diagonal(sd=dict.fromkeys([*EIGHT, "s"], SD)),
)
def eight_effects(theta, eta, subject):
    conc = bql.pk.three_compartment(subject, **varied(theta, eta, " ".join(EIGHT)))
    return bql.LogNormal(conc, sd=theta.s * jnp.exp(eta.s))


@bql.model(
    theta={n: oral1.parameters[n] for n in oral1.theta} | dict(lag=Positive(0.2)),
    eta=bql.Diagonal(sd=dict(cl=SD, v=SD, lag=SD)),
)
def lagged(theta, eta, subject):
    conc = bql.pk.one_compartment(subject, ka=theta.ka, **varied(theta, eta, "cl v lag"))
    return bql.Normal(conc, add=theta.add, prop=theta.prop)


correlated = bql.model(
    theta={name: oral2.parameters[name] for name in oral2.theta},
    eta=bql.Block(sd=dict.fromkeys(("cl", "v", "q", "vp", "ka"), SD)),
)(oral2.function)

TRUTH = {
    oral1: bql.examples.TRUTH,
    oral2: TRUTH2,
    correlated: correlated.init | TRUTH2 | {name: 0.3 for name in correlated.init if name.startswith("corr")},
    saturable: dict(vmax=10, km=1, v=40, ka=1.2, add=0.05, prop=0.15) | {"sd(vmax)": 0.3, "sd(v)": 0.25, "sd(ka)": 0.5},
    eight_effects: eight_effects.init | EIGHT | dict(s=0.1),
    lagged: lagged.init | dict(cl=5, v=40, ka=1.2, add=0.05, prop=0.15, lag=0.4),
}


def simulated(model, subjects, times=TIMES, lloq=0.35, doses=(0,), seed=0, drift=0.0, **dosing):
    """`times` is one schedule, or a function from a subject's number to its own. Weight changes by `drift` an hour."""
    generator = np.random.default_rng([seed, 7])
    own = [np.append(doses, times(k) if callable(times) else times) for k in range(subjects)]
    sizes = list(map(len, own))
    frame = pd.DataFrame({"ID": np.repeat(np.arange(1, subjects + 1), sizes), "TIME": np.concatenate(own)})
    dose = frame.groupby("ID").cumcount() < len(doses)
    frame["TIME"] += ~dose * generator.uniform(-0.04, 0.04, len(frame)).round(3)
    frame["WT"] = np.repeat(generator.lognormal(np.log(70), 0.17, subjects).round(1), sizes) + drift * frame.TIME
    frame = frame.assign(**{name: dose * value for name, value in (dict(AMT=100) | dosing).items()})
    design = bql.read_data(frame.sort_values(["ID", "TIME"], kind="stable"), lloq=lloq)
    return bql.simulate(model, design, TRUTH[model], seed=seed)


def as_file(name, data):
    frame = data.to_frame()[["ID", "TIME", "AMT", "EVID", "DV", "WT", "CENS"]].fillna(0)
    frame.to_csv(SCRATCH / f"{name}.csv", index=False, float_format="%.6g")
    return SCRATCH / f"{name}.csv"


def workload(name):
    """A model and a file: the reference file if JAXBQL_SHARED has it, else one simulated to the same design."""
    kind, subjects = name.split("_")
    model = dict(oral1=oral1, oral2=oral2, saturable=saturable)[kind]
    if SHARED and (SHARED / "workloads" / f"{name}.csv").exists():
        return model, SHARED / "workloads" / f"{name}.csv"
    options = dict(times=TIMES2, lloq=0.15, doses=(0, 24, 48, 72)) if model is oral2 else {}
    return model, as_file(name, simulated(model, int(subjects), **options))


def untuned():
    """Designs by name, each a model and data."""
    pairs = np.random.default_rng(0)
    daily = dict(lloq=0.15, doses=(0, 24, 48, 72))
    yield "10 subjects", oral1, simulated(oral1, 10)
    yield (
        "Sparse: 500 subjects, 2 samples",
        oral1,
        simulated(oral1, 500, lambda _: pairs.choice(TIMES, 2, replace=False)),
    )
    yield "70% BQL", oral1, simulated(oral1, 200, lloq=1.45)
    yield "Weight varies in time", oral1, simulated(oral1, 100, drift=0.1)
    yield "Lag with a random effect", lagged, simulated(lagged, 100)
    yield "Infusions at steady state", oral1, simulated(oral1, 100, RATE=50, SS=1, II=24)
    yield (
        "The same with varying weight and two compartments",
        oral2,
        simulated(oral2, 100, lloq=0.3, drift=0.1, RATE=50, SS=1, II=24),
    )
    yield "60 doses", oral1, simulated(oral1, 100, np.append(TIMES[:7], 708 + TIMES[3:]), II=12, ADDL=59)
    yield "Full covariance of 5 effects", correlated, simulated(correlated, 200, TIMES2, **daily)
    yield "8 random effects", eight_effects, simulated(eight_effects, 100, TIMES2, **daily)
    yield "Michaelis-Menten ODE", saturable, simulated(saturable, 100)
