"""The prompt file's keys, as far as they can be served exactly."""

import math
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

FORMAT_ID = "flide-template-v1"
Type = Literal["choice", "noul", "score"]
Side = Literal["false", "true"]
TYPES: tuple[Type, ...] = get_args(Type)
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Message(_Strict):
    role: str
    content: str


class Tier(_Strict):
    upto: int | None = None
    labels: str | list[str]


class Curve(_Strict):
    """log T = a + b ln(options)"""

    a: float
    b: float = 0


LabelSet = str | list[str] | list[Tier]


class PromptConfig(_Strict):
    format_id: Literal["flide-template-v1"]
    match: Any = None  # Which checkpoints it was written for. It changes no answer.
    messages: list[Message] = []
    prompt: str | None = None
    reply: str = ""
    thinking: bool = False
    labels: LabelSet | dict[Type | Literal["default"], LabelSet] = "A-Z+"
    label_ids: list[Annotated[int, Field(ge=0)]] | None = None
    label_tokens: Literal["standalone", "joint"] | None = None
    label_forms: list[str] = []
    head: Literal["output"] = "output"
    softcap: bool = True
    temperature: Positive | dict[Type | Literal["default"], Positive | Curve] = 1.0
    noul: tuple[Side, Side] = ("false", "true")
    noul_text: dict[Side, Any] = {}
    types: list[Type] = Field(list(TYPES), min_length=1)
    max_options: int = 256
    max_prompt_tokens: int = 32_768

    @model_validator(mode="after")
    def _is_consistent(self) -> "PromptConfig":
        if bool(self.messages) == (self.prompt is not None):
            raise ValueError("it needs either messages or prompt")
        if self.noul[0] == self.noul[1]:
            raise ValueError("noul must list false and true once each")
        if self.label_tokens == "joint" and (self.label_forms or self.label_ids):
            raise ValueError("joint labels take neither label_forms nor label_ids")
        return self

    def tiers(self, type_: Type) -> list[Tier]:
        found = self.labels
        if isinstance(found, dict):
            found = found.get(type_, found.get("default", "A-Z+"))
        listed: Any = found
        return listed if listed and isinstance(listed[0], Tier) else [Tier(labels=listed)]

    def temperature_for(self, type_: Type, options: int) -> float:
        found: Any = self.temperature
        if isinstance(found, dict):
            found = found.get(type_, found.get("default", 1.0))
        return (
            math.exp(found.a + found.b * math.log(options)) if isinstance(found, Curve) else found
        )
