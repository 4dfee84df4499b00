"""Run a program again for a question that its one run left open, without letting it change anything."""

from __future__ import annotations

from collections.abc import Callable

from reprokit.diagnose.program.launch import Launch
from reprokit.diagnose.tester import Tester
from reprokit.protocol import confinement
from reprokit.protocol.confinement import Confinement

UNCONFINED = "this Linux has no Landlock to confine it; --rerun allows it anyway"
REFUSED = "it needs a write or a connection that a second run is refused; --rerun allows those"
ANOTHER_WAY = "its second run took another way, as it would if it resumed from the files of the first"

Attempt = Callable[[Confinement | None], str | None]  # makes the run, and returns why that gave no answer


def run_again(tester: Tester, first: Launch, question: str, attempt: Attempt) -> str | None:
    """Return why the question is still open, if it is. With --rerun, a refused run is made again unconfined."""
    client, name, has_ranks = tester.client, first.target.name, bool(first.ranks())
    if first.target.is_over:
        return "its run is over"

    def run(how: Confinement | None) -> str | None:
        manner = "confined" if how else "unconfined"
        tester.progress.step(f"running {name} again, {manner}, to learn {question}")
        tester.findings.note(f"{name} was run again, {manner}, to learn {question}")
        return attempt(how)

    if first.target.live:  # each of its runs is in the caller's process, on copies
        return run(None)
    problem: str | None = UNCONFINED
    if confinement.is_available(has_ranks):
        problem = run(client.pool.confinement(is_a_program=True, has_ranks=has_ranks))
    return run(None) if problem and client.options.rerun else problem


def was_refused(first: Launch, second: Launch) -> bool:
    first_words, second_words = ("".join(launch.last_lines) for launch in (first, second))
    return bool(second.confinement) and confinement.is_refusal(second_words) and not confinement.is_refusal(first_words)
