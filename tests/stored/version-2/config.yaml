model: {path: model, dtype: float32}
data: {train: [{path: many.jsonl.gz, weight: 2}, few.csv], max_prompt_tokens: 30}
rewards: [{type: python, function: "reward.py:length"}]
algorithm: {name: ppo, kl_coef: 0.1, kl_target: 0.01, reward_scale: running}
rollout: {engine: transformers, prompts_per_step: 2, samples_per_prompt: 2, max_new_tokens: 24, max_staleness: 1}
optimizer: {lr: 0.01}
run: {dir: run, steps: 2}
