# Each agent sends its goal in two numbers of 4 bits.
env: tdmarl/goal_swap
frames: 300000
comm: concat
message_size: 2
link: {bits: 8}
entropy_coeff: 0.003
lmbda: 0.9
