"""`runtime` is a common name, so a user's own module may hide our package."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import opgraph
from opgraph.errors import Error

OURS = (Path(opgraph.__file__).parent.parent / "runtime").resolve()


def require_our_runtime() -> None:
    if (found := imported_runtime()) not in (OURS, None):
        raise Error(f"{found} hides opgraph's runtime package", hint="rename it")


def imported_runtime() -> Path | None:
    """What `import runtime` gives in this process, found without running it."""
    spec = importlib.util.find_spec("runtime")
    if spec is None or spec.origin is None:
        return None
    origin = Path(spec.origin)
    return (origin.parent if origin.stem == "__init__" else origin).resolve()


def runtime_in(folder: Path) -> Path | None:
    """What `import runtime` gives a script in `folder`, unless that is a checkout of opgraph."""
    if (folder / "opgraph" / "__init__.py").is_file():
        return None
    if (folder / "runtime" / "__init__.py").is_file():
        return (folder / "runtime").resolve()
    return (folder / "runtime.py").resolve() if (folder / "runtime.py").is_file() else None
