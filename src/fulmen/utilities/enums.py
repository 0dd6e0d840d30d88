"""Enumerations that compare equal to their strings."""

from enum import Enum
from typing import Any


class LightningEnum(str, Enum):
    """A string enumeration that ignores letter case."""

    @classmethod
    def from_str(cls, value: str) -> Any:
        """The member of this name or value, or None."""
        return next((member for member in cls if value.lower() in (member.name.lower(), member.value.lower())), None)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and self.lower() == other.lower())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.lower())


class GradClipAlgorithmType(LightningEnum):
    """How gradients are clipped."""

    VALUE = "value"
    NORM = "norm"

    @classmethod
    def supported_types(cls) -> list[str]:
        """The values that `gradient_clip_algorithm` takes."""
        return [member.value for member in cls]

    @classmethod
    def supported_type(cls, val: str) -> bool:
        """Whether `val` is one of them."""
        return val in cls.supported_types()
