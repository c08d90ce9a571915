"""SetFit's accuracy and training time. It runs in an environment that has setfit.

It reads a JSON object from standard input: encoder, train, labels, test, expected and iterations.
"""

import json
import sys
import tempfile
import time
from importlib import import_module
from statistics import fmean

if __name__ == "__main__":
    given, setfit = json.load(sys.stdin), import_module("setfit")
    rows = {"text": given["train"], "label": given["labels"]}
    model = setfit.SetFitModel.from_pretrained(given["encoder"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = setfit.TrainingArguments(
            folder, num_iterations=given["iterations"], save_strategy="no", report_to="none"
        )
        data = import_module("datasets").Dataset.from_dict(rows)
        started = time.monotonic()
        setfit.Trainer(model, arguments, train_dataset=data).train()
        seconds = time.monotonic() - started
    pairs = zip(model.predict(given["test"]).tolist(), given["expected"], strict=True)
    print(json.dumps({"accuracy": fmean(a == b for a, b in pairs), "seconds": seconds}))
