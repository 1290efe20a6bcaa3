"""What a Python cell shows in a sandbox of E2B's protocol, beside the usual forms. It imports nothing of Hutch's."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any, Callable


def forms(value: Any) -> dict[str, Any]:
    """A table by its columns; and a figure's data, if E2B's own package for that is installed."""
    with contextlib.suppress(Exception):
        if _is_a(value, "pandas", "DataFrame"):
            columns = value.to_dict(orient="list").items()
            return {"e2b/data": {str(name): [_plain(cell) for cell in cells] for name, cells in columns}}
        if _is_a(value, "matplotlib.figure", "Figure"):
            return {"e2b/chart": importlib.import_module("e2b_charts").chart_figure_to_dict(value)}
    return {}


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _plain(cell: Any) -> Any:
    return cell.isoformat() if hasattr(cell, "isoformat") else cell


def patch_pillow(module: Any, display: Callable[[Any], object]) -> None:
    """A picture that is shown, or saved under a name, is a result."""
    save = module.Image.save

    def save_and_show(image: Any, fp: Any, *more: Any, **options: Any) -> None:
        save(image, fp, *more, **options)
        if isinstance(fp, str):
            display(image)

    module.Image.save = save_and_show
    module.Image.show = lambda image, *_, **__: display(image)
