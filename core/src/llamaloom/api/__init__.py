"""What users import."""

from .llama import Llama

__all__ = ["Llama"]
