"""Prompts that hide a five-digit key in filler text."""

import random
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Passkey:
    prompt: str
    sentence: str
    key: str
    depth: float


def passkeys(tokenizer: Any, count: int, seed: int, length: int = 1024) -> list[Passkey]:
    """`count` prompts of just under `length` tokens, with keys at evenly spaced depths."""
    generator, found = random.Random(seed), []
    for i in range(count):
        key, depth = str(generator.randrange(10000, 100000)), (i + 0.5) / count
        sentence = f"The pass key is {key}."
        filler = generator.choices(FILLER, k=length // 6)
        while True:
            place = round(depth * len(filler))
            text = " ".join([*filler[:place], sentence, *filler[place:]])
            message = f"A pass key is hidden in this text.\n\n{text}\n\nWhat is the pass key?"
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True
            )
            prompt += "The pass key is"
            if len(tokenizer.encode(prompt)) <= length:
                break
            filler.pop()
        found.append(Passkey(prompt, sentence, key, depth))
    return found
