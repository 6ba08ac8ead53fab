"""The handle on a coordinator's answer to a call."""

from dataclasses import dataclass

from ...fsm.serving.router_protocol import Outcome
from ..core import Host, Waiting, awaitable, blocking


@dataclass(slots=True, eq=False)
class Answer:
    """The coordinator's answer to a call, once it has come."""

    outcome: Outcome | None = None


class Receipt:
    """The result of a call on an `Attempt`.

    For a request that was submitted to a `Coordinator`, the answer is there at once. A `Router` asks its coordinator
    again until it answers.
    """

    __slots__ = ("_answer", "_host")

    def __init__(self, host: Host, answer: Answer) -> None:
        self._host = host
        self._answer = answer

    @property
    def outcome(self) -> Outcome | None:
        """What the call did, or None until the coordinator has answered.

        - `"applied"`: it took effect.
        - `"repeat"`: nothing was left for it to do, because it had been done or the attempt is over. A call whose
          first answer was lost also gets this.
        - `"unknown"`: the attempt has no such role or is long forgotten, or the router's registration has ended.
        """
        self._host.driver.note_poll()
        return self._answer.outcome

    @blocking
    def wait(self, timeout: float | None = None) -> Waiting[Outcome]:
        """Wait for the coordinator's answer, and return the `outcome`.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The time ran out. The coordinator is still being asked.
        """
        yield self._host.until(self._answer, lambda: self._answer.outcome, timeout)
        if self._answer.outcome is None:
            raise TimeoutError(f"the coordinator has not answered after {timeout} s; it is still being asked")
        return self._answer.outcome

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    def __repr__(self) -> str:
        return f"<Receipt: {self._answer.outcome or 'pending'}>"
