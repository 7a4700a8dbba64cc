# Each entry is a training config, and may say how it is evaluated.
navigation: &navigation
  env: vmas/navigation
  env_kwargs: {n_agents: 3, max_steps: 100}
spread:
  env: vmas/simple_spread
balance:
  env: vmas/balance
speaker_listener:
  env: mpe2.simple_speaker_listener_v4:parallel_env

cartpole: &cartpole
  env: gym/CartPole-v1
  frames: 150000
  evaluation: {episodes: 100}
knights_archers_zombies:
  env: pettingzoo/butterfly/knights_archers_zombies-v11
  frames: 100000
  algo: ippo
  activation: relu
  normalize_observation: true
  lr: 0.0007
  epochs: 4
  gamma: 0.98
  entropy_coeff: 0.005
  batch: {size: 2048}
  evaluation: {episodes: 48, sample: true}
lifeboat: &lifeboat
  env: tdmarl/lifeboat
  frames: 100000
lifeboat_credit: {<<: *lifeboat, credit_after_exit: true}

goal_swap_none: &goal_swap
  env: tdmarl/goal_swap
  evaluation: {episodes: 10000}
goal_swap_concat: {<<: *goal_swap, comm: concat}
goal_swap_attention: {<<: *goal_swap, comm: attention, agent_index: true}
levers_none: &levers
  env: tdmarl/levers
  frames: 600000
  epochs: 2
  critic_input: pool
  evaluation: {episodes: 10000}
levers_commnet: {<<: *levers, comm: commnet, rounds: 2}
switch_riddle_none: &switch_riddle
  env: tdmarl/switch_riddle
  frames: 600000
  epochs: 4
  entropy_coeff: 0.02
  memory: gru
  critic_memory: gru
  evaluation: {episodes: 100000}
switch_riddle_dial: {<<: *switch_riddle, comm: dial}
traffic_junction_none: &traffic_junction
  env: tdmarl/traffic_junction
  frames: 1000000
  memory: gru
  critic_input: attention
  epochs: 4
  sequence_length: 4
  gamma: 0.9
  lmbda: 0.7
  activation: relu
  entropy_coeff: 0.02
  clip_reward: 2
  value_start: false
  evaluation: {episodes: 5000}
traffic_junction_attention: {<<: *traffic_junction, comm: attention, comm_kwargs: {heads: 4}}

two_step_qmix: {env: tdmarl/two_step, algo: qmix}
two_step_vdn: {env: tdmarl/two_step, algo: vdn}
cartpole_dqn: {env: gym/CartPole-v1, algo: iql, evaluation: {episodes: 100}}
goal_swap_iql: {<<: *goal_swap, algo: iql, comm: concat}
goal_swap_iql_none: {<<: *goal_swap, algo: iql}
goal_swap_qmix: {<<: *goal_swap, algo: qmix, comm: concat}
goal_swap_qmix_none: {<<: *goal_swap, algo: qmix}
goal_swap_masac: {<<: *goal_swap, algo: masac, comm: concat}
goal_swap_masac_none: {<<: *goal_swap, algo: masac}
navigation_masac: {<<: *navigation, algo: masac}
navigation_maddpg: {<<: *navigation, algo: maddpg}
traffic_junction_iql: {env: tdmarl/traffic_junction, algo: iql, comm: attention, evaluation: {episodes: 5000}}

mpe_spread:
  env: mpe2.simple_spread_v4:parallel_env
  frames: 60000
  batch: {size: 2048}
  epochs: 4
  evaluation: {episodes: 200}
goal_swap_short: {<<: *goal_swap, comm: concat, frames: 150000}
