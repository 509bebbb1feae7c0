# ruff: noqa: F821  (these cells run in the notebook's namespace)

# %% exercise-1
tuned = run.evaluate(test, fine_tune=train, epochs=5)
print(f"loss {run.evaluate(test).pooled['loss']:.3f} before, {tuned.pooled['loss']:.3f} after")

# %% exercise-2
longer = wb.train(process, train, rounds=40, checkpoint_dir=night, **options)

# %% exercise-3
others = train.select(clinic for clinic in train if clinic != "031")
without = wb.train(process, others, rounds=30, **options)
print(without.evaluate(test).set_index("client").loc["031"])
