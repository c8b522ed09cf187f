"""$ESTIMATION: which objective function the run reports."""

from jaxbql.nonmem.stream import Stream, expanded

_METHODS = {
    **{"0": "FO", "ZERO": "FO", "1": "FOCE", "CONDITIONAL": "FOCE", "ITS": "ITS"},
    **dict.fromkeys(("IMP", "IMPORTANCE", "IMPMAP", "DIRECT"), "IMP"),
}
_SWITCHES = ("INTERACTION", "LAPLACIAN", "LAPLACE", "LIKELIHOOD", "-2LOGLIKELIHOOD", "-2LLIKELIHOOD", "CENTERING")
_CONSTANTS = ("LNTWOPI", "OLNTWOPI")


class Estimation:
    """The last step's, to which the options of earlier steps carry over."""

    def __init__(self, stream: Stream) -> None:
        method, self.file = "FO", None
        on: set[str] = set()
        for key, value, line in stream.options("ESTIMATION"):
            if expanded(key, ["METHOD"]):
                method = _METHODS.get(expanded(value.upper(), _METHODS) or "", value.upper())
            elif key == "FILE":
                self.file = value
            elif switch := expanded(key.removeprefix("NO"), (*_SWITCHES, *_CONSTANTS)):
                on = on - {switch[:3]} if key.startswith("NO") else on | {switch[:3]}
            if "CEN" in on:
                raise stream.error(
                    line, "CENTERING changes the model that is fitted, and cannot be converted. Remove it."
                )
        if (simulation := stream.all("SIMULATION")) and stream.all("ESTIMATION"):
            raise stream.error(
                simulation[0].line, "the run fits simulated values, which are not in its data file. Remove $SIMULATION."
            )
        self.flag = 1.0 if "LIK" in on else 2.0 if "-2L" in on else None  # F_FLAG, for every record
        self.interaction = "INT" in on or method == "IMP"
        if method in ("FOCE", "ITS") or (method == "FO" and "LAP" in on):
            self.name = "Laplace" if "LAP" in on else "FOCEI" if self.interaction else "FOCE"
        else:
            self.name = "FO with interaction" if method == "FO" and self.interaction else method
        self.at_modes = method in ("FO", "FOCE")  # the others' .phi files hold means, or modes that are not final
        self.comparable = self.name in ("FO", "FOCE", "FOCEI", "Laplace", "IMP") and not on & {"LNT", "OLN"}
