"""Pictures of fits. Each function draws on `ax=` or a new figure, and returns the `Axes`. It needs the `plot` extra."""

from jaxlogit.extras import require

require("matplotlib", __name__)

from jaxlogit.plot.boundary import decision_boundary  # noqa: E402
from jaxlogit.plot.effects import effect  # noqa: E402
from jaxlogit.plot.histories import convergence  # noqa: E402
from jaxlogit.plot.paths import cross_validation, path  # noqa: E402
from jaxlogit.plot.ratios import odds_ratios  # noqa: E402
from jaxlogit.plot.reliability import calibration  # noqa: E402

__all__ = ["calibration", "convergence", "cross_validation", "decision_boundary", "effect", "odds_ratios", "path"]
