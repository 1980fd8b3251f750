"""The prompts of a load test. Every arm gets the same ones."""

from dataclasses import dataclass
from random import Random

from kvevict_loadtest.client import Server
from kvevict_loadtest.errors import UserError
from kvevict_loadtest.scenario import Group, Scenario

FILLER = (
    "The river runs past the old mill.",
    "Clouds gather over the hills in the evening.",
    "A baker opens his shop before dawn.",
    "Children walk to school along the lane.",
    "The market is busy on warm days.",
    "Leaves turn yellow when autumn comes.",
    "A boat waits quietly at the pier.",
    "The road bends towards the forest.",
)
KEY_SENTENCE = "The pass key is"


@dataclass
class Prompt:
    group: Group
    tokens: list[int]
    key: str | None = None


def passkey_question(filler: list[str], key: str, depth: float) -> str:
    place = round(depth * len(filler))
    text = " ".join([*filler[:place], f"{KEY_SENTENCE} {key}.", *filler[place:]])
    return f"A pass key is hidden in this text.\n\n{text}\n\nWhat is the pass key?"


class Workload:
    def __init__(self, server: Server, scenario: Scenario, chat: bool) -> None:
        self.server, self.chat, self.random = server, chat, Random(0)
        self.words = server.tokenize(" ".join(FILLER))
        self.prompts = []
        for group in scenario.group:
            later = (scenario.turns - 1) * (group.output_tokens + scenario.turn_tokens)
            if (most := group.prompt_tokens + group.output_tokens + later) > server.max_model_len:
                raise UserError(
                    f"the scenario needs {most} tokens, but the server takes {server.max_model_len}"
                )
            for number in range(group.requests):
                if scenario.checked:
                    self.prompts.append(self._passkey(group, (number + 0.5) / group.requests))
                else:
                    self.prompts.append(Prompt(group, self.text(group.prompt_tokens)))
        self.random.shuffle(self.prompts)

    def text(self, length: int) -> list[int]:
        """Words in random order, so that no two prompts share a prefix."""
        return self.random.choices(self.words, k=length)

    def _passkey(self, group: Group, depth: float) -> Prompt:
        key, per_sentence = str(self.random.randrange(10**4, 10**5)), len(self.words) / len(FILLER)
        filler = self.random.choices(FILLER, k=int(group.prompt_tokens / per_sentence))
        while True:
            tokens = self.server.prompt(passkey_question(filler, key, depth), self.chat)
            tokens += self.server.tokenize(KEY_SENTENCE if self.chat else f"\n{KEY_SENTENCE}")
            if (excess := len(tokens) - group.prompt_tokens) <= 0 or not filler:
                return Prompt(group, tokens, key)
            del filler[-max(int(excess / per_sentence), 1) :]
