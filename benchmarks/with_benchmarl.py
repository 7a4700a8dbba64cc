"""A workload in BenchMARL 1.5.2, which needs an environment of its own. The last line is JSON."""

import argparse
import json
import tempfile
import time

from benchmarl.algorithms import IppoConfig, MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from workloads import AGENTS, EPOCHS, LR, WIDTH, Workload, parse


class Clock(Callback):
    def __init__(self) -> None:
        super().__init__()
        self.finished: list[float] = []

    def on_train_end(self, training_td: object, group: str) -> None:
        self.finished.append(time.perf_counter())


def env_steps_per_second(work: Workload, folder: str) -> float:
    task = VmasTask[work.scenario.upper()].get_from_yaml()
    task.config = {"max_steps": work.episode_limit, "n_agents": AGENTS}
    algorithm = (MappoConfig if work.central_critic else IppoConfig).get_from_yaml()
    algorithm.entropy_coef = 1e-4
    model = MlpConfig.get_from_yaml()
    model.num_cells = [WIDTH, WIDTH]
    config = ExperimentConfig.get_from_yaml()
    vars(config).update(
        dict.fromkeys(("sampling_device", "train_device", "buffer_device"), work.device),
        prefer_continuous_actions=work.continuous,
        lr=LR,
        max_n_frames=work.batch * work.batches,
        on_policy_collected_frames_per_batch=work.batch,
        on_policy_n_envs_per_worker=work.envs,
        on_policy_n_minibatch_iters=EPOCHS,
        on_policy_minibatch_size=work.minibatch,
        evaluation=False,
        loggers=[],
        create_json=False,
        save_folder=folder,
    )
    clock = Clock()
    Experiment(task, algorithm, model, work.seed, config, callbacks=[clock]).run()
    return work.batch * (work.batches - 1) / (clock.finished[-1] - clock.finished[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rate = env_steps_per_second(parse(argparse.ArgumentParser())[0], scratch)
    print(json.dumps({"env_steps_per_second": rate}))
