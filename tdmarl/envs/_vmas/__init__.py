"""VMAS scenarios as TorchRL envs, with batched resets."""

from tdmarl.envs._vmas.build import COMPILING, SCENARIOS, from_env, from_scenario, scenario_class

__all__ = ["COMPILING", "SCENARIOS", "from_env", "from_scenario", "scenario_class"]
