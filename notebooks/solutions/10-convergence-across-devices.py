# ruff: noqa: F821  (these cells run in the notebook's namespace)

# %% exercise-1
on_three = run(process, devices=cpus[:3])

# %% exercise-2
numbers = [0.5, 2e-8, 2e-8]

# %% exercise-3
nudged = wb.first_divergence(base, run(process, 10, hparams={"client_learning_rate": 0.2002}))
wb.views.show(plot_gaps(gaps | {"rate 0.2002": nudged.sampled_gaps}))
