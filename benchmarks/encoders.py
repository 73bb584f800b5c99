"""Times Whisper beside transformers, and embeddings beside sentence-transformers, in turns.

    .venv/bin/python benchmarks/encoders.py --torch-python ENV/bin/python

Loading and a first round of each case are not counted. Features and tokenizing are.
"""

import argparse
import random
import sys

from beside_peers import Worker, race
from engines import Jobs

WHISPER = "openai/whisper-tiny"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_DIMENSIONS = 384
NUM_CLIPS = 16
NUM_TEXTS = 1000
TOKENS_PER_SECOND = 3  # of usual speech
SENTENCE = "the keeper wrote down the wind and the height of every wave before ships reached their harbour"


def clips(round_index: int, shortest: float) -> Jobs:
    rng = random.Random(round_index)
    lengths = [rng.uniform(shortest, 30) for _ in range(NUM_CLIPS)]
    return [((rng.getrandbits(32), seconds), round(seconds * TOKENS_PER_SECOND)) for seconds in lengths]


def texts(round_index: int) -> Jobs:
    """Returns texts of 4 to 250 words, with lengths that are log-uniform."""
    rng = random.Random(round_index)
    lengths = [round(4 * (250 / 4) ** rng.random()) for _ in range(NUM_TEXTS)]
    return [(" ".join(rng.choices(SENTENCE.split(), k=length)), MINILM_DIMENSIONS) for length in lengths]


CASES = {
    "mixed-clips": (WHISPER, "transcribe", "transformers", lambda round_index: clips(round_index, shortest=5)),
    "full-clips": (WHISPER, "transcribe", "transformers", lambda round_index: clips(round_index, shortest=30)),
    "texts": (MINILM, "embed", "sentence-transformers", texts),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", required=True, help="a Python with torch and sentence-transformers")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated (all)")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for case in options.case or CASES:
        model, task, peer, jobs_of_round = CASES[case]
        settings = argparse.Namespace(model=model, dtype=options.dtype)
        pythons = {"jax-runner": sys.executable, peer: options.torch_python}
        workers = {name: Worker(python, f"{name} {task}", settings) for name, python in pythons.items()}
        try:
            race(case, workers, jobs_of_round, options.rounds)
        finally:
            for worker in workers.values():
                worker.process.communicate()


if __name__ == "__main__":
    main()
