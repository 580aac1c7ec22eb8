"""Regard depends on no framework, so each binding says what it needs."""

from importlib.util import find_spec


def require(package: str, binding: str) -> None:
    if find_spec(package) is None:
        raise ModuleNotFoundError(f"{binding} needs {package}: pip install {package}", name=package)
