"""Molecular dynamics with SevenNet, MACE and NequIP models, in ASE and in LAMMPS."""

from typing import TYPE_CHECKING, Any

from .lammps import attach

if TYPE_CHECKING:
    from .calculator import Calculator

__all__ = ["Calculator", "attach"]


def __getattr__(name: str) -> Any:
    """`Calculator` needs ASE, which is imported only when that is used."""
    if name != "Calculator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .calculator import Calculator

    return Calculator
