"""Writes marginaleffects_values.json. Run it from this folder, with `marginaleffects` and statsmodels installed."""

import json
from pathlib import Path

import marginaleffects as me
import pandas as pd
import statsmodels.formula.api as smf

if __name__ == "__main__":
    frame = pd.DataFrame(json.loads(Path("family_values.json").read_text())["infert"])
    frame = frame.astype({"age": float, "education": "category"}).assign(treated=1 * (frame.induced > 0))
    model = smf.logit("case ~ treated * age + I(age ** 2) + education + spontaneous", frame).fit(disp=False, tol=1e-14)
    found = {
        "at": me.avg_predictions(model, variables={"age": [25.0, 40.0]}, by="age"),
        "by": me.avg_predictions(model, by="education"),
        "difference": me.avg_comparisons(model, variables="treated", by="education"),
        "two_ages": me.avg_comparisons(model, variables={"age": [25.0, 40.0]}),
        "ratio": me.avg_comparisons(model, variables="treated", comparison="lnratioavg"),
        "odds_ratio": me.avg_comparisons(model, variables="treated", comparison="lnoravg"),
        "slope": me.avg_slopes(model, variables="age"),
    }
    columns = {name: [table[column].to_list() for column in ("estimate", "std_error")] for name, table in found.items()}
    Path("marginaleffects_values.json").write_text(json.dumps(columns, indent=1) + "\n")
