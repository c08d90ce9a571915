"""Every setting: from a flag, else the environment, else `.env`. See docs/settings.md."""

from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_data_path
from pydantic import AliasChoices, Field, HttpUrl, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from scorer_service.errors import SetupError
from scorer_service.judging.questions import ReadoutName

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Annotated[float, Field(gt=0, le=10**6)]
Count = Annotated[int, Field(gt=0, lt=2**31)]
Port = Annotated[int, Field(ge=0, le=65535)]

# The names that clients of the hosted services send unless told otherwise.
HOSTED_NAMES = [
    "jev-latest",
    "jev-preview",
    "jev-1.13.0",
    "jev-1.14.0",
    "necro-qwen3.5-0.8b",
    "deepseek/deepseek-v4.1-flash",
    "gpt-6-luna",
    "default",
]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SCORER_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
    )

    host: str = "127.0.0.1"
    port: Port = 8000
    grpc_port: Port = 50051
    metrics_port: Port | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    target: str | None = None
    api_key: SecretStr | None = Field(
        None, validation_alias=AliasChoices("SCORER_API_KEY", "NECRO_API_KEY")
    )
    data_dir: Path = Field(default_factory=lambda: user_data_path("scorer-service"))
    database_url: SecretStr | None = None
    proxy_secret: SecretStr | None = Field(None, min_length=16)

    model: str | None = None
    revision: str | None = None
    chat_template: Path | None = None
    prompt: Path | None = None
    adapter: str | None = None
    fits: Path | None = None
    model_id: str | None = None
    model_aliases: Annotated[list[str], NoDecode] = HOSTED_NAMES
    engine: Literal["auto", "tree", "reference", "vllm"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    batch_tokens: Count | None = None
    cache_bytes: int | None = Field(None, ge=0)
    vllm_url: HttpUrl | None = None
    vllm_api_key: SecretStr | None = None
    vllm_concurrency: Count = 64

    readout: ReadoutName = "auto"
    encoder: str = "sentence-transformers/all-MiniLM-L12-v2"
    tuned_bytes: int = Field(2**29, ge=0)
    temperature: Positive = 1.0
    choice_temperature: Positive | None = None
    noul_temperature: Positive | None = None
    score_temperature: Positive | None = None

    max_sequence_tokens: Count = 32_768
    max_request_tokens: Count = 33_554_432
    queue_tokens: Count | None = None
    queue_bytes: Count = 16 * 2**20
    timeout_s: Seconds = 140
    upload_timeout_s: Seconds = 30
    lease_s: Seconds = 30

    @property
    def has_language_model(self) -> bool:
        return (self.model or "").lower() != "none"

    @field_validator("model_aliases", mode="before")
    @classmethod
    def _split_at_commas(cls, value: object) -> object:
        if isinstance(value, str):
            return [name.strip() for name in value.split(",") if name.strip()]
        return value

    @field_validator("data_dir", "fits", "chat_template", "prompt", "tls_cert", "tls_key", "tls_ca")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    @field_validator("api_key", "proxy_secret", "vllm_api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not all("!" <= char <= "~" for char in key.get_secret_value()):
            raise ValueError("must be printable ASCII without spaces")
        return key


def load_settings(**flags: Any) -> Settings:
    """Flags that were not given are None."""
    if flags.get("model"):  # It asks for this model, whatever server the environment names.
        flags["target"] = ""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except UnicodeDecodeError:
        raise SetupError(".env is not UTF-8; save it as UTF-8") from None
    except ValidationError as error:
        problems = (
            f"SCORER_{str(problem['loc'][0]).upper().removeprefix('SCORER_')}: {problem['msg']}"
            for problem in error.errors()
        )
        raise SetupError("; ".join(problems)) from None
