"""Refuses a checkpoint that was trained for a task that the engine doesn't run."""

import re

from ..family import Family, RawConfig
from .checkpoint import SENTENCE_MODULES, Checkpoint

_UNBUILT_TASK = re.compile(
    r"For(?!SequenceClassification$)\w*(Classification|QuestionAnswering|MultipleChoice|NextSentence|Reward|Regression)"
)


def check_task(raw_config: RawConfig, family: Family, checkpoint: Checkpoint, chooses_task: bool) -> None:
    """`chooses_task` is true if the user's options ask for the model without the checkpoint's head."""
    architectures = list(map(str, raw_config.get("architectures") or ()))
    # sentence-transformers leaves any head out, and a registered family is meant for the architecture that it names.
    if chooses_task or family.architecture in architectures or (checkpoint.folder / SENTENCE_MODULES).is_file():
        return
    if name := next(filter(_UNBUILT_TASK.search, architectures), None):
        raise ValueError(
            f"config.json describes a {name}, and the head for that task is not supported. To run the model without "
            f'it, pass convert="embed" or hf_overrides={{"architectures": ["{family.architecture}"]}}'
        )
