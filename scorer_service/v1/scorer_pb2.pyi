from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Readout(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    READOUT_UNSPECIFIED: _ClassVar[Readout]
    READOUT_PLAIN: _ClassVar[Readout]
    READOUT_BALANCED: _ClassVar[Readout]
    READOUT_HEAD: _ClassVar[Readout]
    READOUT_NAMES: _ClassVar[Readout]
    READOUT_AUTO: _ClassVar[Readout]
    READOUT_ENCODER: _ClassVar[Readout]
    READOUT_TEMPLATE: _ClassVar[Readout]
    READOUT_QUESTION_FIRST: _ClassVar[Readout]
    READOUT_SHORTLIST: _ClassVar[Readout]
    READOUT_STATE_FIRST: _ClassVar[Readout]

class FitMethod(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FIT_METHOD_UNSPECIFIED: _ClassVar[FitMethod]
    FIT_METHOD_TEMPERATURE: _ClassVar[FitMethod]
    FIT_METHOD_TEMPERATURE_AND_BIAS: _ClassVar[FitMethod]
    FIT_METHOD_HEAD: _ClassVar[FitMethod]
    FIT_METHOD_TYPE_TEMPERATURE: _ClassVar[FitMethod]
    FIT_METHOD_LEAN: _ClassVar[FitMethod]
    FIT_METHOD_ORDINAL: _ClassVar[FitMethod]
READOUT_UNSPECIFIED: Readout
READOUT_PLAIN: Readout
READOUT_BALANCED: Readout
READOUT_HEAD: Readout
READOUT_NAMES: Readout
READOUT_AUTO: Readout
READOUT_ENCODER: Readout
READOUT_TEMPLATE: Readout
READOUT_QUESTION_FIRST: Readout
READOUT_SHORTLIST: Readout
READOUT_STATE_FIRST: Readout
FIT_METHOD_UNSPECIFIED: FitMethod
FIT_METHOD_TEMPERATURE: FitMethod
FIT_METHOD_TEMPERATURE_AND_BIAS: FitMethod
FIT_METHOD_HEAD: FitMethod
FIT_METHOD_TYPE_TEMPERATURE: FitMethod
FIT_METHOD_LEAN: FitMethod
FIT_METHOD_ORDINAL: FitMethod

class Content(_message.Message):
    __slots__ = ("text", "json")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    text: str
    json: str
    def __init__(self, text: _Optional[str] = ..., json: _Optional[str] = ...) -> None: ...

class EvaluateRequest(_message.Message):
    __slots__ = ("model", "state", "questions", "temperature", "return_prompt_token_ids", "prompt_format_version", "readout", "max_request_tokens", "scan", "part_tokens")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    RETURN_PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    READOUT_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCAN_FIELD_NUMBER: _ClassVar[int]
    PART_TOKENS_FIELD_NUMBER: _ClassVar[int]
    model: str
    state: Content
    questions: _containers.RepeatedCompositeFieldContainer[Question]
    temperature: float
    return_prompt_token_ids: bool
    prompt_format_version: int
    readout: Readout
    max_request_tokens: int
    scan: bool
    part_tokens: int
    def __init__(self, model: _Optional[str] = ..., state: _Optional[_Union[Content, _Mapping]] = ..., questions: _Optional[_Iterable[_Union[Question, _Mapping]]] = ..., temperature: _Optional[float] = ..., return_prompt_token_ids: bool = ..., prompt_format_version: _Optional[int] = ..., readout: _Optional[_Union[Readout, str]] = ..., max_request_tokens: _Optional[int] = ..., scan: bool = ..., part_tokens: _Optional[int] = ...) -> None: ...

class EvaluateStreamRequest(_message.Message):
    __slots__ = ("id", "request")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    id: str
    request: EvaluateRequest
    def __init__(self, id: _Optional[str] = ..., request: _Optional[_Union[EvaluateRequest, _Mapping]] = ...) -> None: ...

class EvaluateStreamResponse(_message.Message):
    __slots__ = ("id", "response", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: str
    response: EvaluateResponse
    error: Error
    def __init__(self, id: _Optional[str] = ..., response: _Optional[_Union[EvaluateResponse, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("reason", "message", "field")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    field: str
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("id", "instructions", "choice", "yes_no", "score", "classifier")
    ID_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTIONS_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    YES_NO_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    CLASSIFIER_FIELD_NUMBER: _ClassVar[int]
    id: str
    instructions: Content
    choice: Choice
    yes_no: YesNo
    score: Score
    classifier: str
    def __init__(self, id: _Optional[str] = ..., instructions: _Optional[_Union[Content, _Mapping]] = ..., choice: _Optional[_Union[Choice, _Mapping]] = ..., yes_no: _Optional[_Union[YesNo, _Mapping]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., classifier: _Optional[str] = ...) -> None: ...

class Choice(_message.Message):
    __slots__ = ("options",)
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    options: _containers.RepeatedCompositeFieldContainer[Option]
    def __init__(self, options: _Optional[_Iterable[_Union[Option, _Mapping]]] = ...) -> None: ...

class Option(_message.Message):
    __slots__ = ("name", "description")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: Content
    def __init__(self, name: _Optional[str] = ..., description: _Optional[_Union[Content, _Mapping]] = ...) -> None: ...

class YesNo(_message.Message):
    __slots__ = ("yes", "no")
    YES_FIELD_NUMBER: _ClassVar[int]
    NO_FIELD_NUMBER: _ClassVar[int]
    yes: Content
    no: Content
    def __init__(self, yes: _Optional[_Union[Content, _Mapping]] = ..., no: _Optional[_Union[Content, _Mapping]] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("levels",)
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    levels: _containers.RepeatedCompositeFieldContainer[Content]
    def __init__(self, levels: _Optional[_Iterable[_Union[Content, _Mapping]]] = ...) -> None: ...

class EvaluateResponse(_message.Message):
    __slots__ = ("model", "answers", "usage", "prompt_format_version")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    model: str
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    usage: Usage
    prompt_format_version: int
    def __init__(self, model: _Optional[str] = ..., answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., prompt_format_version: _Optional[int] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("id", "choice", "yes_no", "score", "label_mass", "prompt_token_ids", "label_token_ids", "readout", "fit_method", "seen_in_fit", "used_encoder", "verdict", "near_miss", "span")
    ID_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    YES_NO_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    LABEL_MASS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LABEL_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    READOUT_FIELD_NUMBER: _ClassVar[int]
    FIT_METHOD_FIELD_NUMBER: _ClassVar[int]
    SEEN_IN_FIT_FIELD_NUMBER: _ClassVar[int]
    USED_ENCODER_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    NEAR_MISS_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    id: str
    choice: ChoiceAnswer
    yes_no: YesNoAnswer
    score: ScoreAnswer
    label_mass: float
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    label_token_ids: _containers.RepeatedCompositeFieldContainer[TokenIds]
    readout: Readout
    fit_method: FitMethod
    seen_in_fit: bool
    used_encoder: bool
    verdict: Verdict
    near_miss: str
    span: Span
    def __init__(self, id: _Optional[str] = ..., choice: _Optional[_Union[ChoiceAnswer, _Mapping]] = ..., yes_no: _Optional[_Union[YesNoAnswer, _Mapping]] = ..., score: _Optional[_Union[ScoreAnswer, _Mapping]] = ..., label_mass: _Optional[float] = ..., prompt_token_ids: _Optional[_Iterable[int]] = ..., label_token_ids: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ..., readout: _Optional[_Union[Readout, str]] = ..., fit_method: _Optional[_Union[FitMethod, str]] = ..., seen_in_fit: bool = ..., used_encoder: bool = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., near_miss: _Optional[str] = ..., span: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("start", "stop", "field")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    field: str
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., field: _Optional[str] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("classifier", "version", "needs_review", "out_of_scope")
    CLASSIFIER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NEEDS_REVIEW_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_SCOPE_FIELD_NUMBER: _ClassVar[int]
    classifier: str
    version: int
    needs_review: bool
    out_of_scope: bool
    def __init__(self, classifier: _Optional[str] = ..., version: _Optional[int] = ..., needs_review: bool = ..., out_of_scope: bool = ...) -> None: ...

class ChoiceAnswer(_message.Message):
    __slots__ = ("choice", "probabilities", "confidence")
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    choice: str
    probabilities: _containers.RepeatedCompositeFieldContainer[OptionProbability]
    confidence: float
    def __init__(self, choice: _Optional[str] = ..., probabilities: _Optional[_Iterable[_Union[OptionProbability, _Mapping]]] = ..., confidence: _Optional[float] = ...) -> None: ...

class OptionProbability(_message.Message):
    __slots__ = ("name", "probability")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    name: str
    probability: float
    def __init__(self, name: _Optional[str] = ..., probability: _Optional[float] = ...) -> None: ...

class YesNoAnswer(_message.Message):
    __slots__ = ("yes", "no")
    YES_FIELD_NUMBER: _ClassVar[int]
    NO_FIELD_NUMBER: _ClassVar[int]
    yes: float
    no: float
    def __init__(self, yes: _Optional[float] = ..., no: _Optional[float] = ...) -> None: ...

class ScoreAnswer(_message.Message):
    __slots__ = ("score", "probabilities", "confidence", "legend")
    SCORE_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    LEGEND_FIELD_NUMBER: _ClassVar[int]
    score: float
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    confidence: float
    legend: _containers.RepeatedCompositeFieldContainer[Content]
    def __init__(self, score: _Optional[float] = ..., probabilities: _Optional[_Iterable[float]] = ..., confidence: _Optional[float] = ..., legend: _Optional[_Iterable[_Union[Content, _Mapping]]] = ...) -> None: ...

class TokenIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("input_tokens",)
    INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    input_tokens: int
    def __init__(self, input_tokens: _Optional[int] = ...) -> None: ...

class ModelsRequest(_message.Message):
    __slots__ = ("with_questions",)
    WITH_QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    with_questions: bool
    def __init__(self, with_questions: bool = ...) -> None: ...

class ModelsResponse(_message.Message):
    __slots__ = ("models", "limits")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    limits: Limits
    def __init__(self, models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("id", "aliases", "description", "release_date", "prompt_format_version", "readout", "fits", "fingerprint")
    ID_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    RELEASE_DATE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    READOUT_FIELD_NUMBER: _ClassVar[int]
    FITS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    id: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    description: str
    release_date: str
    prompt_format_version: int
    readout: Readout
    fits: _containers.RepeatedCompositeFieldContainer[Fit]
    fingerprint: str
    def __init__(self, id: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., description: _Optional[str] = ..., release_date: _Optional[str] = ..., prompt_format_version: _Optional[int] = ..., readout: _Optional[_Union[Readout, str]] = ..., fits: _Optional[_Iterable[_Union[Fit, _Mapping]]] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class Fit(_message.Message):
    __slots__ = ("name", "method", "training_rows", "version", "question")
    NAME_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    TRAINING_ROWS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    method: FitMethod
    training_rows: int
    version: int
    question: Question
    def __init__(self, name: _Optional[str] = ..., method: _Optional[_Union[FitMethod, str]] = ..., training_rows: _Optional[int] = ..., version: _Optional[int] = ..., question: _Optional[_Union[Question, _Mapping]] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_request_bytes", "max_json_depth", "max_questions", "max_options", "max_levels", "max_sequence_tokens", "max_request_tokens", "max_distinct_tokens")
    MAX_REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_JSON_DEPTH_FIELD_NUMBER: _ClassVar[int]
    MAX_QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_LEVELS_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_DISTINCT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    max_request_bytes: int
    max_json_depth: int
    max_questions: int
    max_options: int
    max_levels: int
    max_sequence_tokens: int
    max_request_tokens: int
    max_distinct_tokens: int
    def __init__(self, max_request_bytes: _Optional[int] = ..., max_json_depth: _Optional[int] = ..., max_questions: _Optional[int] = ..., max_options: _Optional[int] = ..., max_levels: _Optional[int] = ..., max_sequence_tokens: _Optional[int] = ..., max_request_tokens: _Optional[int] = ..., max_distinct_tokens: _Optional[int] = ...) -> None: ...

class HealthRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HealthResponse(_message.Message):
    __slots__ = ("serving", "model")
    SERVING_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    serving: bool
    model: str
    def __init__(self, serving: bool = ..., model: _Optional[str] = ...) -> None: ...
