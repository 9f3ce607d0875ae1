"""Teaches SmolLM2 to multiply with a calculator, by RL over episodes of several turns."""

import random
import re
import sys
from dataclasses import dataclass, field
from functools import partial

import torch

import gloam

STEPS, PROBLEMS, GROUP, TURNS = 5, 4, 4, 2
CALL = re.compile(r"calc\((\d+) ?\* ?(\d+)\)")
# SmolLM2's template has no tools, so one worked episode shows it how to call this one.
OPENING = [
    {"role": "system", "content": "You have a calculator."},
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "content": "calc(12*34)"},
    {"role": "tool", "content": "408"},
    {"role": "assistant", "content": "It is 408."},
]


@dataclass
class Episode:
    messages: list[dict]
    product: int
    turns: list[gloam.Answer] = field(default_factory=list)

    @property
    def reward(self) -> float:
        """A little for the right call, which makes the full reward easier to find."""
        called = any(each["role"] == "tool" and each["content"] == str(self.product) for each in self.messages)
        return 0.5 * called + 0.5 * (re.findall(r"\d+", self.turns[-1].text)[-1:] == [str(self.product)])


def calculator(text: str) -> str | None:
    """The result of the call in the text, if it has one."""
    call = CALL.search(text)
    return call and str(int(call[1]) * int(call[2]))


def play(engine: gloam.Engine, episodes: list[Episode]) -> None:
    """All episodes take each turn as one batch. One ends with a turn that calls no tool."""
    for _ in range(TURNS):
        rows = [{"messages": episode.messages} for episode in episodes]
        answers = engine.generate(rows, temperature=1, max_new_tokens=12, batch_size=len(rows))
        for episode, [answer] in zip(episodes, answers, strict=True):
            episode.turns.append(answer)
            if result := calculator(answer.text):
                episode.messages += [answer.message, {"role": "tool", "content": result}]
        if not (episodes := [episode for episode in episodes if calculator(episode.turns[-1].text)]):
            break


def learn(engine: gloam.Engine, episodes: list[Episode]) -> None:
    """Each turn is a row of the very ids that were sampled. Tool results are in its prompt, and so carry no loss."""
    rewards = torch.tensor([episode.reward for episode in episodes]).view(-1, GROUP)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    turns = [(turn, advantage) for each, advantage in zip(episodes, advantages, strict=True) for turn in each.turns]
    engine.backward([turn.row for turn, _ in turns], partial(policy_loss, turns))
    engine.step()


def policy_loss(turns: list[tuple[gloam.Answer, torch.Tensor]], logprobs: list[torch.Tensor]) -> torch.Tensor:
    own = [advantage * row[-len(turn.ids) :] for (turn, advantage), row in zip(turns, logprobs, strict=True)]
    return -torch.cat(own).mean()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", output: str = "runs/calculator") -> None:
    numbers = random.Random(0)
    with gloam.Engine(model=model, learning_rate=5e-4) as engine:
        for step in range(1, STEPS + 1):
            problems = [(numbers.randint(21, 99), numbers.randint(21, 99)) for _ in range(PROBLEMS)]
            episodes = [
                Episode([*OPENING, {"role": "user", "content": f"What is {a} times {b}?"}], a * b)
                for a, b in problems
                for _ in range(GROUP)
            ]
            play(engine, episodes)
            learn(engine, episodes)
            print(f"step {step}: reward {sum(episode.reward for episode in episodes) / len(episodes):.2f}")
        engine.save(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
