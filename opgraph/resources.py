"""The example graphs and the schema that ship with opgraph."""

from __future__ import annotations

from pathlib import Path

from opgraph.errors import Error, did_you_mean

_PACKAGE = Path(__file__).parent


def path(name: str) -> Path:
    """Where a shipped file or folder is, such as "graphs/mlp.og" or "schemas"."""
    # A wheel has them inside the package; a checkout, and so an editable install, has them beside it.
    root = _PACKAGE if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parent
    folders = [root / "graphs", root / "schemas"]
    shipped = {p.relative_to(root).as_posix(): p for folder in folders for p in (folder, *folder.glob("*"))}
    if (found := shipped.get(Path(name).as_posix())) is None:
        raise Error(f"opgraph ships no file {name}", hint=did_you_mean(name, shipped))
    return found
