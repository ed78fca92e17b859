"""Execution traces for GPU clusters that you do not have.

    import stg

    stg.estimate(model="llama3-70b", gpus=72).step_time_s
    stg.generate(model="llama3-70b", gpus=72, output="bundle")

The names in `__all__` are the whole public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stg.errors import InputError
from stg.version import __version__

if TYPE_CHECKING:
    from stg.api.capturing import capture, record
    from stg.api.checking import check
    from stg.api.estimating import Estimate, estimate
    from stg.api.explaining import Explanation, explain
    from stg.api.generating import Bundle, generate
    from stg.api.importing import Imported, import_captures
    from stg.api.listing import presets
    from stg.api.measuring import Calibration, Kernels, calibrate, kernels
    from stg.api.planning import Plan, Ranking, plan
    from stg.api.reporting import Collectives, Comparison, Report, collective, compare, report
    from stg.api.simulating import RankTime, Simulation, simulate
    from stg.api.sweeping import SweepResult, sweep
    from stg.api.validating import Finding, Validation, validate
    from stg.api.verifying import Verification, verify

__all__ = [
    "Bundle",
    "Calibration",
    "Collectives",
    "Comparison",
    "Estimate",
    "Explanation",
    "Finding",
    "Imported",
    "InputError",
    "Kernels",
    "Plan",
    "RankTime",
    "Ranking",
    "Report",
    "Simulation",
    "SweepResult",
    "Validation",
    "Verification",
    "__version__",
    "calibrate",
    "capture",
    "check",
    "collective",
    "compare",
    "estimate",
    "explain",
    "generate",
    "import_captures",
    "kernels",
    "plan",
    "presets",
    "record",
    "report",
    "simulate",
    "sweep",
    "validate",
    "verify",
]

# Imported on first use, so that `stg --help` does not wait for numpy.
_MODULES = {
    "estimating": ("Estimate", "estimate"),
    "explaining": ("Explanation", "explain"),
    "checking": ("check",),
    "simulating": ("RankTime", "Simulation", "simulate"),
    "validating": ("Finding", "Validation", "validate"),
    "verifying": ("Verification", "verify"),
    "generating": ("Bundle", "generate"),
    "planning": ("Plan", "Ranking", "plan"),
    "sweeping": ("SweepResult", "sweep"),
    "importing": ("Imported", "import_captures"),
    "capturing": ("capture", "record"),
    "reporting": ("Collectives", "Comparison", "Report", "collective", "compare", "report"),
    "measuring": ("Calibration", "Kernels", "calibrate", "kernels"),
    "listing": ("presets",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"stg.api.{module}"), name)
        raise AttributeError(f"module 'stg' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
