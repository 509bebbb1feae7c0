# ruff: noqa: F821  (these cells run in the notebook's namespace)

# %% exercise-1
best_rate = 2 / (1 + 20)


# %% exercise-2
def warm_up(step):
    return ops.minimum(0.01 * ops.cast(step + 1, "float32"), 0.08)


# %% exercise-3
skipped = 6
