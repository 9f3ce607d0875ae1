"""Teaches SmolLM2 to be brief, with a policy gradient that is written here. The questions are model-written."""

import sys
from functools import partial

import torch

import gloam

MODEL, OUTPUT = sys.argv[1:] or ("HuggingFaceTB/SmolLM2-135M-Instruct", "runs/brief")
TOPICS = ["dusk", "a comet", "rain", "a violin", "bread", "an owl", "the tide", "a glacier"]
QUESTIONS = [{"question": f"What is {topic}?"} for topic in TOPICS]
STEPS, GROUP, WANTED_TOKENS = 8, 4, 20


def policy_loss(answers: list[gloam.Answer], logprobs: list[torch.Tensor]) -> torch.Tensor:
    """Makes an answer likelier if it is nearer to the wanted length than the others to its question."""
    rewards = -torch.tensor([abs(len(answer.ids) - WANTED_TOKENS) for answer in answers]).float().view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1)
    own = [row[-len(answer.ids) :].sum() for answer, row in zip(answers, logprobs, strict=True)]
    return -(advantages.flatten() * torch.stack(own)).mean()


with gloam.Engine(model=MODEL, learning_rate=1e-3) as engine:
    for step in range(1, STEPS + 1):
        groups = engine.generate(QUESTIONS, GROUP, max_new_tokens=48, batch_size=32)
        answers = [answer for group in groups for answer in group]
        engine.backward([answer.row for answer in answers], partial(policy_loss, answers))
        engine.step()
        print(f"step {step}: {sum(len(answer.ids) for answer in answers) / len(answers):.1f} tokens an answer")
    print(engine.generate([{"question": "What is the gloaming?"}], max_new_tokens=48)[0][0].text)
    engine.save(OUTPUT)
