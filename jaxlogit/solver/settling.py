"""Whether the rows' scores have settled. A rare column can leave some far off, at no visible cost."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.model import Params, scores
from jaxlogit.solver.passes import summed
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.tracing import namespace

SCORE_TOLERANCE = 0.01  # the promised distance of each score from the optimum's,
_RELATIVE_TOLERANCE = 1e-3  # or this much of its size
_MOST_FADING = 5.0  # the log of the most by which the audit lets a curvature fall


def moves_a_score(problem: Problem, theta: Buffer, step: Buffer, drift: Buffer | None = None) -> Buffer:
    """Tell whether that step from theta would move any row's score by more than the promise allows.

    `drift` is how far theta has come since the step's curvature was measured. A row whose score has drifted by d may
    have lost a factor of eᵈ of its curvature, and then has that much further to go.
    """
    parts = [theta, step] if drift is None else [theta, step, drift]
    stacked = namespace(theta).stack(parts, axis=1).reshape(len(theta), -1)
    return _count_moves(problem, problem.params(stacked), n_parts=len(parts)) > np.float32(0)


@summed
def _count_moves(problem: Problem, stacked: Params, *, n_parts: int) -> Array:
    def count(rows: Rows) -> Array:
        s, moves, *drift = scores(stacked, rows.X).T.reshape(n_parts, -1, len(rows.y))
        s = s if rows.offset is None else s + rows.offset.reshape(len(rows.y), -1).T.astype(s.dtype)
        if len(s) > 1:  # only scores relative to the others count
            s, moves = s - s.mean(axis=0, keepdims=True), moves - moves.mean(axis=0, keepdims=True)
        if drift:
            moves *= jnp.exp(jnp.minimum(jnp.abs(drift[0]), _MOST_FADING))
        is_far = jnp.abs(moves) > jnp.maximum(SCORE_TOLERANCE, _RELATIVE_TOLERANCE * jnp.abs(s))
        return jnp.sum(jnp.where(is_far, rows.weights(s.dtype)[None], 0))

    return problem.total(count, jnp.zeros((), problem.dtype))
