"""A use of every op, each with an independent NumPy formula. A module here lists `SAMPLES`."""

import importlib
import pkgutil


def all_samples():
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "sample"]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return [sample for module in modules for sample in module.SAMPLES]
