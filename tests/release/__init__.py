"""What the user docs of two releases, commits 001adb9 and b375ceb, show. A program written from them keeps working.

The JSON files hold those docs' examples and tables, and the first release's seeded tokens and NNX state. They are never
written again: a later release gets a file of its own. The second file leaves out the examples that repeat the first's,
those of modules that the docs call internal, and those that need outlines or LangChain.
"""

import json
from pathlib import Path

FIRST = json.loads(Path(__file__).with_name("first_release.json").read_text())
SECOND = json.loads(Path(__file__).with_name("second_release.json").read_text())
