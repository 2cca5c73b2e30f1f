"""Runs opgraph plans, on an NVIDIA GPU or on the CPU."""

from runtime.engine import Engine, execute

__all__ = ["Engine", "execute"]
