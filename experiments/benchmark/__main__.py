"""Time jaxlogit beside its peers. Run nothing else meanwhile."""

import argparse
import warnings

from experiments.benchmark import batches, estimators, footprint, stream, tables
from experiments.benchmark.problems import PROBLEMS
from experiments.benchmark.race import race
from experiments.benchmark.solvers import SOLVERS

USUAL = ["small", "medium", "tall", "flights", "broad", "wide", "probe", "round", "fashion"]
USUAL += [name for name in PROBLEMS if name.endswith(("texts", "_lasso", "_path", "_cv")) and name != "huge_texts"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark", description=__doc__)
    parser.add_argument("problems", nargs="*", default=USUAL, help=f"any of: {', '.join(PROBLEMS)}")
    parser.add_argument("--peers", nargs="*", choices=SOLVERS, help="by default, all that suit the problem")
    parser.add_argument("--patience", type=float, default=60, help="seconds after which a peer gets no tighter try")
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead")
    parser.add_argument("--startup", action="store_true", help="time a new process's first small fit instead")
    parser.add_argument("--batches", action="store_true", help="time resampling, vmap and derivatives instead")
    parser.add_argument("--tables", action="store_true", help="time jl.infer and formulas instead")
    parser.add_argument("--estimators", action="store_true", help="time the scikit-learn estimators instead")
    parser.add_argument("--stream", type=float, metavar="GB", help="time jl.fit_stream on a file of that size instead")
    options = parser.parse_args()
    if unknown := set(options.problems) - set(PROBLEMS):
        parser.error(f"no such problem: {', '.join(unknown)}")
    if options.startup:
        print(footprint.startup())
    elif options.batches or options.tables or options.estimators:
        warnings.simplefilter("ignore")
        for line in (batches if options.batches else tables if options.tables else estimators).report():
            print(line, flush=True)
    elif options.stream:
        for line in stream.report(options.stream, options.patience):
            print(line, flush=True)
    elif options.memory:
        for name in options.problems:
            print(f"{name}: {footprint.memory(PROBLEMS[name]())}", flush=True)
    else:
        print("| problem | size | jaxlogit | first fit | peers, fastest first |")
        for name in options.problems:
            print(race(name, PROBLEMS[name](), options.peers, options.patience, new_process=True), flush=True)


main()
