# Each entry is a training config, and may say how it is evaluated.
navigation: &navigation
  env: vmas/navigation
  env_kwargs: {n_agents: 3, max_steps: 100}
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
  frames: 150000
  critic_input: team
  batch: {size: 2048}
  evaluation: {episodes: 48, sample: true}
lifeboat: &lifeboat
  env: tdmarl/lifeboat
  frames: 100000
lifeboat_credit: {<<: *lifeboat, credit_after_exit: true}
