"""VMAS scenarios as TorchRL envs, with batched resets."""

from tdmarl.envs._vmas.build import SCENARIOS, from_env, from_scenario, scenario_class

__all__ = ["SCENARIOS", "from_env", "from_scenario", "scenario_class"]
