"""A zero-shot NLI model on the rows of benchmarks.accuracy: python -m benchmarks.zero_shot -h"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import pipeline

from scorer_service.engine.device import has_bfloat16

# It takes statements, not questions. These are model-written; by the question's id.
HYPOTHESES = {
    "hateful": "This message expresses hate against a protected group.",
    "offensive": "This post is offensive.",
    "positive": "This film review is positive.",
    "spam": "This text message is spam.",
}


def answer(classify: Any, state: Any, id_: str, question: dict[str, Any]) -> object:
    criteria = question.get("criteria", {})
    texts = [*state.values()] if isinstance(state, dict) else [state]
    if question["type"] == "noul":
        if id_ in HYPOTHESES:
            hypothesis = HYPOTHESES[id_]
        elif "claim" in state:
            hypothesis = texts.pop()
        else:
            hypothesis = f"The answer to this is yes: {question['instructions']}"
        found = classify(" ".join(texts), [hypothesis], hypothesis_template="{}", multi_label=True)
        return bool(found["scores"][0] > 0.5)
    if question["type"] == "score":
        options = {level: number for number, level in enumerate(criteria)}
    else:
        options = {text or name.replace("_", " "): name for name, text in criteria.items()}
    return options[classify(" ".join(texts), list(options), batch_size=len(options))["labels"][0]]


def main(arguments: argparse.Namespace) -> None:
    dtype = torch.bfloat16 if has_bfloat16(torch.device("cpu")) else torch.float32
    classify = pipeline("zero-shot-classification", arguments.model, dtype=dtype, device="cpu")
    for path in arguments.files:
        rows = map(json.loads, path.read_bytes().splitlines()[: arguments.rows])
        right = [
            answer(classify, row["state"], id_, question) == row["expected"][id_]
            for row in rows
            for id_, question in row["questions"].items()
        ]
        print(f"{path.stem:<14}accuracy {fmean(right):.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="labelled JSON Lines")
    parser.add_argument("--model", default="facebook/bart-large-mnli")
    parser.add_argument("--rows", type=int, default=100, help="from the start of each file")
    main(parser.parse_args())
