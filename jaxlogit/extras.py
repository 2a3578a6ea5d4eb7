"""Optional dependencies."""

import importlib
from types import ModuleType

_REQUIREMENTS = {
    "formulaic": "formulaic>=1.2.2",
    "matplotlib": "matplotlib>=3.9",
    "pandas": "pandas",
    "sklearn": "scikit-learn>=1.9",
}


def require(module: str, user: str) -> ModuleType:
    # The command names the package itself: "jaxlogit[extra]" would fetch an unrelated project from PyPI.
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f'{user} needs {module}. Install it with: pip install "{_REQUIREMENTS[module]}"') from error
