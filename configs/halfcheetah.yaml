# For mappo and happo. It needs gymnasium-robotics. As in HARL, each agent sees the whole body.
env: gymnasium_robotics.mamujoco_v1:parallel_env
env_kwargs:
  scenario: HalfCheetah
  agent_conf: 2x3
  agent_obsk: 3  # null would make it the task of a single agent
  local_categories: [[qpos, qvel], [qpos, qvel], [qpos, qvel], [qpos, qvel]]
reading: {team_reward: true}
frames: 2e6
num_envs: 20
batch: {size: 4000}
minibatch: 500
epochs: 5
hidden: [128, 128]
activation: relu
share_params: false
normalize_observation: true
initial_std: 0.4
lr: 7e-4
entropy_coeff: 0
