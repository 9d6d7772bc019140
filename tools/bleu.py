"""Scores a translator on a TSV file of pairs with sacrebleu, overall and by source length."""

import argparse
from pathlib import Path

import sacrebleu

import llm
from llm.data.formats import records

WORDS = [(1, 4), (5, 7), (8, 10), (11, 1000)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pairs", type=Path)
    args = parser.parse_args()
    pairs = [pair for _, pair in records(args.pairs, ["source", "target"])]
    sources = [source for source, _ in pairs]
    outputs = llm.load(args.model, "float32").generate(sources, max_new_tokens=100, temperature=0)
    metric = sacrebleu.BLEU()
    for least, most in [(1, 1000), *WORDS]:
        chosen = [n for n, source in enumerate(sources) if least <= len(source.split()) <= most]
        if chosen:
            texts, references = [outputs[n].text for n in chosen], [pairs[n][1] for n in chosen]
            score = metric.corpus_score(texts, [references]).score
            print(f"{least}-{most} words: {len(chosen)} sentences, BLEU {score:.1f}")
    print(metric.get_signature())


if __name__ == "__main__":
    main()
