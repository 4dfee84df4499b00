"""What a run tells whoever watches it. This base shows nothing."""

from __future__ import annotations


class Progress:
    def step(self, text: str) -> None:
        """The run has moved on to another task."""

    def reducing(self, size: dict[str, int], queries: int, current_pass: str) -> None:
        """The reducer has had an answer."""

    def counting(self, done: int, total: int, text: str) -> None:
        """Of a known amount of work, this much is done."""

    def announce(self, text: str) -> None:
        """Something that the user should read before the run goes on."""

    def target_output(self, line: str) -> None:
        """The user's script has printed a line."""
