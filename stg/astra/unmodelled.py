"""The settings that stg's engine does not follow."""

import json

from stg.astra.config import ALGORITHM_KEYS, Settings, System
from stg.astra.node_checks import MEMORY_KINDS
from stg.astra.setting_checks import KNOWN_KEYS
from stg.astra.uses import Use
from stg.collectives import Collective
from stg.trace.trace import Trace


def unmodelled_settings(settings: Settings, trace: Trace, uses: list[Use]) -> list[str]:
    """Those that could change this trace's time, and that stg's engine does not follow."""
    system = settings.system or System()
    named = [f"the setting {str(key)!r}" for key in system.values if key not in KNOWN_KEYS]
    if system.mode == "replay-only":
        return named
    if settings.backend != "analytical":
        named.append(f"the {settings.backend} backend")
    for key, usual in (("active-chunks-per-dimension", 1), ("preferred-dataset-splits", 1), ("model-shared-bus", 0)):
        if uses and system.number(key, usual) != usual:
            named.append(f"{key} {system.values[key]}")
    for use in uses:
        names = system.algorithms(use.collective)
        modelled = [["ring"], ["direct1"]] if use.collective is Collective.ALL_TO_ALL else [["ring"]]
        if names not in modelled and (len(names) < 2 or use.members == trace.ranks):
            named.append(f"{ALGORITHM_KEYS[use.collective]} {json.dumps(names)}")
    uses_memory = any(work.kind in MEMORY_KINDS for cohort in trace.cohorts for work in cohort.template.works)
    if uses_memory and settings.memory and settings.memory.kind != "PER_NPU_MEMORY_EXPANSION":
        named.append(f"memory-type {settings.memory.kind}")
    return list(dict.fromkeys(named))
