"""Names for layers and weights that are the same each time a model is built."""

import collections
import re

import keras
from keras.src.utils.naming import to_snake_case

from workbench.runtime.model import PureModel
from workbench.runtime.weights import ModelWeights, layers_of


def layer_names(model: keras.Model) -> dict[int, str]:
    """By each layer's `id`, its name. Keras's own numbers count from the model's first layer."""
    names, seen = {}, collections.Counter[str]()
    for layer in layers_of(model):
        stem = to_snake_case(type(layer).__name__)
        name = stem if re.fullmatch(rf"{re.escape(stem)}(_\d+)?", layer.name) else layer.name
        names[id(layer)] = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1
    return names


def named_weights(model: PureModel) -> ModelWeights:
    """Each weight's position and path, such as "trainable[2] (dense_1/kernel)"."""
    layers, owner = layer_names(model.keras), {}
    for layer in layers_of(model.keras):
        for weight in (*layer._trainable_variables, *layer._non_trainable_variables):
            name = re.sub(r"^variable_\d+$", "variable", weight.name)
            owner[id(weight)] = f" ({layers[id(layer)]}/{name})"
    groups = model.keras.trainable_weights, model.keras.non_trainable_weights
    return ModelWeights(
        *(
            [f"{field}[{i}]{owner.get(id(weight), '')}" for i, weight in enumerate(group)]
            for field, group in zip(ModelWeights._fields, groups, strict=True)
        )
    )
