"""The peer of benchmarks.classifier: it reads a JSON line of texts, and writes one of answers."""

import json
import sys
import time

from sentence_transformers import SentenceTransformer  # type: ignore[import-not-found]
from sklearn.linear_model import LogisticRegression

if __name__ == "__main__":
    encoder, head = SentenceTransformer(sys.argv[1], device="cpu"), LogisticRegression(C=100)
    for line in sys.stdin:
        texts, labels = json.loads(line)
        wall, cpu = time.perf_counter(), time.process_time()
        vectors = encoder.encode(texts, normalize_embeddings=True)
        answers = (head.fit(vectors, labels) if labels else head).predict(vectors).tolist()
        print(json.dumps([answers, time.perf_counter() - wall, time.process_time() - cpu]))
        sys.stdout.flush()
