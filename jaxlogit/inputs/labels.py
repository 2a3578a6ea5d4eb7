"""y as callers hold it, turned into the targets that the cost takes, in one piece or from several."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.costs import ROW_SUM_TOLERANCE
from jaxlogit.design import Buffer
from jaxlogit.inputs.arrays import (
    MOST_PARAMETERS,
    MOST_SPARE_CLASSES,
    holds_numbers,
    is_numeric,
    read_count,
    read_floats,
    to_numpy,
)
from jaxlogit.inputs.features import listing
from jaxlogit.inputs.frames import declared_levels, read_frame
from jaxlogit.threads import CHUNK_ENTRIES, chunks, map_chunks
from jaxlogit.tracing import is_traced

_MANY_CLASSES = 50  # past this, a label that most rows have to themselves is taken for an identifier
NO_WEIGHT = "sample_weight is 0 for every row. Give a positive weight to rows of at least two classes."


class Labels(NamedTuple):
    targets: np.ndarray  # class indices (n,), the event's share (n,), or class probabilities (n, K)
    classes: np.ndarray
    totals: Buffer  # the weight of each class

    @property
    def score_shape(self) -> tuple[int, ...]:
        return () if len(self.classes) == 2 else (len(self.classes),)

    def shares(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return those rows' share in each class: (rows, K)."""
        targets = self.targets[rows]
        if not self.score_shape:
            return np.column_stack([1.0 - targets, targets])
        return targets if targets.ndim == 2 else (targets[:, None] == np.arange(len(self.classes))).astype(np.float64)

    def likeliest(self) -> np.ndarray:
        """Return the index of each row's class, or of the class with its largest share."""
        return self.targets.argmax(axis=1) if self.targets.ndim == 2 else np.rint(self.targets).astype(np.intp)

    def reweighted(self, weight: np.ndarray) -> "Labels":
        if self.targets.dtype.kind != "f":
            return self._replace(totals=np.bincount(self.targets, weight, len(self.classes))[: len(self.classes)])
        return self._replace(totals=weight @ self.shares(np.arange(len(weight))))


def read_ids(ids: Any, name: str, n_rows: int) -> np.ndarray:
    """Read a label of any type for each row, and return its rank among the distinct labels."""
    return read_distinct(ids, name, n_rows)[1]


def read_distinct(ids: Any, name: str, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct labels in order, and each row's rank among them."""
    values = to_numpy(ids, name)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"{name} has shape {values.shape}, but X has {n_rows} rows. Give one label for each row.")
    found, ranks = _factorize(_without_missing(values.reshape(-1), name), name)
    return found, ranks.astype(np.intp)


def read_labels(
    y: Any, n_rows: int, weight: np.ndarray | None, classes: Any, n_classes: Any, is_part: bool = False
) -> Labels:
    """Check y and convert it to `Labels`. If `is_part`, these are only some rows, with any number of classes."""
    given = _given_classes(classes, n_classes, np.inf if is_part else n_rows)
    values = y if is_traced(y) else to_numpy(y, "y")
    if values.ndim not in (1, 2) or len(values) != n_rows:
        raise ValueError(f"y has shape {values.shape}, but X has {n_rows} rows. Give one label for each row.")
    if values.ndim == 2 and values.shape[1] != 1:
        _require_known_columns(values.shape[1], given, named=classes is not None)
    if is_traced(y):  # its values cannot tell how many classes there are
        declared = np.arange(max(values.size // n_rows, 2)) if given is None else given
        return Labels(np.zeros(n_rows, np.int8), declared, np.ones(len(declared)))
    if values.ndim == 2 and values.shape[1] != 1:
        labels = _from_probabilities(y, values, weight, given, named=classes is not None)
    else:
        values = _without_missing(values.reshape(-1))
        order = declared_levels(y)
        if order is None and _are_fractions(values, given):
            labels = _from_fractions(values, weight, given)
        else:
            labels = _from_classes(values, weight, given, order, is_part)
    if not is_part:
        require_two_classes(labels, weighted=weight is not None)
    return labels


def require_two_classes(labels: Labels, weighted: bool) -> None:
    if np.count_nonzero(labels.totals) < 2:
        where = " among the rows with a positive sample_weight" * weighted
        only = listing(labels.classes[labels.totals > 0])
        raise ValueError(f"y has only one class{where}: {only}. A fit needs rows of at least two.")


def require_ordered(y: Any, labels: Labels, is_given: bool) -> None:
    """Refuse levels of an ordinal outcome whose order is in doubt, or that have no rows."""
    classes, declared = labels.classes.tolist(), None if is_given else declared_levels(y)
    if empty := [*labels.classes[labels.totals == 0], *(level for level in declared or () if level not in classes)]:
        raise ValueError(
            f"No row has the level {listing(empty)}, so its thresholds cannot be estimated. "
            "List the other levels in classes=."
        )
    is_sorted_text = isinstance(classes[0], str) and len(classes) > 2 and classes == sorted(classes)
    is_declared = declared is not None and getattr(getattr(y, "dtype", None), "ordered", True)
    if is_sorted_text and labels.targets.ndim == 1 and not (is_given or is_declared):
        raise ValueError(
            f"ordinal=True needs the order of the levels {listing(classes)}. "
            "List them in classes= from the lowest to the highest, or make y an ordered categorical."
        )


def require_few_classes(n_classes: int, n_rows: int) -> None:
    if n_classes > max(_MANY_CLASSES, n_rows / 2):
        raise ValueError(
            f"y has {n_classes:,} different labels in {n_rows:,} rows, so it looks like an identifier "
            "or a measurement. Pass the column that holds the classes."
        )


def _given_classes(classes: Any, n_classes: Any, n_rows: float) -> np.ndarray | None:
    if classes is None and n_classes is None:
        return None
    given = None if classes is None else to_numpy(classes, "classes")
    count = read_count(n_classes, "n_classes", 2) if given is None else given.size
    if count > (most := min(max(MOST_SPARE_CLASSES, n_rows), MOST_PARAMETERS)):
        raise ValueError(f"{count:,} classes were given, and the limit here is {most:,}. List only those in y.")
    if given is None:
        return np.arange(count)
    if given.ndim != 1 or len(given) < 2 or len(set(given.tolist())) != len(given):
        raise ValueError(f"classes must list two or more different labels in order, but is {classes!r}.")
    if n_classes is not None and n_classes != len(given):
        raise ValueError(f"classes lists {len(given)} labels, but n_classes is {n_classes}. Give one of the two.")
    return given


def _without_missing(values: np.ndarray, name: str = "y") -> np.ndarray:
    if values.dtype == object:
        distinct = np.fromiter(set(values.tolist()), object)
        missing = is_missing(values) if is_missing(distinct).any() else np.False_
        if not missing.any() and holds_numbers(distinct) and (numbers := np.array(values.tolist())).dtype != object:
            return _without_missing(numbers, name)
    else:
        missing = ~np.isfinite(values) if values.dtype.kind in "fVMm" else np.False_
    if missing.any():
        row = missing.argmax()
        raise ValueError(f"{name} has a missing or infinite label ({values[row]}) in row {row}. Drop such rows.")
    return values


def is_missing(objects: np.ndarray) -> np.ndarray:
    return np.equal(objects, np.array(None)) | (objects != objects)


def _are_fractions(values: np.ndarray, given: np.ndarray | None) -> bool:
    if not is_numeric(values.dtype) or values.dtype.kind in "biu" or (values == np.floor(values)).all():
        return False
    return given is None or not np.isin(values, given).all()


def _from_fractions(values: np.ndarray, weight: np.ndarray | None, given: np.ndarray | None) -> Labels:
    if (outside := (values < 0) | (values > 1)).any():
        raise ValueError(
            f"y is continuous, and has {values[outside.argmax()]} in row {outside.argmax()}, outside [0, 1]. "
            "Give class labels or fractions; if these values are the classes, list them in classes=."
        )
    if given is not None and len(given) != 2:
        raise ValueError(f"y holds fractions, which stand for two classes, not {len(given)}.")
    values = values.astype(np.float64, copy=False)
    totals = np.array([_weighted_total(share, weight) for share in (1 - values, values)])
    return Labels(values, np.arange(2) if given is None else given, totals)


def _require_known_columns(n_columns: int, given: np.ndarray | None, named: bool) -> None:
    if n_columns == 2 and not named:
        raise ValueError(
            "y has two columns, and conventions differ on which is the event. Pass the event's column alone, "
            "or list the two classes in classes=, with the event last. For two separate labels, pass multilabel=True."
        )
    if given is not None and len(given) != n_columns:
        raise ValueError(f"y has {n_columns} columns, but {len(given)} classes were given.")


def _from_probabilities(
    y: Any, values: np.ndarray, weight: np.ndarray | None, given: np.ndarray | None, named: bool
) -> Labels:
    n_columns, names = values.shape[1], list(frame.names) if (frame := read_frame(y, "y")) else []
    values = read_floats(values, "y", values.shape, non_negative=True)
    if named and given is not None and set(names) == set(given.tolist()):
        values = values[:, [names.index(name) for name in given.tolist()]]
    sums = values.sum(axis=1)
    if (off := np.abs(sums - 1) > ROW_SUM_TOLERANCE).any():
        raise ValueError(
            f"y's rows must be class probabilities, but row {off.argmax()} adds up to {sums[off.argmax()]:g}. "
            + "If each column is a label of its own, pass multilabel=True. " * bool(np.isin(values, (0, 1)).all())
            + "For counts, divide each row by its sum and pass the sums as sample_weight."
        )
    values = values / sums[:, None]
    classes = given if given is not None else np.array(names) if names else np.arange(n_columns)
    return Labels(values[:, 1] if n_columns == 2 else values, classes, _weighted_total(values, weight))


def _from_classes(
    values: np.ndarray, weight: np.ndarray | None, given: np.ndarray | None, order: list[Any] | None, is_part: bool
) -> Labels:
    found, codes = _factorize(values)
    totals = _class_totals(codes, weight, len(found))
    present = np.flatnonzero(totals)  # a class whose rows all have zero weight has been dropped with them
    if not is_part:
        require_few_classes(len(present), len(values))
    if given is None and order is not None:
        rank = {label: at for at, label in enumerate(order)}
        present = np.array(sorted(present, key=lambda code: rank[found[code]]), np.intp)
    classes = found[present] if given is None else given
    index_of = {label: at for at, label in enumerate(classes.tolist())}
    recode = np.array([index_of.get(label, -1) for label in found.tolist()], np.int32)
    if (unknown := (recode < 0) & (totals > 0)).any():
        row = unknown[codes].argmax()
        raise ValueError(
            f"y has {listing(values[[row]])} in row {row}, which is not among the classes {listing(classes)}."
        )
    recode = np.maximum(recode, 0)
    if not np.array_equal(recode, np.arange(len(found))):
        codes = recode[codes]
    return Labels(codes, classes, np.bincount(recode, totals, len(classes))[: len(classes)])


def _weighted_total(shares: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
    return shares.sum(axis=0) if weight is None else weight @ shares


def _class_totals(codes: np.ndarray, weight: np.ndarray | None, n_classes: int) -> np.ndarray:
    if n_classes == 2 and weight is None:
        events = np.count_nonzero(codes)
        return np.array([len(codes) - events, events])
    return np.bincount(codes, weight, n_classes)


def _factorize(values: np.ndarray, name: str = "y") -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct labels, and each row's index among them.

    Sorting the rows is avoided, as it can take longer than the fit.
    """
    if values.dtype == object:
        rows = values.tolist()
        try:
            index_of = {label: at for at, label in enumerate(sorted(set(rows)))}
        except TypeError as error:
            kinds = listing(sorted({type(label).__name__ for label in rows}))
            raise ValueError(f"{name} mixes labels of the types {kinds}. Convert them to one type.") from error
        return np.array(list(index_of), object), np.fromiter(map(index_of.__getitem__, rows), np.int32, len(rows))
    if values.dtype.kind in "biuf" and (quick := _factorize_numbers(values)):
        return quick
    if is_numeric(values.dtype) and values.dtype.kind not in "biuf":
        values = values.astype(np.float32)
    found = np.unique(values)
    return found, np.searchsorted(found, values).astype(np.int32)


def _factorize_numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Factorize two distinct numbers, or whole ones in a short range, without sorting. Return None for others.

    The rows are read in chunks that stay in the cache.
    """
    parts = chunks(0, len(values), CHUNK_ENTRIES)
    ends = np.array(map_chunks(lambda rows: (values[rows].min(), values[rows].max()), parts), values.dtype)
    low, high, is_high = ends.min(), ends.max(), np.empty(len(values), bool)

    def count_either(rows: slice) -> Any:
        return np.count_nonzero(np.equal(values[rows], high, out=is_high[rows])) + np.count_nonzero(values[rows] == low)

    if low != high and sum(map_chunks(count_either, parts)) == len(values):
        return np.array([low, high]), is_high.view(np.int8)
    if values.dtype.kind not in "iu" or not 0 <= low <= high < len(values):
        return None
    is_found = np.bincount(values.astype(np.intp, copy=False)) > 0
    return np.flatnonzero(is_found).astype(values.dtype), (np.cumsum(is_found, dtype=np.int32) - 1)[values]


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
        """Return the classes and totals of all the parts, as `Labels` without any rows."""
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
        """Return the part's targets, recoded for `classes` and in one dtype for all parts."""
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
