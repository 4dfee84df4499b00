"""A repro's header, and the one definition of the same failure."""

import pytest

from reprokit.model.errors import CannotTest
from reprokit.model.header import REPRO_MARK, ReproHeader, header_of
from reprokit.model.outcome import Across, Divergence, Kind, same_failure


def test_a_header_is_read_back_whatever_the_script_says():
    header = ReproHeader('a "stage"', Kind.ERROR, "ValueError", attempts=4, outside_fake_mode=True)
    text = f'\ufeff{header.line()}\r\nprint("REPRODUCED: nan/values", "allow_fallback_kernels=False")'
    assert header_of(text, "repro.py") == header
    assert header_of("import torch", "model.py") is None


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("3: {}", "newer reprokit"),
        ("2", "damaged"),
        ('2: {"stage": "fake"}', "damaged"),
        ('2: {"stage": "fake", "kind": "error", "attempts": "many"}', "damaged"),
    ],
)
def test_a_bad_header_is_named(rest, message):
    with pytest.raises(CannotTest, match=message):
        header_of(REPRO_MARK + rest, "repro.py")


@pytest.mark.parametrize("predicate", ["mine.has_erf", "(lambda gm, args: True)", "make_large(limit=0.5)"])
def test_format_1_keeps_any_predicate(predicate):
    text = f"""{REPRO_MARK}1\n    if {predicate}(as_graph(Repro()), make_args()):\n print("REPRODUCED: predicate/values")"""
    assert header_of(text, "repro.py") == ReproHeader("predicate", Kind.VALUES, predicate=predicate)


def test_a_kind_is_its_string():
    assert (Kind.VALUES, f"{Kind.VALUES}", repr(Kind.VALUES)) == ("values", "values", "'values'")


@pytest.mark.parametrize(
    ("kind", "changes", "across_cases", "across_compilers"),
    [
        ("error", {"message": "other words", "call": 3}, True, True),
        ("error", {"gist": "other"}, False, True),
        ("error", {"frame": "other"}, False, True),
        ("error", {"exception": "KeyError"}, False, False),
        ("error", {"stage": "dynamo"}, False, False),
        ("crash", {"exception": "SIGABRT"}, True, True),
        ("crash", {"exception": "SIGFPE"}, False, True),
    ],
)
def test_the_same_failure(kind, changes, across_cases, across_compilers):
    facts = {"stage": "inductor", "kind": kind, "message": "", "exception": "SIGSEGV" if kind == "crash" else "OSError"}
    first, second = Divergence(**facts), Divergence(**facts | changes)
    assert (same_failure(first, second), same_failure(first, second, Across.COMPILERS)) == (
        across_cases,
        across_compilers,
    )
