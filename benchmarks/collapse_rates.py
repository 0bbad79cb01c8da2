"""Print how many texts count as collapsed, which fails a run by itself. It reads what garble_rates.py reads.

Each healthy text also gives two short pieces, each with the text before it as its prompt.
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from garble_rates import Sample, file_samples, folder_samples

from moecheck.checks.garble import detect, is_soup, is_stuck

PIECES, MIN_PIECE_CHARS, MAX_PIECE_CHARS, PROMPT_CHARS = 2, 6, 24, 120
FILES_A_SUFFIX = 1000


def with_pieces(sample: Sample, source: random.Random) -> Iterator[Sample]:
    yield sample
    if not sample.group.startswith("healthy") or len(sample.text) <= MAX_PIECE_CHARS:
        return
    for _ in range(PIECES):
        start = source.randrange(len(sample.text) - MAX_PIECE_CHARS)
        piece = sample.text[start : start + source.randint(MIN_PIECE_CHARS, MAX_PIECE_CHARS)]
        yield Sample("healthy pieces", piece, f"{sample.prompt}\n{sample.text[:start]}"[-PROMPT_CHARS:])


def is_collapsed(sample: Sample) -> bool:
    """Every text is taken as cut off by the token budget, where the rules are the strictest."""
    is_soupy = is_soup(sample.text, detect(sample.text, sample.prompt))
    return is_soupy or is_stuck(sample.text, sample.prompt, is_cut_off=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="JSON Lines files, or folders to sample")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for path in arguments.paths:
        source = random.Random(arguments.seed)
        texts = dict.fromkeys(folder_samples(path, FILES_A_SUFFIX, source) if path.is_dir() else file_samples(path))
        samples = [sample for text in texts for sample in with_pieces(text, source)]
        collapsed = [sample for sample in samples if is_collapsed(sample)]
        for group, total in sorted(Counter(sample.group for sample in samples).items()):
            print(f"{path.name}: {group}: collapsed {sum(sample.group == group for sample in collapsed)} of {total}")
        for sample in collapsed:
            if sample.group.startswith("healthy"):
                print(f"  false alarm: {sample.prompt[-40:]!r} -> {sample.text[-80:]!r}")


if __name__ == "__main__":
    main()
