"""Streams a data file, or documents, as rows of tokens."""

import importlib.metadata
from pathlib import Path

from gloam_worker import replies
from gloam_worker.encoder import Encoder, SftEncoder
from gloam_worker.options import Objective, Options
from gloam_worker.preferences.encoders import PairEncoder, RatingEncoder
from gloam_worker.replies import Replies
from gloam_worker.rollout_prompts import RolloutEncoder
from gloam_worker.row_stream import Documents, Source, convert_rows

_ENCODERS: dict[Objective, type[Encoder]] = {
    Objective.SFT: SftEncoder,
    Objective.DPO: PairEncoder,
    Objective.KTO: RatingEncoder,
    Objective.GRPO: RolloutEncoder,
}
_LIBRARIES = ("transformers", "tokenizers", "jinja2")


def tokenize(source: Source | Documents, model: Path, options: Options, processes: int) -> Replies:
    """Any number of samples for each row, as the objective needs them: see each encoder.

    Beside `input_ids` and `labels`, a sample may have `weights`, one for each token, and an object of `facts`.
    """
    is_listed = isinstance(source, Source) and isinstance(source.rows, list)
    encoder = _ENCODERS[options.objective](model, options, with_manners=is_listed)
    notes = yield from convert_rows(
        source, encoder.layouts, options.bad_rows, encoder.samples, processes, max_rows=options.max_rows
    )
    yield replies.result(libraries=_library_records(), manner=notes.manner and vars(notes.manner))


def _library_records() -> list[str]:
    """Files whose paths hold the versions of the libraries. Cached tokens count only as long as these exist."""
    distributions = map(importlib.metadata.distribution, _LIBRARIES)
    folders = ((each.locate_file(""), f"{each.name.lower()}-{each.version}.dist-info") for each in distributions)
    return [str(record) for folder, name in folders if (record := Path(str(folder), name)).exists()]
