"""The losses that training can minimize, each a function of the log-probabilities of the supervised tokens.

The objective NAME is the class in `NAME.py`. Commands read its traits before they load a model, so no module here
imports torch until a loss is computed.
"""

from importlib import import_module

from lora_ops.choices import ObjectiveChoice, ObjectiveName
from lora_ops.objectives.interface import DataKind, Objective

DEFAULT_OBJECTIVES: dict[DataKind, ObjectiveName] = {"replies": "sft", "pairs": "dpo"}
"""The objective that `auto` chooses for each kind of data."""


def objective_class(name: ObjectiveName) -> type[Objective]:
    """Return the class of the objective with this name, such as `Dpo` in `dpo.py` for "dpo"."""
    module = import_module(f"{__name__}.{name}")
    found: type[Objective] = getattr(module, name.capitalize())
    return found


def samples_replies(name: ObjectiveChoice) -> bool:
    """Return whether an objective trains on the model's own replies. The data alone never chooses such a one."""
    return name != "auto" and objective_class(name).data_kind == "prompts"
