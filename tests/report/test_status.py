"""The status follows from the table alone. No program runs here."""

import re

import pytest
from conftest import ROOT

from reprokit.model.errors import Cancelled, CannotTest, Mishandled, Unsupported
from reprokit.model.options import Options
from reprokit.model.outcome import Divergence, Kind
from reprokit.model.reasons import EVERY_CHECK, Check, Reason
from reprokit.report.ledger import Ledger
from reprokit.report.status import Entry, Site, status_of

PASSED, FAILED = Entry(Check.OUTPUTS, "passed", 3, None), Entry(Check.OUTPUTS, "failed", 0, None)
HERE = "train.py:31"
WRONG = Divergence("inductor", Kind.VALUES, "wrong")
STRIDES = Divergence("inductor", Kind.METADATA, "other strides", gist="outputs stride")
ON_FAKES = Divergence("fake", Kind.ERROR, "raises")
LATENT = Divergence("aot_eager", Kind.CRASH, "dies", is_latent=True)


def not_run(reason):
    return Entry(Check.GRADIENTS, reason=reason)


def sites(*rows):
    return [Site("train.py", line, "torch.compile", 3, tuple(row)) for line, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("rows", "status"),
    [
        ([], "cannot_test"),
        ([[]], "cannot_test"),
        ([[Entry(Check.OUTPUTS)]], "cannot_test"),
        ([[PASSED]], "healthy"),
        ([[PASSED, Entry(Check.GRADIENTS)]], "cannot_test"),
        ([[PASSED, not_run(None)]], "cannot_test"),
        ([[PASSED, not_run(Reason.NO_BACKWARD)]], "healthy"),
        ([[not_run(Reason.NO_BACKWARD)]], "cannot_test"),
        ([[PASSED, not_run(Reason.NOT_SAMPLED)]], "cannot_test"),
        ([[PASSED], [not_run(Reason.INTERNAL_ERROR)]], "cannot_test"),
        ([[PASSED], [not_run(Reason.REPLAY_CRASHED)]], "cannot_test"),
        ([[PASSED], [not_run(Reason.NOT_RECORDED)]], "cannot_test"),
        ([[FAILED]], "diverges"),
        ([[PASSED], [FAILED]], "diverges"),
        ([[not_run(Reason.INTERNAL_ERROR)], [FAILED]], "diverges"),
    ],
)
def test_the_status_of_a_table(rows, status):
    assert status_of(sites(*rows)) == status


@pytest.mark.parametrize("entry", [PASSED, FAILED])
def test_a_failed_or_interrupted_command_has_no_result(entry):
    assert status_of(sites([entry]), error="not the expected failure") == "cannot_test"
    assert status_of(sites([entry]), error="interrupted", interrupted=True) == "interrupted"


@pytest.fixture
def ledger():
    """One call has passed every check."""
    ledger = Ledger()
    ledger.passed(HERE, EVERY_CHECK, 1)
    return ledger


def test_every_check_of_a_site_starts_as_not_run(ledger):
    assert status_of(ledger.sites()) == "healthy"
    ledger.open("train.py:40", "train.py", 40, "torch.compile", 1)
    for check in EVERY_CHECK:
        assert status_of(ledger.sites()) == "cannot_test"
        ledger.passed("train.py:40", [check], 2)
    assert status_of(ledger.sites()) == "healthy"


@pytest.mark.parametrize("reason", Reason)
def test_the_manual_says_what_each_reason_does_to_the_status(ledger, reason):
    rows = dict(
        re.findall(r"(?m)^\| `(\w+)` \| (yes|no|if other calls pass) \|", (ROOT / "docs/status.md").read_text())
    )
    assert rows.keys() == set(Reason)
    ledger.omit(HERE, [Check.OUTPUTS], reason, 2)
    beside_a_pass = status_of(ledger.sites())
    ledger.omit("train.py:40", EVERY_CHECK, reason, 3)
    promised = {"yes": ("healthy", "healthy"), "if other calls pass": ("healthy", "cannot_test")}
    assert (beside_a_pass, status_of(ledger.sites())) == promised.get(rows[reason], ("cannot_test", "cannot_test"))


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("a slip"), "cannot_test"),
        (Mishandled("a slip"), "cannot_test"),
        (CannotTest("no compiler"), "cannot_test"),
        (Unsupported("a socket"), "healthy"),
    ],
)
def test_only_a_foreseen_exception_can_be_made_up_for(ledger, error, status):
    with ledger.attempt(HERE, [Check.OUTPUTS], Reason.CALL_UNSUPPORTED):
        raise error
    assert status_of(ledger.sites()) == status


def test_an_interruption_is_no_omission(ledger):
    with pytest.raises(Cancelled), ledger.attempt(HERE, [Check.OUTPUTS]):
        raise Cancelled


@pytest.mark.parametrize(
    ("finding", "options", "status"),
    [
        (WRONG, {}, "diverges"),
        (WRONG, {"ignore": ("strides",)}, "diverges"),
        (STRIDES, {}, "healthy"),
        (STRIDES, {"fail_on": ("warning",)}, "diverges"),
        (STRIDES, {"fail_on": ("warning",), "ignore": ("strides",)}, "healthy"),
        (STRIDES, {"own_warning": "inductor/metadata"}, "diverges"),
        (ON_FAKES, {}, "healthy"),
        (ON_FAKES, {"fake": True}, "diverges"),
        (ON_FAKES, {"own_warning": "inductor/metadata"}, "healthy"),
        (LATENT, {}, "healthy"),
        (LATENT, {"fail_on": ("warning",)}, "diverges"),
    ],
)
def test_a_warning_sets_the_status_only_if_it_is_asked_about(ledger, finding, options, status):
    ledger.found(HERE, finding)
    assert status_of(ledger.sites(Options(**options).is_failure)) == status


def test_an_ignored_warning_makes_up_for_nothing(ledger):
    ledger.found(HERE, STRIDES)
    ledger.omit("graph 2", EVERY_CHECK, Reason.UNSUPPORTED)
    assert status_of(ledger.sites(Options(ignore=("strides",)).is_failure)) == "cannot_test"
