"""Calls of `/v1/audio/transcriptions`."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...engine.inputs.audio import AudioInputs
from ...engine.outputs.results import RequestOutput
from ...engine.params import RequestOutputKind, SamplingParams
from ...engine.request import RequestGroup
from ...recordings.process import read_recording
from ...utils import checks
from .bodies import FormSamplingFields, TranscriptionBody
from .call import ApiCall, check_completed
from .served import TRANSCRIPTIONS, ServedModel

_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")
_QUIET_SECONDS = 0.1
_SEARCHED_FRACTION = 1 / 6  # a clip's last five seconds, in which a speaker nearly always pauses


class TranscriptionCall(ApiCall):
    """A call with two rounds: `detection` if no language is known, and then the `groups` that `prepare` makes."""

    route = TRANSCRIPTIONS
    id_prefix = "transcript"
    body_class = TranscriptionBody

    def __init__(self, served: ServedModel, body: TranscriptionBody, default_seed: int | None) -> None:
        super().__init__(served, body, default_seed)
        self._tag_ids: dict[str, int] = served.require_tokenizer("transcribing").get_added_vocab()
        self._language_ids = self._find_languages()
        self._language = body.language
        if self._language is not None:
            checks.one_of("language", self._language, sorted(self._language_ids) or ["en"])
        self.response_format = body.response_format
        self._context_ids = self._read_context(body.prompt)
        settings = served.sampling_defaults | body.given(*FormSamplingFields.model_fields)
        if body.max_completion_tokens is not None:
            settings["max_tokens"] = body.max_completion_tokens
        self._params = SamplingParams(**settings, output_kind=RequestOutputKind.FINAL_ONLY)

        audio = served.input_processor.reader.model_inputs
        assert isinstance(audio, AudioInputs)
        self._sample_rate = audio.sample_rate
        self.samples, _ = read_recording(body.file, audio.sample_rate, served.options.max_audio_seconds)
        self._clips = split_at_pauses(self.samples, audio.sample_rate, audio.max_seconds)
        checks.integer("the number of the file's clips", len(self._clips), 1, served.options.max_num_queued_reqs)
        self.detection: list[RequestGroup] = []
        if self._language is None and self._language_ids:
            params = SamplingParams(temperature=0, max_tokens=1, allowed_token_ids=list(self._language_ids.values()))
            self.detection = self._make_groups(self._ids_of("startoftranscript"), self._clips[:1], params)

    def prepare(self, detected: Sequence[RequestOutput]) -> None:
        """Makes `groups`, given the outputs of `detection`."""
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
        """Returns each language's token id, by its code. An English-only model has the tokens, but never saw them."""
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


def split_at_pauses(samples: np.ndarray, sample_rate: int, max_seconds: float) -> list[np.ndarray]:
    """Cuts [samples] into clips of at most `max_seconds`, each at the quietest moment near its end. None is lost."""
    longest = int(max_seconds * sample_rate)
    window = int(_QUIET_SECONDS * sample_rate)
    num_windows = max(1, int(longest * _SEARCHED_FRACTION) // window)
    search_start = longest - num_windows * window
    clips = []
    while len(samples) > longest:
        loudness = samples[search_start:longest].reshape(num_windows, window).std(axis=1)
        cut = search_start + int(loudness.argmin()) * window + window // 2
        clips.append(samples[:cut])
        samples = samples[cut:]
    return [*clips, samples]
