"""What --resume needs: the pinned case, and every answer so far. The reducer then retraces its steps for free."""

from __future__ import annotations

import json
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reprokit.minify.edit import Answer, Trial
from reprokit.model.classification import Classification, Diagnosis
from reprokit.model.errors import CannotTest
from reprokit.model.options import Options
from reprokit.protocol.codec import decode, encode
from reprokit.protocol.redaction import Redactor, redact_all
from reprokit.protocol.store import write_atomically

STATE_FORMAT = 1
_FREE_TO_CHANGE = ("jobs", "memory_limit", "rerun", "ignore")


class Journal:
    """Answers by key, one JSON line each. Without a path they are only kept in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self._path, self._lock = path, threading.Lock()
        self._trials: dict[str, Trial] = {}
        self.has_new_answers = False
        redactor = Redactor()
        for line in path.read_text().splitlines() if path and path.exists() else ():
            try:
                key, answer, divergence, queries = json.loads(line)
            except ValueError:  # cut off by a kill
                continue
            self._trials[key] = Trial(Answer(answer), decode(redactor.restored(divergence)), queries)

    def get(self, key: str) -> Trial | None:
        return self._trials.get(key)

    def put(self, key: str, trial: Trial) -> None:
        with self._lock:
            if key not in self._trials and self._path:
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


def load_start(folder: Path, same: dict[str, Any]) -> Diagnosis:
    try:
        state = json.loads((folder / "start.json").read_text())
        if state["format"] > STATE_FORMAT:
            raise CannotTest(f"{folder} was written by a newer reprokit. Upgrade, or start again with --force.")
        if changed := [name for name, value in state["identity"].items() if same.get(name, value) != value]:
            what = {"target": "the target or its arguments", "torch": "the torch version"}
            names = ", ".join(what.get(name, f"--{name.replace('_', '-')}") for name in changed)
            raise CannotTest(f"cannot resume: {names} changed since that run. Undo that, or start again with --force.")
        return Diagnosis(
            Classification(decode(state["case"]), decode(Redactor().restored(state["outcomes"])), same["match"]),
            *state["diagnosis"],
        )
    except (ValueError, KeyError, TypeError):
        raise CannotTest(f"cannot resume: {folder} is damaged. Start again with --force.") from None
