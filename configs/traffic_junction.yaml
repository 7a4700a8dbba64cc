# The easy level as TarMAC has it: cars see the cells around them.
env: tdmarl/traffic_junction
env_kwargs: {vision: 1}
comm: attention
comm_kwargs: {heads: 4}
frames: 1e6
compile: true
critic_input: attention
activation: relu
epochs: 4
gamma: 0.9
lmbda: 0.7
entropy_coeff: 0.02
clip_reward: 2
value_start: false
