"""Run by an interpreter that has the flide package: what it makes of each request on stdin."""

import json
import sys

import torch
from flide.api.schema import SystemOneRequest
from flide.formats.template import KNOWN, Template
from transformers import AutoModelForCausalLM, AutoTokenizer


def answer(template, model, body):
    request = SystemOneRequest.model_validate(body)
    try:
        plan = template.plan(request)
    except ValueError:
        return None
    ids = plan.prefix + plan.suffixes[0]
    logits = model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1, template.row_ids]
    [found] = template.finish(request, plan, [[[logits.tolist()]]])[0].answers.values()
    shares = [found.noul, 1 - found.noul] if found.type == "noul" else found.probabilities.values()
    return {"ids": ids, "probabilities": list(shares)}


def main(name, folder):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokenizer, bodies, found = AutoTokenizer.from_pretrained(name), json.load(sys.stdin), {}
    for path in sorted(KNOWN.glob("*.json")):
        config = json.loads(path.read_text().replace("@decision_config.json", "@shipped.json"))
        try:
            template = Template(folder, tokenizer, config)
            found[path.stem] = config, [answer(template, model, body) for body in bodies]
        except (OSError, KeyError):  # It names a file that has no stand-in. We must refuse it.
            found[path.stem] = config, []
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
