"""Writes the outputs of the tiny GPT-NeoX, which docs/models.md adds from outside the package.

Run `python -m tests.reference.write_own_family` in an environment that has torch; see docs/development.md.
"""

import tempfile
from pathlib import Path

from tests.reference.write import describe, load, write
from tests.support import tiny, tiny_neox


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = load(tiny_neox.write_checkpoint(Path(folder)))
        write("gpt-neox", [describe(model, prompt, tiny.NEW_TOKENS) for prompt in tiny.prompts()[1::4]])


if __name__ == "__main__":
    main()
