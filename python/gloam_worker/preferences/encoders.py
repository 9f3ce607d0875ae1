"""Turns pairs and labelled answers into samples whose loss is on the answer alone."""

import functools

from gloam_worker.conversation import Conversation
from gloam_worker.encoder import Encoder
from gloam_worker.errors import WorkerError, located
from gloam_worker.labels import EMPTY_ANSWER, Sample
from gloam_worker.layouts import Completion, Document, Tokens
from gloam_worker.manner import Manner
from gloam_worker.notes import Note, Notes
from gloam_worker.preferences.layouts import ONLY_SFT_WEIGHS, PreferenceLayouts
from gloam_worker.preferences.sides import Side, common_length
from gloam_worker.token_fields import checked_ids
from gloam_worker.weights import NO_LOSS


class _SideEncoder(Encoder):
    @functools.cached_property
    def layouts(self) -> PreferenceLayouts:
        return PreferenceLayouts(self._options.columns, self._options.system)

    def _encode_sides(self, sides: list[Side], notes: Notes) -> list[Sample]:
        samples = []
        for side in sides:
            with located(side.key):
                samples.append(_scorable(self._encode_side(side, notes)))
        tokens = [(sample["input_ids"], sample["labels"]) for sample in samples]
        notes.add(Note.SAME_SIDES, count=len(tokens) == 2 and tokens[0] == tokens[1])
        for side in sides:  # The model learns the manner of the good answers.
            if side.desirable and isinstance(side.example, Conversation):
                notes.add_manner(Manner.of(side.example))
        return samples

    def _encode_side(self, side: Side, notes: Notes) -> Sample:
        """To say nothing is a fair example of a bad answer, so only a good one must not be empty."""
        match example := side.example:
            case Conversation(messages):
                turns = [message for message in messages[side.start :] if message.role == "assistant"]
                if side.desirable and not any(each.content.strip() or each.calls or each.reasoning for each in turns):
                    raise WorkerError(EMPTY_ANSWER)
                return self._with_manner(self._labeler.continuation(example, side.start, notes), Manner.of(example))
            case Completion(_, completion):
                if side.desirable and not completion:
                    raise WorkerError(EMPTY_ANSWER)
                return self._encode_completion(example)
            case Tokens(fields):
                return _checked_tokens(fields)
            case Document():
                raise WorkerError('a text has no prompt, so it suits --objective sft; give "prompt" and "completion"')


class PairEncoder(_SideEncoder):
    """Two samples for each row: the chosen one, and then the rejected one."""

    def samples(self, row: object, notes: Notes) -> list[Sample]:
        sides = self.layouts.read_pair(row, notes)
        samples = self._encode_sides(sides, notes)
        return _from_one_start(samples) if isinstance(sides[0].example, Completion) else samples


class RatingEncoder(_SideEncoder):
    """One sample for each answer, with the fact `desirable`."""

    def samples(self, row: object, notes: Notes) -> list[Sample]:
        sides = self.layouts.read_rated(row, notes)
        return [
            (sample if isinstance(side.example, Tokens) else _up_to_last_label(sample))
            | {"facts": {"desirable": side.desirable}}
            for side, sample in zip(sides, self._encode_sides(sides, notes), strict=True)
        ]


def _checked_tokens(fields: Sample) -> Sample:
    """A fault that the C++ side found could not be skipped together with the row's other side."""
    ids = checked_ids(fields["input_ids"])
    labels = checked_ids(fields.get("labels", ids), "labels")
    if len(labels) != len(ids):
        raise WorkerError(f"there are {len(ids)} input_ids but {len(labels)} labels; they must line up")
    return fields | {"labels": labels}


def _scorable(sample: Sample) -> Sample:
    if "weights" in sample:
        raise WorkerError(f"the answer has weights other than 0 and 1, but {ONLY_SFT_WEIGHS}; remove them")
    if all(label == NO_LOSS for label in sample["labels"][1:]):  # Nothing predicts the first token.
        raise WorkerError("no token of the answer carries loss, so it cannot be scored; label some, or remove the row")
    return sample


def _from_one_start(samples: list[Sample]) -> list[Sample]:
    """One answer's first token may swallow the end of a plain prompt. As in TRL, the other is scored from there too."""
    shared = common_length(*(sample["input_ids"] for sample in samples))
    start = min(shared, *(sample["labels"].count(NO_LOSS) for sample in samples))
    return [sample | {"labels": [NO_LOSS] * start + sample["input_ids"][start:]} for sample in samples]


def _up_to_last_label(sample: Sample) -> Sample:
    """KTO's baseline puts an answer after another prompt, so a template's text after the answer is of no use."""
    end = max(index for index, label in enumerate(sample["labels"]) if label != NO_LOSS) + 1
    return sample | {"input_ids": sample["input_ids"][:end], "labels": sample["labels"][:end]}
