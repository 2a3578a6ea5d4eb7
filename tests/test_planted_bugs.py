from pathlib import Path

import planted_bugs


def test_every_planted_bug_is_caught_with_no_false_alarm_and_the_docs_give_the_counts():
    results = list(planted_bugs.verdicts())
    assert sum(result.planted for result in results) == len(results) // 2 >= 200
    assert [(r.bug.name, r.seed, r.planted) for r in results if r.ours == r.planted] == []
    page = (Path(__file__).parent.parent / "docs" / "gradients.md").read_text("utf-8")
    assert "\n".join(planted_bugs.table(results)) in page
