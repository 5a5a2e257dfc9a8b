"""What a model's program may use."""

from typing import Literal

from pydantic import Field

from ...core.config import Config


class Limits(Config):
    timeout: float = Field(
        5.0, gt=0, le=3600, description="Seconds that one run of a program may compute or sleep."
    )
    memory_mb: int = Field(
        1024, ge=64, le=2**20, description="The memory of a program's processes and files together."
    )
    processes: int = Field(16, ge=1, le=4096, description="A program's processes and threads together.")
    output_mb: int = Field(
        16, ge=1, le=1024, description="The most that a program may print, or write to one file."
    )
    sandbox: Literal["bubblewrap", "none"] = Field(
        "bubblewrap", description="With none, programs run with your rights, files and network."
    )
