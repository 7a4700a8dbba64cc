# The hard level as TarMAC has it. Each car hears the cars within 3 cells, in two rounds.
env: tdmarl/traffic_junction
env_kwargs: {level: hard, length: 18, max_cars: 20, add_rate: 0.05, max_steps: 80, vision: 1}
comm: graph
comm_kwargs: {radius: 3, relative: true, aggregate: sum, size: 64}
rounds: 2
critic_input: channel
frames: 3e6
num_envs: 128
batch: {size: 5120}
minibatch: 320
epochs: 2
activation: relu
gamma: 0.97
lmbda: 0.7
entropy_coeff: 0.1
entropy_schedule: linear
lr: 0.0015
normalize_advantage: batch
compile: false # an eager run leaves out the empty slots, which is faster here
