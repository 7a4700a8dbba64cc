# The medium level as IC3Net's paper has it: a car sees only its own cell.
env: tdmarl/traffic_junction
env_kwargs: {level: medium, length: 14, max_cars: 10, add_rate: 0.2, max_steps: 40}
comm: graph
comm_kwargs: {radius: 3, relative: true, aggregate: sum, size: 64}
rounds: 2
critic_input: channel
frames: 1e6
num_envs: 128
batch: {size: 5120}
minibatch: 320
epochs: 2
activation: relu
gamma: 0.97
lmbda: 0.8
entropy_coeff: 0.03
entropy_schedule: linear
lr: 0.0015
normalize_advantage: batch
compile: false # an eager run leaves out the empty slots, which is faster here
