"""The form and the response of `/v1/audio/transcriptions`."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...engine.outputs.results import RequestOutput
from ...engine.params import RequestOutputKind, SamplingParams
from ...engine.request import RequestGroup
from ...utils import checks
from .call import ApiCall, check_completed
from .recordings import decode_recording, split_at_pauses
from .served import TRANSCRIPTIONS, ServedModel

_INTEGER_FIELDS = ("seed", "top_k", "max_completion_tokens")
_NUMBER_FIELDS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_UNBUILT = {"stream": "false", "n": "1", "use_beam_search": "false"}
_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")


class TranscriptionCall(ApiCall):
    """It has two rounds: `detection` if no language is known, and then the `groups` that `prepare` makes."""

    route = TRANSCRIPTIONS
    id_prefix = "transcript"

    def __init__(self, served: ServedModel, form: Mapping[str, str | bytes]) -> None:
        super().__init__(served, {name: _read_field(name, value) for name, value in form.items()})
        fields = self._fields
        self._tag_ids: dict[str, int] = served.require_tokenizer("transcribing").get_added_vocab()
        self._language_ids = self._find_languages()
        self._language: str | None = fields.take("language", str)
        if self._language is not None:
            checks.one_of("language", self._language, sorted(self._language_ids) or ["en"])
        self.response_format: str = fields.take("response_format", str, "json")
        checks.one_of("response_format", self.response_format, ("json", "text"))
        self._context_ids = self._read_context(fields.take("prompt", str, ""))
        settings = served.sampling_defaults | fields.take_given(*_INTEGER_FIELDS, *_NUMBER_FIELDS)
        if "max_completion_tokens" in settings:
            settings["max_tokens"] = checks.integer("max_completion_tokens", settings.pop("max_completion_tokens"), 1)
        self._params = SamplingParams(**settings, output_kind=RequestOutputKind.FINAL_ONLY)
        data = fields.require("file", bytes)
        fields.refuse_the_rest(_UNBUILT)

        audio = served.input_processor.reader.audio_reader
        assert audio is not None
        self._sample_rate = audio.sample_rate
        self.samples = decode_recording(data, audio.sample_rate, served.options.max_audio_seconds)
        self._clips = split_at_pauses(self.samples, audio.sample_rate, audio.max_seconds)
        checks.integer("the number of the file's clips", len(self._clips), 1, served.options.max_num_queued_reqs)
        self.detection: list[RequestGroup] = []
        if self._language is None and self._language_ids:
            params = SamplingParams(temperature=0, max_tokens=1, allowed_token_ids=list(self._language_ids.values()))
            self.detection = self._make_groups(self._ids_of("startoftranscript"), self._clips[:1], params)

    def prepare(self, detected: Sequence[RequestOutput]) -> None:
        """From the outputs of `detection`."""
        check_completed(detected)
        if detected:
            [token] = detected[0].outputs[0].token_ids
            self._language = next(code for code, own in self._language_ids.items() if own == token)
        task = [self._language, "transcribe"] if self._language and self._language_ids else []
        prompt_ids = self._context_ids + self._ids_of("startoftranscript", *task, "notimestamps")
        self.groups = self._make_groups(prompt_ids, self._clips, self._params)

    def response(self, outputs: Iterable[RequestOutput]) -> dict[str, Any]:
        by_id = {output.request_id: output for output in outputs}
        check_completed(by_id.values())
        completions = [by_id[group.id].outputs[0] for group in self.groups]
        return {
            "text": "".join(one.text for one in completions).strip(),  # each starts with a space, if its script has any
            "language": self._language or "en",
            "finish_reason": "length" if any(one.finish_reason == "length" for one in completions) else "stop",
            "usage": {"type": "duration", "seconds": math.ceil(len(self.samples) / self._sample_rate)},
        }

    def _find_languages(self) -> dict[str, int]:
        """Their tokens' ids, by code. A model for English alone has the tokens, but never saw them."""
        if self._served.engine.generation_config.get("is_multilingual") is False:
            return {}
        return {match[1]: token for tag, token in self._tag_ids.items() if (match := _LANGUAGE_TOKEN.fullmatch(tag))}

    def _read_context(self, text: str) -> list[int]:
        if not text.strip():
            return []
        token_ids = self._served.input_processor.encode("prompt", " " + text.strip(), add_special_tokens=False)
        if not set(token_ids).isdisjoint(self._tag_ids.values()):
            raise ValueError(f"prompt must be plain text, and {checks.brief(text)} has one of the model's own tokens")
        most = self._served.config.max_model_len // 2 - 1  # as in Whisper's training
        checks.integer("the number of tokens in prompt", len(token_ids), 1, most)
        return self._ids_of("startofprev") + token_ids

    def _ids_of(self, *names: str) -> list[int]:
        tags = [f"<|{name}|>" for name in names]
        if missing := [tag for tag in tags if tag not in self._tag_ids]:
            raise ValueError(f"transcribing needs the tokens {missing}, which this model's tokenizer lacks")
        return [self._tag_ids[tag] for tag in tags]

    def _make_groups(
        self, prompt_ids: list[int], clips: Sequence[np.ndarray], params: SamplingParams
    ) -> list[RequestGroup]:
        prompts = [
            {"prompt_token_ids": prompt_ids, "multi_modal_data": {"audio": (clip, self._sample_rate)}} for clip in clips
        ]
        names = ["file"] * len(clips)
        return self._served.input_processor.process(
            prompts, params, self._adapter, names=names, priority=self._priority
        )


def _read_field(name: str, value: str | bytes) -> Any:
    """A form has only text, and an empty field counts as absent."""
    if isinstance(value, bytes):
        return value
    if not value:
        return None
    if name in _UNBUILT:
        return value.lower()
    is_integer = name in (*_INTEGER_FIELDS, "priority")
    if not is_integer and name not in _NUMBER_FIELDS:
        return value
    try:
        return int(value) if is_integer else float(value)
    except ValueError:
        kind = "an integer" if is_integer else "a number"
        raise ValueError(f"{name} must be {kind}, not {checks.brief(value)}") from None
