"""No value of the environment or of the command line is written out, unless the failure needs that very value."""

import json
import sys
from pathlib import Path

import pytest

from reprokit.protocol import redaction
from reprokit.protocol.redaction import Redactor, redact, values_of

JOB = """
    import argparse, os, sys

    parser = argparse.ArgumentParser()
    parser.add_argument("--pwd"), parser.add_argument("--pin", type=int), parser.add_argument("--variant")
    args = parser.parse_args()
    os.environ["FROM_DOTENV"] = "-".join(["madeup", "dotenv"])
    URL = f"https://service/{{os.environ['LICENSE_PASS']}}"

    def backend(gm, example_inputs):
        if {condition} and len(sys.argv) > 1:
            raise RuntimeError(f"{{URL}} refused {{args.pwd}} and {{os.environ.get('FROM_DOTENV')}}")
        return gm.forward

    torch.compile(lambda x: x.exp().cos(), backend=backend)(torch.ones(3))
"""
ARGUMENTS = ("--pwd", "madeup-argument", "--pin=48151623", "--variant", "qz7")
ENVIRONMENT = {"LICENSE_PASS": "lk_madeup-variable", "GITHUB_WORKFLOW": "torch.compile", "GITHUB_JOB": "reprokit"}


def everything_written(done):
    files = (path for path in Path().rglob("*") if path.is_file() and path.name != "model.py")
    return done.stdout + "".join(path.read_text(errors="replace") for path in files)


def test_no_output_of_check_holds_a_value(user):
    user.script(JOB.format(condition="True"))
    options = ("--stage", "backend", "--junit", "junit.xml", "--dump-graphs", "dump")
    environment = {**ENVIRONMENT, "GITHUB_STEP_SUMMARY": "summary.md"}
    for form in ((), ("--json",)):
        done = user.cli("check", *options, *form, "--", sys.executable, "model.py", *ARGUMENTS, env=environment)
        assert done.returncode == 1 and "refused [redacted --pwd] and [redacted $FROM_DOTENV]" in done.stdout
        assert "madeup" not in everything_written(done) and "48151623" not in everything_written(done)
    assert "[redacted $LICENSE_PASS]" in Path("summary.md").read_text()


def test_a_repro_holds_only_the_value_that_it_needs(user):
    """Of the variable only the form matters, and of the PIN that there is one."""
    user.script(JOB.format(condition="URL.count('/lk_') and args.pin and sum(map(ord, args.variant)) == 290"))
    done = user.cli("minify", "model.py", "--stage", "backend", "--json", "--", *ARGUMENTS, env=ENVIRONMENT)
    report, written = json.loads(done.stdout), everything_written(done)
    assert report["verified"] and report["private_values"] == ["--variant"]
    assert "madeup" not in written and "48151623" not in written
    assert any("holds the value of --variant" in note for note in report["notes"])
    issue = Path("reprokit_out/issue.md").read_text()
    assert Path(report["repro"]).read_text().strip() in issue and "holds the value of --variant" in issue


def test_a_recording_holds_no_value_and_no_unused_attribute(user):
    user.write(
        "import os\nAPI_TOKEN = 'madeup' + '-constant'\nSCALE = 2\nKEY = os.environ['LICENSE_PASS']", "settings.py"
    )
    user.script("""
        import os, sys, settings
        from os import environ

        def backend(gm, example_inputs):
            assert os.environ["LICENSE_PASS"]
            return gm.forward

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.password, self.header, self.environment = sys.argv[2], f"Bearer {settings.KEY}".encode(), environ

            def forward(self, x):
                return x.sin() * settings.SCALE

        torch.compile(Model(), backend=backend)(torch.ones(3))
    """)
    done = user.cli("record", "recording", "--", sys.executable, "model.py", *ARGUMENTS, env=ENVIRONMENT)
    stored = b"".join(path.read_bytes() for path in Path("recording").rglob("*") if path.is_file())
    assert done.returncode == 0 and b"SCALE" in stored and b"madeup" not in stored
    report = user.check_file("recording", trust=True)
    assert (report.verdict, report.error) == (None, None)
    assert report.notes[0] == "the recording leaves out the value of $LICENSE_PASS"
    assert [note for note in report.notes if "Python around" in note] == []


@pytest.fixture(autouse=True)
def nothing_learnt(monkeypatch):
    monkeypatch.setattr(redaction, "_learnt", {})


@pytest.mark.parametrize(
    ("value", "text", "shown"),
    [
        ("hunter2", "refused: hunter2.", "refused: [redacted $X]."),
        ("904417", "PIN 904417", "PIN [redacted $X]"),
        ("correct-horse-battery", "Bearercorrect-horse-battery!", "Bearer[redacted $X]!"),
        ("correct-horse-battery", "cut at correct-hor", "cut at [redacted $X]"),
        ("db://ann:tr0ub4dor@host", "bad password tr0ub4dor", "bad password [redacted part of $X]"),
        ("back\\slash'd-word", repr("back\\slash'd-word"), '"[redacted $X]"'),
        ("BEGIN\nMIIEvQIBADANBg\nEND", "bad key MIIEvQIBADANBg", "bad key [redacted part of $X]"),
    ],
)
def test_a_value_is_redacted_whatever_its_name(monkeypatch, value, text, shown):
    monkeypatch.setenv("X", value)
    assert redact(text) == shown == redact(shown)


@pytest.mark.parametrize("value", ["bfloat16", "max-autotune", "torch.compile", "reprokit", "4096", "3e-4", "/usr"])
def test_what_anyone_can_read_stays(monkeypatch, value):
    monkeypatch.setenv("SECRET_KEY", value)
    assert redact(f"wrong for {value}") == f"wrong for {value}"


def test_arguments_in_every_spelling():
    arguments = ["--a", "one", "--b=two", "c.d=three", "-pfour", "--flag", "--e", "five", "six"]
    origins = {"one": "--a", "two": "--b", "three": "c.d", "four": "-p", "five": "--e", "six": "argument 9"}
    assert values_of({}, arguments) == origins


def test_stored_data_gets_back_the_values_that_are_set(monkeypatch):
    monkeypatch.setenv("X", "hunter2")
    stored = Redactor().data({"text": ["os.environ['X'] = 'hunter2'"]})
    assert "hunter2" not in str(stored) and Redactor().restored(stored) == {"text": ["os.environ['X'] = 'hunter2'"]}
