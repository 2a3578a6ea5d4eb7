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


def moves_a_score(problem: Problem, theta: Buffer, step: Buffer) -> Buffer:
    """Tell whether that step from theta would move any row's score by more than the promise allows."""
    both = namespace(theta).stack([theta, step], axis=1).reshape(len(theta), -1)
    return _count_moves(problem, problem.params(both)) > np.float32(0)


@summed
def _count_moves(problem: Problem, both: Params) -> Array:
    def count(rows: Rows) -> Array:
        s, moves = scores(both, rows.X).T.reshape(2, -1, len(rows.y))
        s = s if rows.offset is None else s + rows.offset.reshape(len(rows.y), -1).T.astype(s.dtype)
        if len(s) > 1:  # only scores relative to the others count
            s, moves = s - s.mean(axis=0, keepdims=True), moves - moves.mean(axis=0, keepdims=True)
        is_far = jnp.abs(moves) > jnp.maximum(SCORE_TOLERANCE, _RELATIVE_TOLERANCE * jnp.abs(s))
        return jnp.sum(jnp.where(is_far, rows.weights(s.dtype)[None], 0))

    return problem.total(count, jnp.zeros((), problem.dtype))
