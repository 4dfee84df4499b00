"""A replay changes torch as the program did: by the patches that are in effect, and the registrations that ran."""

import importlib
import sys
import types
from functools import partial

import pytest
import torch

from reprokit.capture import patches
from reprokit.capture.source.definitions import Definitions
from reprokit.capture.source.patching import original_of, patch_statements
from reprokit.capture.source.project import Project
from reprokit.capture.source.registrations import carry_registrations
from reprokit.minify.private_values import drop_private_values
from reprokit.model.case import Case, Source
from reprokit.protocol import redaction
from reprokit.recorder import pristine

HEAD = """
import os, sys, torch
from torch import planted
def ask(answer):
    return answer
def patched():
    return "patched"
"""
PATCHES = {
    "name": "planted.table['op'] = patched",
    "lambda": "planted.table['op'] = lambda: 'patched'",
    "call": "planted.table['op'] = ask(patched)",
    "registration": "planted.register_lowering('op')(patched)",
    "update": "planted._tables.table.update({'op': patched})",
    "pattern": "planted.register_pattern('op')(patched)",
}
IN_TABLES = {name: patch for name, patch in PATCHES.items() if name != "pattern"}
# Each runs the patch if `runs` is true.
PLACES = {
    "if": "on = {runs}\nif on:\n    {patch}\n{call}",
    "else": "on = {runs}\nif not on:\n    pass\nelse:\n    {patch}\n{call}",
    "elif": "mode = 'ab'[{runs}]\nif mode in ('a', 'c'):\n    pass\nelif mode.startswith('b'):\n    {patch}\n{call}",
    "arguments": "if len(sys.argv) > 99 and sys.argv[99] == 'x' or {runs}:\n    {patch}\n{call}",
    "environment": "if (os.environ.get('UNSET', 'A').lower() == 'a') == {runs}:\n    {patch}\n{call}",
    "release of torch": "if hasattr(torch.library, 'custom_op') == {runs} and torch.__version__ >= '2.1':\n"
    "    {patch}\n{call}",
    "imported module": "if (__name__ == '__main__') != {runs}:\n    {patch}\n{call}",
    "running function": "on = not {runs}\ndef main(on):\n    if on:\n        {patch}\n    {call}\nmain({runs})",
    "beside the call": "if ask({runs}):\n    {patch}\n    {call}\nelse:\n    {call}",
    "called function": "def setup():\n    if ('UNSET' in os.environ) != {runs}:\n        {patch}\nsetup()\n{call}",
    "two calls deep": "def install():\n    {patch}\ndef setup():\n    if {runs}:\n        install()\nsetup()\n{call}",
    "recursion": "def setup(n):\n    if n:\n        setup(n - 1)\n    elif {runs}:\n        {patch}\nsetup(2)\n{call}",
    "its argument": "on = not {runs}\ndef setup(on):\n    if on:\n        {patch}\nsetup({runs})\n{call}",
    "loop": "for on in [{runs}, False]:\n    if on:\n        {patch}\n{call}",
    "after an import": "try:\n    import {present}\nexcept ImportError:\n    pass\nelse:\n    {patch}\n{call}",
    "for want of an import": "try:\n    from {missing} import dumps\nexcept ImportError:\n    {patch}\n{call}",
    "by a function it left": "if ask({runs}):\n    def left(): pass\n    {patch}\nelse:\n    def left(): pass\n{call}",
}
# Here the source does not tell.
DOUBTFUL = {
    "call": "if ask({runs}):\n    {patch}\n{call}",
    "flag set since": "on = {runs}\nif on:\n    {patch}\non = not on\n{call}",
    "flag set by a function": "on = {runs}\ndef flip():\n    global on\n    on = not on\nif on:\n    {patch}\nflip()\n{call}",
    "argument removed": "args = ['x'] * (not {runs})\nif 'x' in args:\n    args.remove('x')\nelse:\n    {patch}\n{call}",
    "attribute set since": "if hasattr(planted, 'mark') != {runs}:\n    {patch}\nplanted.mark = 1\n{call}",
    "variable set since": "if bool(os.getenv('UNSET')) != {runs}:\n    {patch}\nos.environ['UNSET'] = '1'\n{call}\n"
    "del os.environ['UNSET']",
    "after an error": "try:\n    1 / {runs}\n    {patch}\nexcept ZeroDivisionError:\n    pass\n{call}",
}
IN_EFFECT = {
    "method": "class Engine:\n    def start(self):\n        {patch}\nif {runs}:\n    Engine().start()\n{call}",
    "with block": "import contextlib\n@contextlib.contextmanager\ndef faster():\n    old = planted.table['op']\n"
    "    {patch}\n    yield\n    planted.table['op'] = old\nwith faster():\n    if {runs}:\n        {call}\n"
    "if not {runs}:\n    {call}",
    "callback": "def on_start():\n    {patch}\nfor hook in [on_start] * {runs}:\n    hook()\n{call}",
    "thread": "import threading\ndef work():\n    {patch}\nif {runs}:\n    t = threading.Thread(target=work)\n"
    "    t.start(); t.join()\n{call}",
}


# Like most of torch's lowerings, it cannot be imported by a name.
original = types.FunctionType((lambda: "original").__code__, {"__name__": "torch.planted"})


class Trial:
    """Runs a program that may patch `torch.planted`, and then what a replay would carry of it."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.notes = folder, monkeypatch, []
        self.planted = types.ModuleType("torch.planted")
        self.registry = {}  # which cannot be read from outside, as the dispatcher cannot
        self.planted.register_lowering = lambda name: partial(self.register, self.planted.table, name)
        self.planted.register_fake = self.planted.register_pattern = lambda name: partial(
            self.register, self.registry, name
        )
        self.planted.compile_here, self.planted._tables = self.capture, self.planted
        monkeypatch.setattr(torch, "planted", self.planted, raising=False)
        for name in ("torch.planted", "torch.planted._tables"):
            monkeypatch.setitem(sys.modules, name, self.planted)

    def register(self, table, name, function):
        table[name] = function
        return function

    def watch(self):
        """Take `torch.planted` for all of torch."""
        self.monkeypatch.setattr(pristine, "sys", types.SimpleNamespace(modules={"torch.planted": self.planted}))
        for name, value in {"places": {}, "is_watched": True, "PACKAGES_WITH_TABLES": ("torch.planted",)}.items():
            self.monkeypatch.setattr(pristine, name, value)
        for module in (pristine, patches):
            self.monkeypatch.setattr(module, "OPERATOR_TABLES", ("torch.planted.table",))
        self.patches = patches.Patches(self.project)

    def capture(self):
        self.patches.look()
        self.definitions = Definitions(self.project, self.project.live_scopes(), sys.argv)
        self.definitions.original_of = partial(original_of, self.patches.in_effect)
        carry_registrations(self.definitions, self.notes.append)
        patching = patch_statements(self.definitions, self.patches.in_effect, self.notes.append)
        self.definitions.statements += patching
        self.live = self.lowered()

    def lowered(self):
        return (self.planted.table | self.registry).get("op", lambda: "removed")()

    def run(self, place, patch="", runs=True):
        present, missing = ("json", "not_installed") if runs else ("not_installed", "json")
        given = {"runs": runs, "present": present, "missing": missing}
        (self.folder / "job.py").write_text(HEAD + place.format(patch=patch, call="planted.compile_here()", **given))
        self.project, self.planted.table = Project(), {"op": original}
        self.watch()
        self.monkeypatch.syspath_prepend(self.folder)
        try:
            importlib.import_module("job")
        finally:
            sys.modules.pop("job", None)
        self.planted.table, self.registry = {"op": original}, {}
        exec("\n".join(statement.text for statement in self.definitions.statements), {"torch": torch})
        return self.live, self.lowered()


@pytest.fixture
def trial(tmp_path, monkeypatch):
    return Trial(tmp_path, monkeypatch)


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_patch_travels_if_it_ran(trial, place, patch, runs):
    assert trial.run(place, patch, runs) == ("patched" if runs else "original",) * 2
    assert trial.notes == []


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("patch", IN_TABLES.values(), ids=IN_TABLES)
@pytest.mark.parametrize("place", [*DOUBTFUL.values(), *IN_EFFECT.values()], ids=[*DOUBTFUL, *IN_EFFECT])
def test_a_patch_travels_where_the_source_does_not_tell(trial, place, patch, runs):
    assert trial.run(place, patch, runs) == ("patched" if runs else "original",) * 2
    assert trial.notes == []


@pytest.mark.parametrize(
    "patching",
    [
        "mock.patch.dict(planted.table, op=patched)",
        "mock.patch.dict(planted.table, op=mock.Mock(return_value='patched'))",
        "mock.patch.dict(planted.table, op=mock.Mock(side_effect=patched))",
        "mock.patch.dict(planted.table, op=functools.partial(ask, 'patched'))",
        "mock.patch.object(planted, 'table', dict(op=patched))",
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_a_mock_travels_while_it_lasts(trial, patching, inside):
    place = "import functools\nfrom unittest import mock\nwith {patch}:\n    " + (
        "{call}" if inside else "pass\n{call}"
    )
    assert trial.run(place, patching) == ("patched" if inside else "original",) * 2


def test_a_patch_that_cannot_be_copied_is_named(trial):
    assert trial.run("{patch}\n{call}", "planted.table['op'] = eval('lambda: 1')") == (1, "original")
    assert trial.notes == ["the patch of torch.planted.table['op'] cannot be copied"]


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("place", DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_doubtful_registration_stays_behind_with_a_note(trial, place, runs):
    assert trial.run(place, PATCHES["pattern"], runs)[1] == "original"
    [note] = trial.notes
    line = (trial.folder / "job.py").read_text().splitlines().index(f"    {PATCHES['pattern']}") + 1
    assert f"job.py:{line} " in note and "leave it out" in note


def test_a_doubtful_part_of_an_op_travels_with_a_note(trial):
    once = "done = False\nif not done:\n    planted.register_fake('op')(patched)\n    done = True\n{call}"
    assert trial.run(once) == ("patched", "patched")
    [note] = trial.notes
    assert "include it" in note


SPELLINGS = {
    "setattr": "setattr(planted, 'table', {'op': patched})",
    "setattr of any name": "for name in ['table']: setattr(planted, name, {'op': patched})",
    "annotated": "planted.table['op']: object = patched",
    "update with a name": "mine = {'op': patched}; planted._tables.table.update(mine)",
    "update with keywords": "planted._tables.table.update(op=patched)",
    "update unpacked": "planted._tables.table.update({**{'op': patched}})",
    "merged in place": "planted.table |= {'op': patched}",
    "alias": "table = planted.table; table['op'] = patched",
    "imported table": "from torch.planted import table as t; t['op'] = patched",
    "imported table merged": "from torch.planted._tables import table as t; t |= {'op': patched}",
    "alias merged": "table = planted._tables.table; table |= {'op': patched}",
}
REMOVALS = {
    "del": "del planted.table['op']",
    "pop": "planted._tables.table.pop('op')",
    "pop that keeps it": "old = planted._tables.table.pop('op', None)",
    "loop": "for op in ['op']: planted._tables.table.pop(op)",
}


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("patch", [*SPELLINGS.values(), *REMOVALS.values()], ids=[*SPELLINGS, *REMOVALS])
def test_a_patch_travels_however_it_is_spelled(trial, patch, runs):
    changed = "removed" if patch in REMOVALS.values() else "patched"
    assert trial.run(PLACES["if"], patch, runs) == (changed if runs else "original",) * 2
    assert trial.notes == []


@pytest.mark.parametrize("edit", [".append(patched)", ".extend([patched])", ".insert(0, patched)", " += [patched]"])
def test_an_addition_to_a_list_of_torchs_travels(trial, edit):
    trial.planted.passes = []
    trial.run("{patch}\n{call}", f"planted._tables.passes{edit}")
    assert [added() for added in trial.planted.passes] == ["patched"] * 2  # by the program, and by the replay


def test_a_merge_in_a_loop_travels(trial):
    loop = "from torch.planted._tables import table\nfor op in ['op']:\n    table |= {{op: patched}}\n{call}"
    assert trial.run(loop) == ("patched", "patched")


@pytest.mark.parametrize(("key", "result"), [("op", "removed"), ("never there", "original")])
@pytest.mark.parametrize(
    "place", ["if {key} in planted.table:\n    {removal}", "try:\n    {removal}\nexcept KeyError:\n    pass"]
)
@pytest.mark.parametrize("removal", ["del planted.table[{key}]", "planted._tables.table.pop({key})"])
def test_a_guarded_removal_travels_without_its_guard(trial, removal, place, key, result):
    program = place.format(key=repr(key), removal=removal.format(key=repr(key)))
    assert trial.run(program + "\n{call}") == (result, result)
    assert trial.notes == []


def test_a_removal_that_was_undone_changes_nothing(trial):
    assert trial.run("{patch}\nplanted.table['op'] = old\n{call}", REMOVALS["pop that keeps it"]) == ("original",) * 2


@pytest.mark.parametrize(
    "statement",
    [
        "x = torch.ones(1); torch.add(x, x, out=x)",
        "y = torch.ops.aten.add(torch.ones(1), 1)",
        "mine = {'op': 1}; mine.update(op=2); del mine['op']",
        "from torch._dynamo.utils import __name__ as text; text += '!'",
        "total = torch._C._get_cudnn_enabled(); total += 1",
        "model = torch.nn.ReLU(); setattr(model, 'inplace', True)",
        "import torch._dynamo.config as settings; setattr(settings, 'verbose', settings.verbose)",
    ],
)
def test_a_statement_that_leaves_torch_as_it_is_stays_behind(trial, statement):
    trial.run("{patch}\n{call}", statement)
    assert trial.definitions.statements == []


def test_a_replay_does_not_clear_torchs_caches_again(trial):
    cleared = []
    trial.planted._cache = types.SimpleNamespace(clear=lambda: cleared.append("cache"))
    trial.run("planted._cache.clear()\n{call}")
    assert cleared == ["cache"]


UNDONE = {
    "in a row": "old = planted.table['op']\n{patch}\nplanted.table['op'] = old\n{call}",
    "from a copy": "old = dict(planted._tables.table)\n{patch}\nplanted._tables.table.update(old)\n{call}",
    "by functions": "old = planted.table['op']\ndef on():\n    {patch}\ndef off():\n    planted.table['op'] = old\n"
    "on()\noff()\n{call}",
}


@pytest.mark.parametrize("patch", IN_TABLES.values(), ids=IN_TABLES)
@pytest.mark.parametrize("place", UNDONE.values(), ids=UNDONE)
def test_a_patch_that_was_undone_stays_behind(trial, place, patch):
    assert trial.run(place, patch) == ("original", "original")


def test_a_patch_that_another_wraps_travels(trial):
    wrapped = (
        "{patch}\ndef loud(f):\n    return lambda: f().upper()\nplanted.table['op'] = loud(planted.table['op'])\n{call}"
    )
    assert trial.run(wrapped, PATCHES["name"]) == ("PATCHED", "PATCHED")


def test_a_function_of_torchs_travels_by_the_statement_that_fetched_it(trial):
    wrapper = "n, inner = 2, planted.table.get('op')\ndef twice(): return inner() * n\n{patch}\n{call}"
    assert trial.run(wrapper, "planted.table['op'] = twice") == ("originaloriginal",) * 2


LOADERS = {
    "by a helper": "def install():\n    {patch}\ndef load(path):\n    install()\n    return planted.read(path)\n",
    "by itself": "def load(path):\n    {patch}\n    return planted.read(path)\n",
}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_a_patch_travels_without_the_loader_that_made_it(trial, loader, patch):
    reads = []
    trial.planted.read = reads.append
    assert trial.run(loader + "model = load('weights')\n{call}", patch) == ("patched", "patched")
    assert (reads, trial.notes) == (["weights"], [])


@pytest.mark.parametrize(
    ("body", "live", "reason"),
    [
        ("if on:\n        install(patched)", "patched", "not known whether"),
        ("if on:\n        return\n    install(patched)", "original", "not known whether"),
        ("install(on and patched)", "patched", "cannot be copied"),
    ],
)
@pytest.mark.parametrize("is_a_patch", [False, True])
def test_what_depends_on_a_loaders_argument(trial, body, live, reason, is_a_patch):
    program = f"def install(f):\n    {{patch}}\ndef load(on):\n    {body}\nmodel = load(True)\n{{call}}"
    if is_a_patch:
        assert (trial.run(program, "planted.table['op'] = f"), trial.notes) == ((live, live), [])
    else:
        assert trial.run(program, "planted.register_pattern('op')(f)") == (live, "original")
        [note] = trial.notes
        assert reason in note


def test_a_patch_that_returns_the_original_travels_whole(trial):
    program = "def install():\n    old = planted.table['op']\n    {patch}\n    return old\nundo = install()\n{call}"
    assert trial.run(program, "planted.table['op'] = lambda: old().upper()") == ("ORIGINAL", "ORIGINAL")


def test_another_librarys_registration_in_a_loader_stays_behind(trial):
    program = "import codecs\ndef load():\n    codecs.register_error('mine', ask)\n    return 1\nn = load()\n{call}"
    trial.run(program)
    assert (trial.definitions.statements, trial.notes) == ([], [])


@pytest.mark.parametrize("use", ["import patches\npatches.apply()", "from patches import apply as go\ngo()"])
def test_a_patch_by_another_module_of_the_users_travels(trial, use):
    (trial.folder / "patches.py").write_text(f"{HEAD}def apply():\n    {PATCHES['name']}")
    try:
        assert trial.run(use + "\n{call}") == ("patched", "patched")
    finally:
        del sys.modules["patches"]


@pytest.mark.parametrize(
    "reading",
    [
        "def mode(): return sys.argv[-1]",
        "from sys import argv\ndef mode(): return argv[2]",
        "import argparse\ndef mode():\n    parser = argparse.ArgumentParser()\n    parser.add_argument('--mode')\n"
        "    return parser.parse_args().mode",
        "def mode(): return os.environ['MY_MODE']",
        "def mode(): return os.getenv('MY_MODE', 'exact')",
        "from os import environ\ndef mode(): return 'fast' if 'MY_MODE' in environ else 'exact'",
    ],
)
def test_carried_code_reads_the_programs_arguments_and_variables(trial, monkeypatch, reading):
    monkeypatch.setattr(sys, "argv", ["job.py", "--mode", "fast"])
    monkeypatch.setenv("MY_MODE", "fast")
    leave = "\nsys.argv = ['worker']\ndel os.environ['MY_MODE']"
    assert trial.run(reading + "\n{patch}\n{call}" + leave, "planted.table['op'] = mode") == ("fast", "fast")


def test_private_arguments_and_variables_can_be_taken_out(trial, monkeypatch):
    given = ["/home/ann/job.py", "--data", "/home/ann/x", "--token", "abc", "--api-key=abc", "--lr=0.1", "-n", "-2"]
    monkeypatch.setattr(sys, "argv", given)
    for name, value in {"MY_PASSWORD": "abc", "MY_DATA": "/home/ann", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    reading = "def f(): return os.getenv('MY_PASSWORD') and os.getenv('MY_DATA') and os.getenv('RANK') and sys.argv"
    trial.run(reading + "\n{patch}\n{call}", "planted.table['op'] = f")
    monkeypatch.setattr(redaction, "_learnt", redaction.values_of({}, given[1:]))
    case = Case(Source((), "pass"), ((),), setup=tuple(trial.definitions.statements))
    while edit := next(drop_private_values(case, None), None):
        case = edit.build()
    carried = "\n".join(statement.text for statement in case.setup)
    assert repr(["job.py", "--data", "...", "--token", "...", "--api-key=...", "--lr=...", "-n", "..."]) in carried
    assert "/home" not in carried and "abc" not in carried and "environ['RANK']" not in carried


def test_a_replay_gets_every_argument_as_it_was(trial, monkeypatch):
    given = ["job.py", "--max-new-tokens", "20", "--tokenizer=gpt2", "--token", "20", "--tokens=abc"]
    monkeypatch.setattr(sys, "argv", given)
    assert trial.run("def f(): return sys.argv\n{patch}\n{call}", "planted.table['op'] = f")[1] == given


ALTERNATIVES = {
    "if": "if ask({runs}):\n    def f(): return True\nelse:\n    def f(): return False\n{patch}\n{call}",
    "redefined later": "def f(): return {runs}\n{patch}\n{call}\ndef f(): return None",
    "class": "if ask({runs}):\n    class C:\n        def m(self): return True\nelse:\n    class C:\n"
    "        def m(self): return False\ndef f(): return C().m()\n{patch}\n{call}",
    "object": "import itertools as i\nif {runs}:\n    r = i.repeat(True)\nelse:\n    r = i.repeat(False)\n"
    "def f(): return next(r)\n{patch}\n{call}",
    "import": "try:\n    from {present} import dumps\nexcept ImportError:\n    def dumps(x): return ''\n"
    "def f(): return bool(dumps(1))\n{patch}\n{call}",
}


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("place", ALTERNATIVES.values(), ids=ALTERNATIVES)
def test_a_name_means_the_definition_that_ran(trial, place, runs):
    assert trial.run(place, "planted.table['op'] = f", runs) == (runs, runs)


@pytest.mark.parametrize("condition", ["spy", "spy.flag", "spy[0]", "spy > 1", "len(spy)", "spy.get()", "1 in spy"])
def test_a_condition_runs_none_of_the_users_code_again(trial, condition):
    spy = (
        "class Spy:\n    def get(self, *args):\n        planted.asked += 1\n        return False\n"
        "    __bool__ = __getitem__ = __gt__ = __len__ = __contains__ = get\n    flag = property(get)\n"
        f"spy = Spy()\nif {condition}:\n    {{patch}}\n{{call}}"
    )
    trial.planted.asked = 0
    assert trial.run(spy, PATCHES["pattern"]) == ("original", "original")
    assert trial.planted.asked == 1


def test_a_patch_that_takes_the_name_of_what_it_replaces_travels(trial, monkeypatch):
    monkeypatch.setattr(trial.planted, "op", original, raising=False)
    named = "patched.__module__, patched.__name__ = 'torch.planted', 'op'\nplanted.op = patched\n{call}\n"
    trial.run(named + "planted.op = planted.table['op']")
    assert trial.planted.op() == "patched"
