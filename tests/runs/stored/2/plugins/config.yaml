env: own_parts:Repeat
hidden:
- 4
activation: tanh
share_params: true
agent_index: false
memory: none
sequence_length: 16
normalize_observation: false
critic_input: auto
lr: 0.002
lr_schedule: linear
max_grad_norm: 1.0
gamma: 0.99
epochs: 1
minibatch: 12
remainder: spread
lmbda: 0.9
clip_epsilon: 0.2
clip_value: null
entropy_coeff: 0.003
critic_coeff: 1.0
critic_memory: none
normalize_value: true
value_start: true
normalize_advantage: agent
target_kl: null
replay_ratio: null
updates_per_batch: null
n_steps: null
burn_in: 4
tau: 0.05
target_every: null
exploration_start: 1.0
exploration_end: 0.05
exploration_share: 0.2
double: true
dueling: true
critics: null
alpha: 0.1
target_entropy: null
policy_delay: 1
smoothing: 0.0
algo: own_parts:Predicting
algo_kwargs: {}
encoder: own_parts:Encoder
encoder_kwargs: {}
comm: own_parts:Loudest
comm_kwargs: {}
message_size: null
message_loss: 0.0
rounds: 1
comm_delay: null
hears: null
detach: []
frozen: false
workers: 0
backend: process
sync: true
max_lag: null
ray_address: null
worker_timeout: 600.0
worker_restarts: 3
env_kwargs: {}
num_envs: 2
groups: null
max_agents: null
reading:
  byte_max: null
  channels: auto
  position: null
  action_mask: null
  team: null
  drop: []
  max_entities: null
  max_edges: null
  reward_weights: null
  team_reward: false
  version: 2
transforms:
- class_path: torchrl.envs:CatFrames
  init_args:
    N: 2
    dim: -1
    in_keys:
    - - agents
      - observation
info_metrics:
- prize
shared_reward: none
team: all
credit_after_exit: false
clip_reward: null
normalize_reward: false
per_group: {}
frames: 24
batch:
  size: 24
  unit: env_steps
  min_per_group: null
  lockstep: true
  together: []
  until_episode_end: false
  max_env_steps: null
replay:
  size: 100000
  warmup: 1000
  alpha: 0.0
  beta: 0.4
  storage: device
train_every: 1
stop:
  agent_steps: null
  episodes: null
  seconds: null
  target_return: null
  cutoff: null
  window: 100
eval:
  every: 24
  episodes: 2
  steps: null
  sample: false
  env_kwargs:
    prize: 3.0
hooks:
- class_path: own_parts:Schedule
  init_args: {}
best_metric: info/eval_prize
best_mode: max
checkpoint_seconds: 300.0
init_from: null
seed: 0
device: cpu
compile: false
precision: fp32
logger: none
progress: false
