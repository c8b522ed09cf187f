"""A study's random effects as tables list them: by name, and then by occasion."""

import numpy as np

from jaxbql.likelihood.study import Study


class Effects:
    """Each attribute has an entry for every draw that a subject may have, in that order."""

    def __init__(self, study: Study) -> None:
        self.names: list[str] = []
        self.occasions: list[int | None] = []  # counted from 1; None for an effect of the whole subject
        self.entries: list[int] = []  # places in u
        first_rows, subject, corner = [], study.data.rows.subject, 0
        for block, count in zip(study.model.effects, study.occasions, strict=True):
            occasion = study.occasion[block.per] if block.per else 0 * subject
            first = np.full((count, study.data.n_subjects), -1)
            first[occasion[::-1], subject[::-1]] = np.arange(len(subject))[::-1]
            for place, name in enumerate(block.names):
                self.names += [name] * count
                self.occasions += range(1, count + 1) if block.per else [None]
                self.entries += range(corner + place, corner + count * len(block.names), len(block.names))
                first_rows += list(first)
            corner += count * len(block.names)
        self.first_rows = np.array(first_rows, int).reshape(-1, study.data.n_subjects).T  # (subjects, draws), or -1
        self.seen = self.first_rows >= 0  # whether the subject has that occasion
        self.labels = [f"{name}[{k}]" if k else name for name, k in zip(self.names, self.occasions, strict=True)]
        self._places = study.model.space.root_places(study.occasions)[self.entries]

    def root(self, x: np.ndarray) -> np.ndarray:
        """(..., draws, d): the matrix that turns u into the effects, at x (..., p)."""
        return np.concatenate([x, np.zeros((*x.shape[:-1], 1))], axis=-1)[..., self._places]
