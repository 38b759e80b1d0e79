"""One file for each kind of layer. Importing a file registers the `Layer` classes in it."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
