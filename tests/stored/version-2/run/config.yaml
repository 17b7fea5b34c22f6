model:
  path: model
  dtype: float32
data:
  train:
  - path: many.jsonl.gz
    weight: 2.0
    config: null
    split: null
  - few.csv
  eval: null
  columns: {}
  system_prompt: null
  chat_template_kwargs: {}
  max_prompt_tokens: 30
  vet_all: false
rewards:
- weight: 1.0
  timeout: 300.0
  workers: 1
  type: python
  function: reward.py:length
algorithm:
  name: ppo
  reward_scale: running
  reward_clip: null
  keep_best: null
  filters: []
  gamma: 1.0
  gae_lambda: 0.95
  weights: []
  combine_weights: product
  policy_coef: 1.0
  ratio_cap: 5.0
  sampler_correction: truncate
  sampler_level: token
  sampler_cap: 2.0
  sampler_floor: 0.5
  kl_coef: 0.1
  kl_target: 0.01
  kl_horizon: 10000
  entropy_coef: 0.0
  value_clip: 0.2
  cross_entropy_coef: 0.0
  cross_entropy_column: completion
  terms: []
  updates_per_step: 1
  epochs: 1
reference:
  url: null
  model: null
  retries: 5
  max_concurrent: 8
  function: null
  tokenizer: null
  timeout_seconds: 120.0
rollout:
  engine: transformers
  prompts_per_step: 2
  samples_per_prompt: 2
  max_new_tokens: 24
  temperature: 1.0
  top_p: 1.0
  top_k: null
  ignore_eos: false
  tensor_parallel: 1
  max_staleness: 1
  max_concurrent: 512
  pipeline: null
  pipeline_options: {}
  gpu_memory_fraction: 0.7
  sync_bucket_mb: 256.0
eval:
  every: null
  samples_per_prompt: null
  k: null
  temperature: null
  top_p: null
  top_k: null
  max_new_tokens: null
parallel:
  tensor: 1
  pipeline: 1
  context: 1
  expert: 1
  data: null
  interleave: 1
  layers_per_stage: null
  recompute: false
  micro_batch_tokens: 8192
offload:
  gradients: auto
  optimizer: auto
  reference: auto
  parameters: auto
kernels:
  attention: auto
  head: auto
  layers: auto
  apex: auto
optimizer:
  lr: 0.01
  warmup_steps: 0
  decay: constant
  min_lr: 0.0
  weight_decay: 0.0
  clip_grad: 1.0
sandbox:
  runtime: auto
  image: null
  python: python3
  runtime_options: []
  workers: null
  trainer_cores: 1
  trainer_memory: 0.75
  nodes: null
  node_workers: null
  srun_options: []
  silence_seconds: 60.0
  cpu_seconds: 10.0
  wall_seconds: null
  memory_mb: 1024
  processes: 32
  output_mb: 16.0
  scratch_mb: 64
  row_time_factor: 1.0
  max_timeouts: 5
  checker: whitespace
  float_tolerance: 1.0e-06
run:
  dir: run
  steps: 2
  seed: 0
  dump_rollouts: false
  save_every: null
  save_minutes: 30.0
  keep_checkpoints: 2
  stop_margin_seconds: 300.0
  silence_seconds: 20.0
  stall_minutes: 20.0
  collective_timeout_seconds: 1800.0
slurm:
  nodes: 1
  gpus_per_node: null
  time: null
  account: null
  partition: null
  whole_nodes: true
  options: []
  max_requeues: 3
  setup: ''
  python: null
  cache_dir: /tmp
  container: null
  grading_nodes: 0
  grading_options: []
  gpu_memory_gib: 80.0
  host_memory_gib: null
