"""The prompts that a sentence-transformers checkpoint puts before its texts, such as "query: "."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...utils import checks
from ..inputs.prompt_reader import PromptReader

NO_PROMPT = ""  # as a prompt's name


@dataclasses.dataclass(frozen=True, kw_only=True)
class NamedPrompts:
    texts: Mapping[str, str]  # by name
    default_name: str | None
    are_pooled: bool  # False: their tokens are read, but left out of the pooling
    needs_chat_template: bool  # the checkpoint would put the prompt and the text in one

    def choose(self, name: str | None) -> str:
        """Returns the prompt of this name, or the default one for None."""
        if name not in (None, NO_PROMPT, *self.texts):
            raise ValueError(f"prompt_name={checks.brief(name)} is not one of this model's: {list(self.texts)}")
        return self.texts.get((self.default_name if name is None else name) or NO_PROMPT, "")

    def choose_pair(self, name: str | None) -> tuple[str, str]:
        """Returns the prompts for queries and for documents. A name replaces only the first, if the two differ."""
        has_roles = any(self.texts.get(role) for role in ("query", "document"))
        if name == NO_PROMPT or not has_roles:
            return self.choose(name), self.choose(name)
        return self.choose(name or "query"), self.choose("document")

    def check_text(self, name: str, prompt_name: str | None) -> None:
        """Raises for a text that the checkpoint would put in its chat template, unless the caller has done that."""
        if self.needs_chat_template and prompt_name != NO_PROMPT:
            raise ValueError(
                f"this checkpoint would put {name} in its chat template, which is not supported here; "
                'give the text or ids that the template makes, with prompt_name=""'
            )

    def count_unpooled(self, prefix: str, reader: PromptReader, add_special_tokens: bool) -> int:
        """Returns how many of a text's first tokens are left out, counted as sentence-transformers does."""
        if self.are_pooled or not prefix:
            return 0
        token_ids = reader.encode("the checkpoint's prompt", prefix, add_special_tokens)
        return len(token_ids) - sum(token in reader.tokenizer.all_special_ids for token in token_ids[-1:])


def text_of(prompt: Any) -> str | None:
    """Returns the text that is to be tokenized, or None if the prompt has none."""
    is_text_prompt = isinstance(prompt, Mapping) and "prompt_token_ids" not in prompt
    text = prompt.get("prompt") if is_text_prompt else prompt
    return text if isinstance(text, str) else None


def with_prefix(prefix: str, prompt: Any) -> Any:
    """Returns a caller's prompt with the prefix before its text. Anything without a text stays as it is."""
    if (text := text_of(prompt)) is None:
        return prompt
    return prefix + text if isinstance(prompt, str) else {**prompt, "prompt": prefix + text}
