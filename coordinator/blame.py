"""Finds the request that crashes steps, without failing those that only shared one with it."""

from dataclasses import dataclass

from twinpool.protocol.messages import Cause

# A worker that dies without a word was usually killed from outside, so one death proves nothing.
DEATHS_TO_SUSPECT = 2
# This many more tokens show that the earlier trouble was not this request's doing.
TOKENS_TO_CLEAR = 8


@dataclass(slots=True)
class Blame:
    suspect: bool = False  # Its next attempt runs in steps of its own.
    deaths: int = 0
    at_len: int = 0

    def convicts(self, cause: Cause, length: int, was_running: bool) -> bool:
        """Note why an attempt ended. True if the request must fail rather than be tried again."""
        if length >= self.at_len + TOKENS_TO_CLEAR:
            self.suspect, self.deaths, self.at_len = False, 0, length
        if cause is Cause.WORKER_DIED and was_running:
            self.deaths += 1
            self.suspect |= self.deaths >= DEATHS_TO_SUSPECT
            return self.deaths > DEATHS_TO_SUSPECT
        self.suspect |= cause is Cause.STEP_FAILED
        return cause is Cause.FAILED_ALONE
