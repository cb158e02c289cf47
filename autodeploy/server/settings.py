"""What the server's operator chooses. Requests can change none of it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    name: str  # of the model, as clients give it
    host: str = "127.0.0.1"  # where it listens
    api_key: str | None = field(default=None, repr=False)
    response_template: dict[str, Any] | None = None  # in place of the tokenizer's
    max_body_bytes: int = 8 << 20
    max_n: int = 128
    max_prompts: int = 256
    max_queue: int = 2048  # open completions, running or waiting
    stall_seconds: float = 120.0
    shutdown_seconds: float = 25.0
