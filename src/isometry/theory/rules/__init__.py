"""The rules of the theory: one `base.LayerRule` for each layer type.

Importing this package imports all of its modules, each of which registers its rules. A new layer
type therefore needs a new module here, and no other change to the theory.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
