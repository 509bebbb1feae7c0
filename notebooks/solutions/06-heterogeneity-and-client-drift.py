# ruff: noqa: F821  (these cells run in the notebook's namespace)

# %% exercise-1
limit = optima.mean(axis=0)  # Every client reaches its own optimum, wherever it starts.

# %% exercise-2
gentle_rate = 0.005

# %% exercise-3
own_train, own_test = wb.data.split(skewed, (0.8, 0.2))
on_own_images = wb.compare(
    {"FedAvg": fed_avg}, own_train, seeds=1, baselines=["local"], test_data=own_test, **BUDGET
)
