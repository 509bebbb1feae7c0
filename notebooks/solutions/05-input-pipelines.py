# ruff: noqa: F821  (these cells run in the notebook's namespace)

# %% exercise-1
least_patience = 4


# %% exercise-2
def count_examples(dataset):
    return dataset.reduce(0, lambda count, batch: count + tf.shape(batch[1])[0])
