"""The answer to "bug or rounding?"."""

import pytest
import torch

HALF = """
x = torch.randn(64, 32).bfloat16()

def function(x):
    scaled = x * 3.3
    return (scaled.sin() + scaled * 0.7).exp()
"""
OWN_ASSERTION = HALF + "torch.testing.assert_close(torch.compile(function)(x), function(x), rtol=0, atol={atol})"


def test_an_assertion_that_fails_by_rounding_is_told_so_with_a_tolerance_that_works(user):
    report = user.check(OWN_ASSERTION.format(atol=0))
    answer = report.as_json()["rounding"]
    assert str(report).startswith("Rounding: the assertion at model.py, line 10 fails by rounding alone.")
    assert answer["nearer"] == "compiled" and 0 < answer["compiled_error"] < answer["eager_error"]
    assert (answer["starts_at"]["op"], answer["starts_at"]["line"]) == ("sin", 9)
    assert "dropped cast" in answer["starts_at"]["why"]
    (setting,) = answer["settings"]
    assert setting["line"] == "torch._inductor.config.emulate_precision_casts = True"
    plain = f"import torch._inductor.config\n{setting['line']}\ntorch.manual_seed(0){HALF}"
    plain += "print((torch.compile(function)(x).double() - function(x)).abs().max().item())"
    assert setting["difference"] == float(user.python("-c", plain).stdout)
    advice = answer["tolerance"]
    passing = OWN_ASSERTION.format(atol=advice["atol"]).replace("rtol=0", f"rtol={advice['rtol']}")
    assert user.check(passing).rounding is None
    torch.manual_seed(0)
    exec(HALF, names := {"torch": torch})
    right = names["function"](names["x"])
    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            right * (1 + 1.5 * advice["smallest_fault"]), right, rtol=advice["rtol"], atol=advice["atol"]
        )


def test_a_real_fault_behind_a_failing_assertion_stays_a_finding(user):
    source = OWN_ASSERTION.format(atol=0).replace(
        "(function)", "(function, backend=faults.on_op('sin', faults.off_by_one))"
    )
    report = user.check(source, explain=True)
    assert report.verdict.label == "faulty/values" and report.rounding.errors.exceeds_rounding
    assert (report.rounding.start.op, report.rounding.errors.nearer) == ("sin", "eager")
    assert not (report.rounding.failed_assertion or report.rounding.has_a_tolerance)


NEARLY = "nearly = faults.on_op('erf', lambda y, x: y * (1 + 2**-23))\nf = torch.compile(lambda x: x.erf(), backend=nearly)\n"


def test_an_assertion_is_not_excused_after_calls_that_were_not_compared(user):
    source = NEARLY + "x = torch.ones(3)\nfor _ in range(3000): y = f(x)\nassert torch.equal(y, x.erf())"
    assert "--every-call" in user.check(source, untestable=True).error


def test_an_assertion_about_something_else_is_not_taken_for_rounding(user):
    source = NEARLY + "f(torch.ones(3))\nassert not torch._dynamo.utils.counters['stats']"
    error = user.check(source, untestable=True).error
    assert "does not without the compiler" in error and "--every-call" not in error


def test_a_repro_made_with_fixed_tolerances_says_that_it_is_rounding(user):
    report = user.minify(NEARLY + "f(torch.randn(8))", rtol=0, atol=0, workaround=False)
    assert "That is rounding, not a bug." in report.reduction.text and "eager is off by" in report.reduction.text
    assert "**This is rounding, not a bug.**" in (user.folder / "out/issue.md").read_text()


def test_a_program_that_amplifies_rounding_is_judged_by_the_exact_comparisons(user):
    report = user.check("torch.compile(lambda x: (x.half().float() - x).abs().sum())(torch.randn(4096) * 100)")
    assert report.findings == [] and any("amplifies rounding" in note for note in report.notes)
