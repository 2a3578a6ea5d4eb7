"""The fields of each result. A change to what this module stores needs a new version of the format."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.diagnostics.cone import Cone
from jaxlogit.estimation.reference import Likelihood
from jaxlogit.estimation.terms import InPlace, Terms
from jaxlogit.extras import require
from jaxlogit.fitting.perceptron import Perceptron
from jaxlogit.fitting.result import Fit
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import Features
from jaxlogit.inputs.labels import Labels
from jaxlogit.inputs.penalty import read_regularization
from jaxlogit.inputs.reading import with_loss
from jaxlogit.losses import LINKS, Loss, conditional_parts, ordinal_parts
from jaxlogit.model import Params
from jaxlogit.optim.converge import Minimum
from jaxlogit.optim.loop import History
from jaxlogit.row_loss import RowLoss
from jaxlogit.selection.per_label import PerLabel
from jaxlogit.selection.results import CrossValidation, Path
from jaxlogit.stats.bootstrap_result import Bootstrap
from jaxlogit.stats.inference.checks import Performance, RowIndex
from jaxlogit.stats.inference.covariance import Covariance
from jaxlogit.stats.inference.estimates import Estimates
from jaxlogit.stats.inference.measures import Measures
from jaxlogit.stats.inference.optimum import Optimum
from jaxlogit.stats.inference.results import Anova, Derived, Effects, OddsRatios, Prediction, Test
from jaxlogit.stats.inference.table import Table
from jaxlogit.stats.influence import Influence
from jaxlogit.stats.laplace import Posterior
from jaxlogit.stats.permutation import PermutationTest
from jaxlogit.stats.resamples import Scheme
from jaxlogit.status import Status
from jaxlogit.storage.schemas import BY_CLASS, Fields, Schema, Target, as_declared, register
from jaxlogit.storage.values import Unstorable, can_write
from jaxlogit.verify.report import Entry, GradientReport

_OF_PATH = "alphas", "coef", "intercept", "cost", "steps", "status"
_OF_EVERY_POINT = "classes", "feature_names", "has_offset", "l1_ratio", "n_rows"
_OF_MODEL = "link", "uninformative_strata"
_OF_BOOTSTRAP = "fit", "estimate", "coef", "intercept", "status", "method", "level"
_OF_TABLE = "fit", "terms", "classes", "reference", "estimate", "std_err", "method", "level", "firth", "weight_kind"


def _picked(source: Any, names: tuple[str, ...]) -> Fields:
    return {name: source[name] if isinstance(source, dict) else getattr(source, name) for name in names}


def _of_path(path: Path, _: Target) -> Fields:
    by_point = {name: [getattr(fit, name) for fit in path._details] for name in ("aliased", "separating")}
    return (
        _picked(path, _OF_PATH)
        | _picked(path._details[0], _OF_EVERY_POINT + _OF_MODEL)
        | by_point
        | {"thresholds": path.thresholds}
    )


def _to_path(fields: Fields) -> Path:
    blank: Fields = dict.fromkeys(("steps", "status", "cost", "alpha", "history"))  # `Path` fills in each point's
    blank |= {name: fields.get(name) for name in _OF_MODEL}
    details = tuple(
        Fit(Params(None, None), **blank, **_picked(fields, _OF_EVERY_POINT), aliased=aliased, separating=separating)
        for aliased, separating in zip(fields["aliased"], fields["separating"], strict=True)
    )
    return Path(**_picked(fields, _OF_PATH), _details=details, thresholds=fields.get("thresholds"))


def _of_bootstrap(result: Bootstrap, target: Target) -> Fields:
    """Return the fields to store for a bootstrap.

    The rows' weights and clusters are training data. Without either, the seed alone repeats the resamples.
    """
    scheme, origins, draws = result._scheme, result._origins, None
    if scheme is not None and (target.rows or (scheme.weight is None and scheme.clusters is None)):
        draws = scheme._asdict() | {"origins": origins}
    extras = {"acceleration": result._acceleration, "n_clusters": result._n_clusters, "draws": draws}
    return _picked(result, _OF_BOOTSTRAP) | extras


def _to_bootstrap(fields: Fields) -> Bootstrap:
    draws = fields["draws"]
    return Bootstrap(
        **_picked(fields, _OF_BOOTSTRAP),
        _acceleration=fields["acceleration"],
        _scheme=draws and Scheme(**_picked({"counts_clusters": False} | draws, Scheme._fields)),
        _origins=draws["origins"] if draws else np.zeros(0, np.intp),
        _n_clusters=fields["n_clusters"],
    )


def _of_table(table: Table, target: Target) -> Fields:
    """Return the fields to store for a table.

    The optimum is `phi`, in a basis of well-scaled terms that `to_raw` and `from_raw` relate to the columns.
    The `plain` basis only standardises them. Under separation, `separating` spans the directions that run away.
    """
    optimum, plain = table._optimum, table._plain
    return _picked(table, _OF_TABLE) | {
        "encoder": table._encoder,
        "lower": table.lower,
        "upper": table.upper,
        "ratio_p_values": table._ratio_p_values,
        "measures": table._measures._asdict(),
        "covariance": table._covariance._asdict(),
        "positions": table._positions,
        "fit_intercept": plain.data.fit_intercept,
        "others": plain.others,
        "phi": optimum.phi,
        "basis": _picked(optimum.likelihood.terms, ("to_raw", "from_raw")),
        "plain_basis": _picked(plain.terms, ("to_raw", "from_raw")),
        "null": optimum.null,
        "pins": optimum.pins,
        "separating": optimum.cone and optimum.cone.span,
        "rows": _rows_of(table, target),
        "centre": optimum.centre,
        "origin": optimum.origin,
        "is_likelihood": plain.data.loss.is_likelihood,
        "totals": (table._observed or plain).data.labels.totals,
        "observed_basis": table._observed and _picked(table._observed.terms, ("to_raw", "from_raw")),
    }


def _rows_of(table: Table, target: Target) -> Fields | None:
    """Return a table's training data, or None if they are not to be kept. A pickle never takes them from a device."""
    plain, limiting = table._plain, table._optimum.likelihood
    is_on_devices = isinstance(plain.terms.matrix, InPlace)
    if target.is_file and target.rows:
        table._require_rows("rows=True")
        plain.data.peers.refuse("rows=True")
    if not target.rows or plain.terms.matrix is None or (is_on_devices and not target.is_file):
        return None
    terms, plain_terms = (own.terms.matrix[:] if is_on_devices else own.terms.matrix for own in (limiting, plain))
    (positions, n_rows, index), observed = table._row_index, table._observed
    index = None if index is None or (target.is_file and not can_write(np.asarray(index))) else np.asarray(index)
    return {
        "row_index": {"positions": positions, "n_rows": n_rows, "index": index},
        "strata": list(plain.data.loss.constants) if plain.data.loss.couples_rows else None,
        "observed": observed
        and {
            "terms": observed.terms.matrix[:],
            **_picked(observed.data, ("weight", "offset")),
            "targets": observed.data.labels.targets,
        },
        "terms": plain_terms if limiting.terms is plain.terms else terms,
        "plain_terms": plain_terms,
        "offset": limiting.data.offset,
        "plain_offset": plain.data.offset,
        "targets": plain.data.labels.targets,
        "totals": plain.data.labels.totals,
        "weight": plain.data.weight,
        "logs": table._optimum.logs,
        "is_float32": plain.data.tolerance > 1e-8,
    }


def _to_table(fields: Fields) -> Table:
    rows, nothing = fields["rows"] or {}, np.zeros(0)
    fit, totals = fields["fit"], fields.get("totals", rows.get("totals", nothing))
    labels = Labels(
        rows.get("targets", nothing),
        fit.classes if fit.thresholds is None else np.arange(2),
        rows.get("totals", totals),
    )
    shape = len(labels.targets), len(fields["terms"]) - fields["fit_intercept"]
    X = Features.unread(shape, np.dtype(np.float32 if rows.get("is_float32") else np.float64))
    penalty = read_regularization(X)
    data = Data(X, labels, rows.get("weight"), None, penalty, fields["fit_intercept"], None)
    data, observed = with_loss(data, fit.link), None
    if fit.uninformative_strata is not None:
        data = replace(data, loss=RowLoss(conditional_parts, tuple(rows.get("strata", ())), False, couples_rows=True))
    elif fit.thresholds is not None:
        data, own = replace(data, loss=RowLoss(ordinal_parts)), rows.get("observed", {})
        labels = Labels(own.get("targets", nothing), fit.classes, totals)
        X = Features.unread((len(labels.targets), len(fit.coef)), X.dtype)
        given = Data(X, labels, own.get("weight"), own.get("offset"), read_regularization(X), True, None)
        observed = Likelihood(
            Terms(own.get("terms"), **fields["observed_basis"]), given, np.arange(1, len(fit.classes))
        )
    elif fit.link is None and not fields.get("is_likelihood", True):
        data = replace(data, loss=RowLoss(_lost_loss, is_likelihood=False))
    row_index = RowIndex(**rows.get("row_index", {"positions": np.arange(shape[0]), "n_rows": shape[0]}))
    if row_index.index is not None:
        row_index = row_index._replace(index=require("pandas", "This table").Index(list(row_index.index)))
    limiting, plain = (
        Likelihood(
            Terms(rows.get(f"{prefix}terms"), **fields[f"{prefix}basis"]),
            replace(data, offset=rows.get(f"{prefix}offset")),
            fields["others"],
        )
        for prefix in ("", "plain_")
    )
    covariance = Covariance(**fields["covariance"])
    cone = None if fields["separating"] is None else Cone(nothing, fields["separating"], nothing, nothing)
    logs = rows.get("logs", nothing)
    table = Table(
        **_picked(fields, _OF_TABLE),
        _encoder=fields["encoder"],
        _optimum=Optimum(
            limiting,
            fields["phi"],
            logs,
            covariance.root,
            cone,
            fields["pins"],
            fields["null"],
            fields.get("centre"),
            fields.get("origin"),
        ),
        _covariance=covariance,
        _plain=plain,
        _positions=fields["positions"],
        _row_index=row_index,
        _observed=observed,
    )
    # These are cached properties, which would need the rows.
    vars(table).update(_ends=(fields["lower"], fields["upper"]), _ratio_p_values=fields["ratio_p_values"])
    if fields["measures"] is not None:
        vars(table).update(_measures=Measures(**fields["measures"]))
    return table


def _lost_loss(*_: Any) -> Any:
    raise ValueError("This needs the function that the table was fitted with, which is not stored. Fit it again.")


def _of_loss(loss: Loss, target: Target) -> Fields:
    if name := next((name for name, link in LINKS.items() if link == loss), None):
        return {"name": name}
    if target.is_file:
        raise Unstorable("A file cannot hold the functions of a Loss of your own. Save fit.params, or use pickle.")
    return vars(loss)


for _class in (
    *(Anova, Derived, OddsRatios, Performance, PerLabel, Posterior),
    *(Params, History, Fit, Perceptron, Minimum, CrossValidation, PermutationTest, Influence),
    *(Estimates, Effects, Test, Prediction, GradientReport, Entry),
):
    register(as_declared(_class))
register(Schema("Status", Status, lambda status, _: {"name": status.name}, lambda fields: Status[fields["name"]]))
register(Schema("Loss", Loss, _of_loss, lambda fields: LINKS[fields["name"]] if "name" in fields else Loss(**fields)))
register(Schema("Path", Path, _of_path, _to_path))
register(Schema("Bootstrap", Bootstrap, _of_bootstrap, _to_bootstrap))
register(Schema("Table", Table, _of_table, _to_table))

CLASSES = list(BY_CLASS)
