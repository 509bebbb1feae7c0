# %% exercise-1
expected_idle = 512 * 0.8 ** (2 * 3)

# %% exercise-2
import keras  # noqa: E402


class Cured(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(7)

    def call(self, x, training=False):
        return x + keras.random.normal(keras.ops.shape(x), seed=self.seeds) if training else x


# %% exercise-3
# Seeding everything is just what turns the replay on.
prediction = "abc abc"
