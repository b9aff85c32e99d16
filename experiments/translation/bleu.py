"""BLEU by sacreBLEU: its standard cased form, and the lowercased, tokenised form that work on Multi30k reports."""

from typing import Any

from sacrebleu.metrics import BLEU
from sacremoses import MosesPunctNormalizer, MosesTokenizer


def bleu_scores(translations: list[str], references: list[str], language: str) -> dict[str, Any]:
    normaliser, tokeniser = MosesPunctNormalizer(language), MosesTokenizer(language)

    def tokenised(lines: list[str]) -> list[str]:
        return [tokeniser.tokenize(normaliser.normalize(line.lower()), return_str=True) for line in lines]

    cased, lowercased = BLEU(tokenize="zh" if language == "zh" else "13a"), BLEU(tokenize="none", force=True)
    return {
        "bleu": cased.corpus_score(translations, [references]).score,
        "signature": str(cased.get_signature()),
        "bleu_lowercased_tokenised": lowercased.corpus_score(tokenised(translations), [tokenised(references)]).score,
    }
