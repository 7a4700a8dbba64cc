# The settings of JaxMARL's own recurrent MAPPO script. smax.yaml is much cheaper.
env: jaxmarl/smax/2s3z
frames: 1e7
num_envs: 128
batch: {size: 16384}
hidden: [128, 128]
activation: relu
memory: gru
critic_memory: gru
sequence_length: 128
epochs: 4
minibatch: 4096
lr: 0.002
lmbda: 0.95
entropy_coeff: 0
clip_value: 0.2
critic_coeff: 0.5
max_grad_norm: 0.25
