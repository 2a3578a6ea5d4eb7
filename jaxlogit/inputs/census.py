"""The classes of a y that comes in parts, as from several processes or a stream. No part need have them all."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxlogit.inputs.features import listing
from jaxlogit.inputs.frames import declared_levels
from jaxlogit.inputs.labels import Labels, require_few_classes, require_two_classes

NO_WEIGHT = "sample_weight is 0 for every row. Give a positive weight to rows of at least two classes."


@dataclass
class Census:
    totals: Counter[Hashable] = field(default_factory=Counter)
    order: list[Any] | None = None  # that `classes=`, a categorical or the columns of y give; of several, the longest
    forms: set[str] = field(default_factory=set)
    n_rows: int = 0

    def add(self, part: Labels, order: list[Any] | None, n_rows: int) -> None:
        self.totals.update(dict(zip(part.classes.tolist(), part.totals.tolist(), strict=True)))
        form = "tables" if part.targets.ndim == 2 else "fractions" if part.targets.dtype.kind == "f" else "labels"
        self.forms.add(form)
        order = part.classes.tolist() if order is None and form == "tables" else order
        if order is not None and order != self.order:
            shorter, longer = sorted([order, self.order or []], key=len)
            common = [
                [label for label in one if label in other] for one, other in ((shorter, longer), (longer, shorter))
            ]
            if common[0] != common[1] and form != "tables":
                raise ValueError(
                    "The parts of y have their categories in different orders. Give the order in classes=."
                )
            self.order = longer
        self.n_rows += n_rows
        if "tables" in self.forms and (len(self.forms) > 1 or len(self.totals) != len(part.classes)):
            raise ValueError("Some parts of y are tables of probabilities, and others are not, or have other columns.")

    def labels(self) -> Labels:
        """Without any rows."""
        if not any(self.totals.values()):
            raise ValueError(NO_WEIGHT)
        if "fractions" in self.forms and len(self.totals) > 2:
            raise ValueError(f"y holds fractions, but also whole numbers other than 0 and 1: {listing(self.totals)}.")
        try:
            is_ordered = self.order is not None and set(self.order) >= set(self.totals)
            names = [name for name in self.order or () if name in self.totals] if is_ordered else sorted(self.totals)  # type: ignore[type-var]
        except TypeError as error:
            raise ValueError(
                f"y mixes labels of several types: {listing(self.totals)}. Convert them to one."
            ) from error
        classes = np.array(names, object if isinstance(names[0], str) else None)
        labels = Labels(np.zeros(0, np.int32), classes, np.array([self.totals[name] for name in names], np.float64))
        require_few_classes(int(np.count_nonzero(labels.totals)), self.n_rows)
        require_two_classes(labels, weighted=False)
        return labels

    def targets(self, part: Labels, classes: np.ndarray) -> np.ndarray:
        """The part's, for those classes and in one dtype for all parts."""
        index_of = {label: at for at, label in enumerate(classes.tolist())}
        if unknown := [label for label in part.classes.tolist() if label not in index_of]:
            raise ValueError(f"y has {listing(unknown)}, which is not among the classes {listing(classes)}.")
        recode = np.array([index_of[label] for label in part.classes.tolist()] or [0], np.int32)
        if part.targets.ndim == 2:
            return part.targets[:, np.argsort(recode)]
        targets = part.targets if part.targets.dtype.kind == "f" else recode[part.targets]
        return targets.astype(np.float64 if "fractions" in self.forms else np.int32, copy=False)


def declared_order(y: Any, part: Labels, is_given: bool) -> list[Any] | None:
    return part.classes.tolist() if is_given else declared_levels(y)
