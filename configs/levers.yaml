env: tdmarl/levers
comm: attention
comm_kwargs: {heads: 4}
rounds: 2
activation: relu
frames: 1.5e6
epochs: 2
critic_input: pool
entropy_coeff: 0.003
lmbda: 0.9
compile: true
