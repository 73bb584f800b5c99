"""A completion's text, up to its first stop string."""

import itertools
from collections.abc import Sequence

from ..params import SamplingParams
from .detokenizer import Detokenizer
from .stops import StopConditions, StopMatch, StopSearch
from .vocabulary import Vocabulary

_BLOCK_CHARACTERS = 1024


class GrowingText:
    """A string in blocks, so that adding to it or reading its end doesn't copy the rest."""

    def __init__(self) -> None:
        self.length = 0
        self._blocks = [""]  # all but the last are full

    def append(self, piece: str) -> None:
        last = self._blocks[-1] + piece
        if len(last) <= _BLOCK_CHARACTERS:
            self._blocks[-1] = last
        else:
            starts = range(0, len(last), _BLOCK_CHARACTERS)
            self._blocks[-1:] = [last[start : start + _BLOCK_CHARACTERS] for start in starts]
        self.length += len(piece)

    def __getitem__(self, span: slice) -> str:
        start = span.start or 0
        first_block, offset = divmod(start, _BLOCK_CHARACTERS)
        text = "".join(self._blocks[first_block : span.stop // _BLOCK_CHARACTERS + 1])
        return text[offset : offset + max(0, span.stop - start)]


class CompletionText:
    def __init__(
        self, vocabulary: Vocabulary, prompt_ids: Sequence[int], params: SamplingParams, stops: StopConditions
    ) -> None:
        self.characters = GrowingText()  # it may go on past the stop string
        self.stop_string: str | None = None  # the one that ended it
        self._end: int | None = None  # None until it has ended
        self._vocabulary = vocabulary
        self._includes_stop = params.include_stop_str_in_output
        self._num_withheld = stops.num_withheld
        self._detokenizer = Detokenizer(vocabulary, prompt_ids, params.skip_special_tokens)
        self._joins_added_tokens = not (params.skip_special_tokens or params.spaces_between_special_tokens)
        self._follows_added_token = False
        self._search = None if stops.strings is None else StopSearch(stops.strings)
        # This search reads the text with its skipped special tokens in their places.
        self._special_search = None if stops.special_strings is None else StopSearch(stops.special_strings)
        self._skipped: list[tuple[int, int]] = []  # the position and the length of each skipped token

    @property
    def length(self) -> int:
        """The number of `characters` that a caller may see."""
        return max(0, self.characters.length - self._num_withheld) if self._end is None else self._end

    def add(self, token_ids: list[int], may_stop: bool) -> None:
        """Adds the tokens' text. With stop strings, tokens must come one at a time."""
        if self._special_search is not None and token_ids and token_ids[0] in self._vocabulary.special_tokens:
            self._skip(self._special_search, self._vocabulary.special_tokens[token_ids[0]], may_stop)
        elif piece := self._detokenize(token_ids):
            self._append(piece, may_stop)

    def finish(self, may_stop: bool) -> None:
        if self._end is None:
            self._append(self._detokenizer.flush(), may_stop)
        if self._end is None:
            self._end = self.characters.length

    def _detokenize(self, token_ids: list[int]) -> str:
        if not self._joins_added_tokens:
            return self._detokenizer.add(token_ids)
        added_tokens = self._vocabulary.added_tokens
        pieces = []
        for is_added, run in itertools.groupby(token_ids, added_tokens.__contains__):
            if is_added:
                for token in run:
                    piece = self._detokenizer.add([token])
                    pieces.append(added_tokens[token] if self._follows_added_token else piece)
                    self._follows_added_token = True
            else:
                pieces.append(self._detokenizer.add(list(run)))
                self._follows_added_token = False
        return "".join(pieces)

    def _append(self, piece: str, may_stop: bool) -> None:
        offset = self.characters.length
        self.characters.append(piece)
        if self._search is None:
            return
        found = []
        if match := self._search.feed(piece):
            end = offset + match.end
            found.append((end, end - len(match.string), match.string))
        if self._special_search is not None and (match := self._special_search.feed(piece)):
            end = offset + match.end
            found.append((end, self._start_among_skipped(match, end), match.string))
        if found and may_stop:
            self._stop(*min(found))

    def _skip(self, search: StopSearch, special_token: str, may_stop: bool) -> None:
        position = self.characters.length
        match = search.feed(special_token)
        if match is None or not may_stop:
            self._skipped.append((position, len(special_token)))
            return
        self._skipped.append((position, match.end))
        start = self._start_among_skipped(match, position)
        self.characters.append(self._detokenizer.flush())  # what was held back came before this token
        end = self.characters.length
        self._stop(end, end if start == position else start, match.string)

    def _start_among_skipped(self, match: StopMatch, end: int) -> int:
        """Returns where in the text a match starts, if the text leaves out some of its characters."""
        remaining = len(match.string)
        for position, length in reversed(self._skipped):
            if remaining <= end - position:
                break
            remaining = max(0, remaining - (end - position) - length)
            end = position
        return end - remaining

    def _stop(self, end: int, start: int, string: str) -> None:
        self._end = end if self._includes_stop else start
        self.stop_string = string
