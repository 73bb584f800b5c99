"""Names each full page by everything that its keys and values depend on.

A page's hash covers its tokens and the hash before it. The chain starts at a root, which holds all that isn't a token:
LongRoPE's choice of factors, the adapter's hash, the hash of a clip's features, and the cache salt. So two clips with
the same text share no pages. The encoder's own pages are keyed by the root alone, and so by no text.
Without prefix caching, the root also holds a random key that only the samples of one prompt have in common.
"""

import array
import dataclasses
import hashlib

from ..request import Request


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefixHasher:
    page_size: int
    prefix_caching: bool
    can_resume: bool  # False for bidirectional layers, and for recurrent ones with no room for snapshots
    long_threshold: int  # LongRoPE's, or else max_model_len; a longer prefill has other factors, and so other keys

    def shares_pages(self, request: Request) -> bool:
        return self.can_resume and (self.prefix_caching or bool(request.sibling_key))

    def start(self, request: Request) -> None:
        """Sets the root of `request.page_hashes` before each prefill. `page_hash` appends the pages' own hashes."""
        root = b"long" if request.num_known_tokens > self.long_threshold else b"short"
        root += request.adapter_key + request.encoder_key
        if request.cache_salt is not None:
            root += b"salt" + hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest()
        if not self.prefix_caching:
            root += request.sibling_key
        if request.page_hashes[:1] != [root]:
            request.page_hashes = [root]

    def page_hash(self, request: Request, entry: int) -> bytes:
        """Hashes a page's tokens and all before them. A collision would be a wrong answer, hence SHA-256."""
        hashes = request.page_hashes
        while len(hashes) <= entry + 1:
            start = (len(hashes) - 1) * self.page_size
            tokens = array.array("i", request.token_ids(start, start + self.page_size))
            hashes.append(hashlib.sha256(hashes[-1] + tokens.tobytes()).digest())
        return hashes[entry + 1]
