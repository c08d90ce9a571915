"""The OpenAPI document, generated from each format's models and its table of statuses."""

from collections import defaultdict
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema

from rest_bridge.descriptions import describe
from scorer_service.errors import ScorerError
from scorer_service.formats.json_bodies import Format, Json


def document(formats: Mapping[str, Format]) -> Json:
    models: list[Any] = [(format_.REQUEST, "validation") for format_ in formats.values()]
    models += [(format_.RESPONSE, "serialization") for format_ in formats.values()]
    references, schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")
    paths: Json = {}
    for path, format_ in formats.items():
        request = _json(schema=references[format_.REQUEST, "validation"], example=format_.EXAMPLE)
        response = _json(schema=references[format_.RESPONSE, "serialization"])
        paths[path] = {
            "post": {
                "summary": (format_.__doc__ or "").partition(":")[0],
                "requestBody": {"required": True, **request},
                "responses": {
                    "200": {"description": "The answers", **response},
                    **_errors(format_),
                },
            }
        }
    paths["/v1/classify"]["post"]["description"] = (
        "A classifier is made from your labels by `scorer fit`, and served from the folder that "
        "`SCORER_FITS` names. `GET /v1/classifiers` lists the names to use. With `scan`, a state "
        "of any length is read in parts; `questions` takes questions that are no classifier."
    )
    models_ = {"200": "`models`, a list of name, description and release_date", "401": "Wrong key"}
    paths["/v1/models"] = _get("The served model", models_)
    listed = {
        "200": "`classifiers`: by name, the live `version` and its `question`",
        "401": "Wrong key",
    }
    paths["/v1/classifiers"] = _get("The served classifiers", listed)
    health = {"200": "`status` and `model`", "503": "Not serving"}
    paths["/health"] = _get("Whether the scorer can answer", health, security=[])
    return {
        "openapi": "3.1.0",
        "info": {"title": "scorer-service", "version": version("scorer-service")},
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "schemas": describe(schemas["$defs"]),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _errors(format_: Format) -> Json:
    reasons = defaultdict(list)
    for reason, status in format_.STATUSES.items():
        by_name = reason == "UNKNOWN_CLASSIFIER" and "classifiers" not in format_.EXAMPLE
        if reason not in ("NO_ROUTE", "WRONG_METHOD") and not by_name:
            reasons[status].append(reason)
    return {
        str(status): {
            "description": ", ".join(names).replace("_", " ").capitalize(),
            **_json(example=format_.error_body(ScorerError(names[0], "what went wrong"), status)),
        }
        for status, names in sorted(reasons.items())
    }


def _get(summary: str, responses: Mapping[str, str], **more: object) -> Json:
    described = {status: {"description": text, **_json()} for status, text in responses.items()}
    return {"get": {"summary": summary, "responses": described, **more}}


def _json(**media: object) -> Json:
    return {"content": {"application/json": media}}
