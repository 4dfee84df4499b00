"""Running a healthy case again, against a stand-in for the workers."""

from types import SimpleNamespace

import pytest

from reprokit.diagnose import ladder
from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.errors import Cancelled
from reprokit.model.graph import Graph
from reprokit.model.options import Options
from reprokit.model.outcome import Divergence, Kind, Outcome


def retried(monkeypatch, first_seconds, each_seconds, fails_at=None):
    """Returns the verdict, and the seconds that the retries took on a clock of the test's."""
    clock = SimpleNamespace(now=0.0, runs=0)
    monkeypatch.setattr(ladder, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(case, stage, eager, query):
        for _ in range(int(each_seconds * 4)):
            clock.now += 0.25
            if query.cancelled():
                raise Cancelled
        clock.runs += 1
        return Outcome.diverged(Divergence(stage, Kind.VALUES, "")) if clock.runs == fails_at else Outcome(stage, "ok")

    client = SimpleNamespace(options=Options(), run=run, cancelled=lambda: False)
    outcomes = (Outcome("eager", "ok"), Outcome("inductor", "ok", seconds=first_seconds))
    table = Classification(Case(Graph((), (), ()), ((),)), outcomes)
    return ladder.retry_if_healthy(client, table, 2).verdict, clock.now


@pytest.mark.parametrize(("first", "each", "spent"), [(30, 30, 0), (1, 30, 2.25), (0.5, 0.5, 2.25)])
def test_retries_end_with_their_time(monkeypatch, first, each, spent):
    assert retried(monkeypatch, first, each) == (None, spent)


def test_a_retry_finds_a_rare_failure(monkeypatch):
    assert retried(monkeypatch, 0.5, 0.5, fails_at=3)[0].label == "inductor/values"
