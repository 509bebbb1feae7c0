# ruff: noqa: F821  (these cells run in the notebook's namespace)

# %% exercise-1
sturdy = agg.trimmed_mean(0.3)

# %% exercise-2
fixed_cohort_noise = wb.calibrate_noise(2, rounds=30, num_clients=480, clients_per_round=96)

# %% exercise-3
distributor = agg.quantized_broadcast(bits=4)
