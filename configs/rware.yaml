# RWARE's tiny-4ag.
env: jumanji/RobotWarehouse-v0
env_kwargs:
  generator:
    {shelf_rows: 1, shelf_columns: 3, column_height: 8, num_agents: 4, sensor_range: 1, request_queue_size: 4}
frames: 1.2e6
num_envs: 256
batch: {size: 16384}
algo: ippo
hidden: [128, 128]
activation: relu
normalize_observation: true
epochs: 3
minibatch: 2048
lr: 0.002
entropy_coeff: 0.01
compile: true
precision: bf16
