"""Opening the pickles of version 0.1.0, which hold each object's attributes under the name and module of its class."""

import pickle
import re
import sys
from collections import namedtuple
from contextlib import suppress
from dataclasses import is_dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from jaxlogit.storage import results
from jaxlogit.storage.schemas import BY_CLASS, Fields, restore, schema_of

# The private classes that those pickles name. Stand-ins take their place, so they are free to move, change and go.
_TUPLES = {
    "Cone": "impossible span walls inside",
    "Covariance": "kind root meat n_clusters",
    "Labels": "targets classes totals",
    "Likelihood": "terms data others whole",
    "Measures": "n_observations log_likelihood deviance null_deviance aic bic mcfadden_r2",
    "Optimum": "likelihood phi logs root cone pins null",
    "Peers": "are_several",
    "Regularization": "alpha l1_ratio factors lower upper",
    "Scheme": "weight clusters are_counts n_rows seed",
    "Terms": "matrix to_raw from_raw",
}
_OBJECTS = "Data", "Encoding", "Features", "InPlace"
# The modules that they name and that have gone, after their packages, with the classes in each.
_MODULES = {
    "fitting.data": "Data",
    "fitting.labels": "Labels",
    "fitting.regularization": "Regularization",
    "fitting.devices": "",
    "fitting.devices.peers": "Peers",
    "fitting.exact": "",
    "fitting.exact.cone": "Cone",
    "fitting.exact.in_place": "InPlace",
    "fitting.exact.likelihood": "Likelihood",
    "fitting.exact.terms": "Terms",
    "fitting.features": "",
    "fitting.features.table": "Features",
    "fitting.paths": "",
    "fitting.paths.results": "Path CrossValidation",
}


class _Attributes:
    @staticmethod
    def unread(shape: Any, dtype: Any) -> None:
        """Stand in for `Features.unread`: rows that lay on devices were pickled as a call of it."""


class Unpickler(pickle.Unpickler):
    """This Unpickler finds jaxlogit's classes by their names alone."""

    def find_class(self, module: str, name: str) -> Any:
        own = _stand_in(name) if module.partition(".")[0] == "jaxlogit" else None
        return own or super().find_class(module, name)


def _stand_in(name: str) -> Any:
    if name in _TUPLES:
        return namedtuple(name, _TUPLES[name])
    if name == "Features.unread":
        return _Attributes.unread
    if name in _OBJECTS:
        return _Attributes
    with suppress(KeyError):
        return schema_of(name).cls
    return None


def _fields(kind: str, old: Fields) -> Fields:
    """Convert an old object's attributes to the fields of version 1."""
    fields = {name.lstrip("_"): value for name, value in old.items()}
    if fields.get("encoder") is not None:
        fields["encoder"] = _formula(vars(fields["encoder"]), keeps_rows=kind == "Table")
    match kind:
        case "Path":
            shared = "classes", "feature_names", "has_offset", "l1_ratio", "n_rows"
            fields |= {name: getattr(fields["details"][0], name) for name in shared}
            fields |= {name: [getattr(fit, name) for fit in fields["details"]] for name in ("aliased", "separating")}
        case "Bootstrap":
            clusters = (scheme := fields["scheme"]).clusters
            fields["n_clusters"] = None if clusters is None else int(clusters.max()) + 1
            fields["draws"] = scheme._asdict() | {"origins": fields["origins"]}
        case "Effects":  # only a factor had differences, under names such as "town: b - a"
            fields["is_derivative"] = np.array(
                [not (": " in str(t) and " - " in str(t)) for t in fields["terms"]], bool
            )
        case "Table":
            fields |= _table(fields)
    return fields


def _table(old: Fields) -> Fields:
    optimum, plain, limiting = old["optimum"], old["plain"], old["optimum"].likelihood
    rows = {
        "targets": plain.data.labels.targets,
        "totals": plain.data.labels.totals,
        "weight": plain.data.weight,
        "logs": optimum.logs,
        "is_float32": plain.data.X.dtype.kind in "fV" and plain.data.X.dtype.itemsize <= 4,
    }
    fields = {
        "lower": old["ends"][0],
        "upper": old["ends"][1],
        "ratio_p_values": None,  # they were always Wald's
        "measures": old["measures"]._asdict() if "measures" in old else None,
        "covariance": old["covariance"]._asdict(),
        "fit_intercept": plain.data.fit_intercept,
        "others": plain.others,
        "phi": optimum.phi,
        "null": optimum.null,
        "pins": optimum.pins,
        "separating": optimum.cone and optimum.cone.span,
        "rows": rows,
    }
    for prefix, (terms, data, *_) in ("", limiting), ("plain_", plain):
        fields[f"{prefix}basis"] = {"to_raw": terms.to_raw, "from_raw": terms.from_raw}
        rows[f"{prefix}terms"] = terms.matrix if hasattr(terms.matrix, "dtype") else None  # it stayed on its devices
        rows[f"{prefix}offset"] = data.offset
    return fields


def _formula(old: Fields, keeps_rows: bool) -> Any:
    """Rebuild an old formula's Encoding. Its code is kept as written, so that it means what it meant to the fit."""
    spec, training = old["spec"], old["training"]
    factors = [factor for term in spec.formula for factor in term.factors if factor.eval_method.value != "literal"]
    variables, columns = {}, {}
    for name, column in training.items():
        is_categorical, kind, zone = column.dtype == "category", column.dtype.kind, getattr(column.dtype, "tz", None)
        plain = {"i": "int64", "u": "int64", "f": "float64", "O": "object"}.get(kind, str(column.dtype))
        variables[name] = {
            "dtype": f"datetime64[{column.dtype.unit}]" if zone else "category" if is_categorical else plain,
            "zone": zone,
            "categories": column.cat.categories.tolist() if is_categorical else None,
            "ordered": is_categorical and column.cat.ordered,
            "is_binary": kind in "iu" and bool(column.between(0, 1).all()),
        }
        column = column.dt.tz_convert(None) if zone else column
        columns[name] = (column.cat.codes if is_categorical else column).to_numpy()
    names, words = spec.column_names, set(re.findall(r"\w+", old["formula"]))
    fields = {
        "formula": old["formula"],
        "terms": [[factor.expr for factor in term.factors] for term in spec.formula],
        "code": {
            own.expr: own.expr
            if own.eval_method.value == "python"
            else None
            if own.expr in training
            else f"`{own.expr}`"
            for own in factors
        },
        "variables": variables,
        "context": {name: value for name, value in old["context"].items() if name in words - set(training)},
        "missing_context": [],
        "is_trusted": True,
        "fills_gaps": False,
        "state": dict.fromkeys((factor.expr for factor in factors), spec.transform_state),
        "levels": {
            name: list(own["categories"]) for name, (_, own) in spec.encoder_state.items() if "categories" in own
        },
        "groups": {str(term): [names[at] for at in own] for term, own in spec.term_indices.items() if term != "1"},
        "offset": old["offset"],
        "n_dropped": old["n_dropped"],
        "row_dependent": [],
        "training": {"n_rows": len(training), "columns": columns},
    }
    encoding, row_dependent = restore("Formula", 1, fields), []
    with suppress(ValueError):  # a term that cannot be evaluated here says so at prediction
        row_dependent = encoding.evaluator.row_dependent(encoding.training)
    return replace(encoding, row_dependent=row_dependent, training=encoding.training if keeps_rows else None)


def _adopt(result: Any, old: Fields) -> None:
    kind = BY_CLASS[type(result)].kind if type(result) in BY_CLASS else None
    vars(result).update(vars(restore(kind, 1, _fields(kind, old))) if kind else old)


# Only a pickle of version 0 sets a result's state, as later ones call `restore`. So `pickle.load` migrates too.
for _class in filter(is_dataclass, results.CLASSES):
    _class.__setstate__ = _adopt  # type: ignore[attr-defined]
for _name, _classes in _MODULES.items():
    _module = sys.modules[f"jaxlogit.{_name}"] = ModuleType(f"jaxlogit.{_name}")
    vars(_module).update({name: _stand_in(name) for name in _classes.split()}, __path__=[])
