"""A chat that reads each token once."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from llm.data import chat
from llm.generate.scheduler import Slots
from llm.inference.generation import Generations, Request

if TYPE_CHECKING:
    from llm.inference.model import Model


class Conversation:
    """Each turn renders all `messages` again, and the cache serves as far as its tokens match.

    So messages may be edited, and a template may rewrite earlier turns.
    """

    def __init__(self, model: Model, system: str | None, options: dict[str, Any]) -> None:
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self.last: Generations | None = None
        """The latest reply, with its figures."""
        chat.render(model.tokenizer, [*self.messages, {"role": "user", "content": "?"}])
        self._model = model
        self._slots: Slots | None = None
        self._options = dict(Request.over_defaults(model.tokenizer, options, max_new_tokens=512))
        self._reply: Generator[str] | None = None

    def send(self, text: str) -> str:
        """The whole reply. `messages` holds all turns."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Generator[str]:
        """The reply as it comes. If it is broken off, the part so far stands."""
        if self._reply:
            self._reply.close()
        self._reply = self._turn(text)
        return self._reply

    def _turn(self, text: str) -> Generator[str]:
        question = {"role": "user", "content": text}
        slots = self._slots if self._model.config.type == "decoder" else None
        job = self._model.start([[*self.messages, question]], self._options, slots=slots)
        self._slots = None  # an interrupt may leave its arrays donated
        try:
            yield from job.stream()
            self._slots = job.slots
        except GeneratorExit:
            self._slots = job.slots
            raise
        finally:
            self.last = job.results
            self.messages += [question, {"role": "assistant", "content": self.last[0].text}]
