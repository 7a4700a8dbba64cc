# The hard level as TarMAC has it, with two rounds of messages.
env: tdmarl/traffic_junction
env_kwargs: {level: hard, length: 18, max_cars: 20, add_rate: 0.05, max_steps: 80, vision: 1}
comm: attention
comm_kwargs: {heads: 4}
rounds: 2
algo: ippo
frames: 1.2e6
num_envs: 128
batch: {size: 2048}
minibatch: 128
epochs: 2
compile: true
activation: relu
lmbda: 0.5
entropy_coeff: 0.04
clip_reward: 5
value_start: false
