"""Runs a Plan's steps in NumPy, giving the bytes that a GPU gives."""

from runtime.cpu.program import Program

__all__ = ["Program"]
