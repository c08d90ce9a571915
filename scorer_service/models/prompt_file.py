"""Finds and reads a checkpoint's prompt file, or says why its weights cannot be served exactly."""

import os
from pathlib import Path, PurePath
from typing import Any

from pydantic import ValidationError

from scorer_service.errors import SetupError
from scorer_service.judging.readouts.template.config import FORMAT_ID, PromptConfig
from scorer_service.judging.readouts.template.readout import Template
from scorer_service.models.source import PROMPT_FILE, ModelSource, read_json
from scorer_service.settings import Settings

# Their values are templates or patterns, in which an @ is only text.
LITERAL_KEYS = ("messages", "prompt", "match")


def load_template(
    source: ModelSource, settings: Settings, tokenizer: Any, model: Any
) -> Template | None:
    """`model` is the model's config, or None where that is on another server."""
    shipped = next(filter(os.path.lexists, (f / PROMPT_FILE for f in source.folders)), None)
    if shipped:
        _require_our_pass(read_json(shipped), str(shipped))
    if not (path := settings.prompt or shipped):
        return None
    if settings.readout != "auto":
        raise SetupError(f"these weights are served on the prompt in {path}; unset SCORER_READOUT")
    content = read_json(path)
    if content.get("format_id") != FORMAT_ID:
        raise SetupError(
            f"{path} is not in the {FORMAT_ID} format. Name a file that is with SCORER_PROMPT"
        )
    try:
        _require_our_pass(content, "it")
        _require_our_pass(model.to_dict() if model else {}, "the model's config")
        config = _config(content, source)
        if not config.softcap and getattr(
            model and model.get_text_config(), "final_logit_softcapping", model is None
        ):
            raise SetupError("it reads the logits without the model's soft cap")
        return Template(config, tokenizer)
    except SetupError as error:
        raise SetupError(f"cannot serve the prompt in {path}: {error}") from None


def _require_our_pass(content: dict[str, Any], subject: str) -> None:
    if content.get("attention_mode", "causal") != "causal" or content.get("block_bidirectional"):
        raise SetupError(f"{subject} asks for attention that is not causal, which we do not run")
    if content.get("format_id") == FORMAT_ID and content.get("head", "output") != "output":
        raise SetupError(f"{subject} needs a head of its own, and we read only the output layer")


def _config(content: dict[str, Any], source: ModelSource) -> PromptConfig:
    if "state" in content:
        raise SetupError("it cuts the state to a budget, and we never cut a state")
    values = {
        key: value if key in LITERAL_KEYS else _resolved(value, source.folders)
        for key, value in content.items()
        if key not in ("attention_mode", "block_bidirectional")
    }
    if source.temperatures:
        own = values.get("temperature", 1.0)
        values["temperature"] = (
            own if isinstance(own, dict) else {"default": own}
        ) | source.temperatures
    try:
        return PromptConfig.model_validate(values)
    except ValidationError as error:
        raise SetupError(_problem(error)) from None


def _problem(error: ValidationError) -> str:
    """Each form that a key may take has its error. The deepest is of the form that was meant."""
    problems = error.errors()
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            return f"it has the unknown key {problem['loc'][-1]!r}"
        if "[key]" in problem["loc"]:
            return f"it has the unknown key {problem['input']!r} in {problem['loc'][0]}"
    problem = max(problems, key=lambda problem: len(problem["loc"]))
    return ": ".join(map(str, [*problem["loc"][:1], problem["msg"]]))


def _resolved(value: Any, folders: tuple[Path, ...]) -> Any:
    """With each "@file#a.b" replaced by that key of a JSON file in the checkpoint."""
    if isinstance(value, dict):
        return {key: _resolved(inner, folders) for key, inner in value.items()}
    if isinstance(value, list):
        return [_resolved(inner, folders) for inner in value]
    if not isinstance(value, str) or not value.startswith("@"):
        return value
    name, _, keys = value[1:].partition("#")
    found = [(folder, folder / name) for folder in folders if (folder / name).is_file()]
    leaves = PurePath(name).is_absolute() or ".." in PurePath(name).parts
    if leaves or not all(_lies_within(path, folder) for folder, path in found):
        raise SetupError(f"{value} lies outside the checkpoint")
    if not found:
        raise SetupError(f"{value} names no file of the checkpoint")
    content: Any = read_json(found[0][1], object)
    try:
        for key in filter(None, keys.split(".")):
            content = content[key]
    except (KeyError, TypeError):
        raise SetupError(f"{value} names a key that the file lacks") from None
    return content


def _lies_within(path: Path, folder: Path) -> bool:
    """In Hugging Face's cache, a snapshot's files link to blobs of the whole cache."""
    root = folder.resolve()
    return path.resolve().is_relative_to(
        root.parents[2] if root.parent.name == "snapshots" else root
    )
