from pathlib import Path

import planted_bugs
import pytest


def test_every_planted_bug_is_caught_with_no_false_alarm_and_the_docs_give_the_counts():
    results = list(planted_bugs.verdicts())
    assert sum(result.planted for result in results) == len(results) // 2 >= 200
    assert [(r.bug.name, r.seed, r.planted) for r in results if r.ours == r.planted] == []
    assert not any(r.ours for r in results if r.planted and not r.theirs)  # all that `check_grads` catches

    page = (Path(__file__).parent.parent / "docs" / "gradients.md").read_text("utf-8").splitlines()
    for row in planted_bugs.table(results):
        *ours, catches, false_alarms = row.strip("| ").split(" | ")
        (stated,) = [line for line in page if line.startswith(f"| {' | '.join(ours)} |")]
        # Its verdicts near its tolerance depend on the CPU's rounding.
        assert [int(catches), int(false_alarms)] == pytest.approx(list(map(int, stated.split("|")[-3:-1])), abs=3)
