"""Models whose list was fixed before `infer` ran on any of them.

Each module of this package lists its models in `PROBLEMS`.
"""

import importlib
import pkgutil

HELD_OUT_PROBLEMS = {
    create_problem.__name__.removeprefix("create_"): create_problem
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for create_problem in importlib.import_module(module.name).PROBLEMS
}
