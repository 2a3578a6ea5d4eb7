"""What the experiments share: the command line, progress, tables, figures and the record in JSON."""

import argparse
import json
import platform
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxlogit as jl


class Report:
    def __init__(self, name: str, quick: bool, seed: int, folder: Path) -> None:
        self.name, self.quick, self.seed, self.folder = name, quick, seed, folder
        self.started, self.rng = time.perf_counter(), np.random.default_rng(seed)
        self.settings: dict[str, Any] = {"quick": quick, "seed": seed}
        self.results: dict[str, Any] = {}
        self.figures: dict[str, Figure] = {}

    def setting(self, name: str, full: Any, quick: Any = None) -> Any:
        return self.settings.setdefault(name, quick if self.quick and quick is not None else full)

    def stage(self, doing: str) -> None:
        print(f"[{time.perf_counter() - self.started:5.1f} s] {doing}", file=sys.stderr, flush=True)

    def table(self, name: str, columns: dict[str, Any]) -> None:
        self.results[name] = columns = {title: np.asarray(values).tolist() for title, values in columns.items()}
        cells = [
            [title, *(f"{x:.4g}" if isinstance(x, float) else str(x) for x in columns[title])] for title in columns
        ]
        padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
        print(f"\n{name}", *("  " + "  ".join(row) for row in zip(*padded, strict=True)), sep="\n", flush=True)

    def numbers(self, name: str, values: dict[str, Any]) -> None:
        self.results[name] = values = {title: float(value) for title, value in values.items()}
        print(f"\n{name}", *(f"  {title}: {value:.4g}" for title, value in values.items()), sep="\n", flush=True)

    def axes(self, name: str, rows: int, columns: int) -> np.ndarray:
        """Of a new figure, in a flat array."""
        self.figures[name] = Figure((5 * columns, 3.8 * rows), layout="constrained")
        return np.ravel(self.figures[name].subplots(rows, columns))

    def save(self) -> None:
        for name, figure in self.figures.items():
            figure.savefig(self.folder / f"{name}.png", dpi=90)
        versions = {name: version(name) for name in ("jax", "optax", "numpy", "scipy", "scikit-learn")}
        versions |= {"jaxlogit": jl.__version__, "python": platform.python_version()}
        record = {
            "settings": self.settings,
            "results": self.results,
            "versions": versions,
            "device": jax.devices()[0].device_kind,
            "seconds": time.perf_counter() - self.started,
        }
        record = json.loads(json.dumps(record), parse_constant=lambda _: None)  # JSON has no NaN or infinity
        (self.folder / f"{self.name}.json").write_text(json.dumps(record, indent=1) + "\n", "utf-8")
        self.stage(f"wrote {', '.join(f'{name}.png' for name in self.figures)} and {self.name}.json to {self.folder}")


def main(experiment: Callable[[Report], None], arguments: list[str] | None = None) -> None:
    name = experiment.__name__
    parser = argparse.ArgumentParser(f"python -m experiments.{name}", description=experiment.__doc__)
    parser.add_argument("--quick", action="store_true", help="a smaller run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the figures and the JSON")
    options = parser.parse_args(arguments)
    if not 0 <= options.seed < 2**31:
        parser.error("--seed must be from 0 to 2,147,483,647")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out cannot be used: {error}")
    experiment(report := Report(name, options.quick, options.seed, options.out))
    report.save()
