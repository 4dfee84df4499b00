"""What --resume needs: the pinned case, and every answer so far. The reducer then retraces its steps for free."""

from __future__ import annotations

import hashlib
import json
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from reprokit.minify.edit import Answer, Trial
from reprokit.model.case import Case
from reprokit.model.classification import Classification, Diagnosis
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.model.outcome import EAGER, NO_SITE, Divergence, Kind, Outcome
from reprokit.pool.client import Client
from reprokit.protocol.codec import decode, encode
from reprokit.protocol.redaction import Redactor, redact_all
from reprokit.protocol.store import write_atomically

STATE_FORMAT = 2
_FREE_TO_CHANGE = ("jobs", "memory_limit", "rerun", "ignore")


class Journal:
    """Answers by key, one JSON line each."""

    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / "answers.jsonl", threading.Lock()
        self._trials: dict[str, Trial] = {}
        self.has_new_answers = False
        self._is_format_1 = (start := folder / "start.json").exists() and json.loads(start.read_text())["format"] == 1
        redactor = Redactor()
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            try:
                key, answer, divergence, queries = json.loads(line)
            except ValueError:  # cut off by a kill
                continue
            failure = decode(redactor.restored(divergence))
            if not (self._is_format_1 and failure and lacks_its_site(failure)):  # else it is asked again
                self._trials[key] = Trial(Answer(answer), failure, queries)

    def digest(self, case: Case) -> str:
        """Return what stands for a case in the keys."""
        return _digest_in_format_1(case) if self._is_format_1 else case.digest

    def get(self, key: str) -> Trial | None:
        return self._trials.get(key)

    def put(self, key: str, trial: Trial) -> None:
        with self._lock:
            if key not in self._trials:
                self.has_new_answers = True
                with self._path.open("a") as file:
                    # The newline comes first, so that a line that was cut off spoils no other.
                    failure = redact_all(encode(trial.divergence))
                    file.write("\n" + json.dumps([key, trial.answer.value, failure, trial.queries]))
            self._trials[key] = trial


def identity(fingerprint: str, options: Options, torch_version: str) -> dict[str, Any]:
    """What must be the same for old answers to hold."""
    chosen = {name: value for name, value in asdict(options).items() if name not in _FREE_TO_CHANGE}
    return json.loads(json.dumps({"target": fingerprint, "torch": torch_version, **chosen}))


def save_start(folder: Path, same: dict[str, Any], diagnosis: Diagnosis) -> None:
    state = {
        "format": STATE_FORMAT,
        "identity": same,
        "case": encode(diagnosis.table.case),
        "outcomes": redact_all(encode(diagnosis.table.outcomes)),
        "diagnosis": redact_all([diagnosis.where, diagnosis.calls, diagnosis.graphs, diagnosis.notes, diagnosis.size]),
    }
    write_atomically(folder / "start.json", json.dumps(state).encode())


def load_start(folder: Path, same: dict[str, Any], client: Client) -> Diagnosis:
    try:
        state = json.loads((folder / "start.json").read_text())
        if state["format"] > STATE_FORMAT:
            raise CannotTest(f"{folder} was written by a newer reprokit. Upgrade, or start again with --force.")
        if changed := [name for name, value in state["identity"].items() if same.get(name, value) != value]:
            what = {"target": "the target or its arguments", "torch": "the torch version"}
            names = ", ".join(what.get(name, f"--{name.replace('_', '-')}") for name in changed)
            raise CannotTest(f"cannot resume: {names} changed since that run. Undo that, or start again with --force.")
        case, outcomes = decode(state["case"]), decode(Redactor().restored(state["outcomes"]))
        diagnosis = Diagnosis(Classification(case, outcomes, same["match"]), *state["diagnosis"])
    except (ValueError, KeyError, TypeError):
        raise CannotTest(f"cannot resume: {folder} is damaged. Start again with --force.") from None
    if state["format"] == 1:
        diagnosis.table = replace(diagnosis.table, outcomes=tuple(_with_sites(each, case, client) for each in outcomes))
    return diagnosis


# Format 1


def _digest_in_format_1(case: Case) -> str:
    """Its keys cannot be converted, as it holds no candidate. They hash a repr that lacks the later fields."""
    settings, marks = case.settings, [tensor.marks for _, tensor in case.all_tensors()]
    text = repr(case).replace(repr(settings), repr(settings).partition(", graph_caches=")[0] + ")")
    for field in (f"is_scenario={case.is_scenario}", *(f"marks={each!r}" for each in set(marks))):
        text = text.replace(f", {field})", ")")
    later = [
        *(settings.graph_caches, settings.keeps_outputs, settings.cotangent_scale, settings.saved_tensor_hooks),
        *(settings.retained, settings.world, settings.ddp_bucket_bytes, settings.goal),
        *filter(None, (settings.checkpointed, settings.entry)),
        *marks,
    ]
    return hashlib.sha1((text + (repr(later) if any(later) else "")).encode(errors="backslashreplace")).hexdigest()


def lacks_its_site(failure: Divergence) -> bool:
    """Tell whether it is a stored error that cannot be compared with those that a worker finds."""
    return failure.kind is Kind.ERROR and not failure.site


def _with_sites(outcome: Outcome, case: Case, client: Client) -> Outcome:
    """Run the stage again to learn the sites that its errors lack."""
    if not any(map(lacks_its_site, outcome.divergences)):
        return outcome
    eager = client.run(case, EAGER)
    again = eager if outcome.stage == EAGER else client.run(case, outcome.stage, eager)
    sites = {replace(found, site="").signature: found.site for found in again.divergences}
    known = (
        replace(each, site=sites.get(each.signature, NO_SITE)) if lacks_its_site(each) else each
        for each in outcome.divergences
    )
    return replace(outcome, divergences=tuple(known))
