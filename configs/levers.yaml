env: tdmarl/levers
comm: commnet
rounds: 2
frames: 3e6
epochs: 2
critic_input: pool
