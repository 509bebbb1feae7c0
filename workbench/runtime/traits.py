"""What is known of a model without running it: whether padding can change its results."""

import keras

from workbench.runtime.model import PureModel
from workbench.runtime.weights import layers_of

_ROW_WISE_LAYERS = {
    *("InputLayer", "Sequential", "Functional", "Identity", "Dense", "EinsumDense", "Embedding"),
    *("Activation", "ReLU", "LeakyReLU", "PReLU", "ELU", "Softmax", "Dropout"),
    *("Flatten", "Reshape", "Permute", "RepeatVector", "Rescaling", "Normalization"),
    *("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"),
    *("LayerNormalization", "GroupNormalization", "RMSNormalization", "UnitNormalization"),
    *("LSTM", "GRU", "SimpleRNN", "LSTMCell", "GRUCell", "SimpleRNNCell", "Bidirectional"),
    "MultiHeadAttention",
    *(
        f"{kind}{rank}D"
        for rank in (1, 2, 3)
        for kind in (
            *("Conv", "SeparableConv", "DepthwiseConv", "ZeroPadding", "Cropping", "UpSampling"),
            *("MaxPooling", "AveragePooling", "GlobalMaxPooling", "GlobalAveragePooling"),
            "SpatialDropout",
        )
    ),
}
ROW_WISE_FUNCTIONS = {
    *("mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error"),
    *("mean_squared_logarithmic_error", "huber", "log_cosh", "poisson", "kl_divergence"),
    *("hinge", "squared_hinge", "categorical_hinge"),
    *("binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy"),
    *("binary_focal_crossentropy", "categorical_focal_crossentropy"),
    *("accuracy", "binary_accuracy", "categorical_accuracy", "sparse_categorical_accuracy"),
    *("top_k_categorical_accuracy", "sparse_top_k_categorical_accuracy"),
}
_COUNTING_METRICS = {
    *("AUC", "Precision", "Recall"),
    *("TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives"),
}


def stock_name(thing: object) -> str | None:
    """The name of a function, or of an object's class, if Keras itself defines it."""
    named = thing if hasattr(thing, "__name__") else type(thing)
    return named.__name__ if str(named.__module__).startswith("keras.") else None


def _layer_is_row_wise(layer: keras.Layer, batch_norm: str) -> bool:
    if stock_name(layer) == "BatchNormalization":
        known = batch_norm == "frozen" or not layer.trainable
    else:
        known = stock_name(layer) in _ROW_WISE_LAYERS
    activations = [getattr(layer, name, None) for name in ("activation", "recurrent_activation")]
    return (
        known
        and all(isinstance(op, keras.Layer) for op in getattr(layer, "operations", ()))
        and all(f is None or stock_name(f) for f in activations)
        and all(
            axis is None or axis > 0 or axis == -1
            for axis in keras.tree.flatten(getattr(layer, "axis", None))
        )
        and not any(
            getattr(layer, name, 0) for name in ("activity_regularizer", "mask_zero", "stateful")
        )
    )


def _is_row_wise(function: object, options: dict[str, object]) -> bool:
    return (
        stock_name(function) in ROW_WISE_FUNCTIONS
        and options.get("axis", -1) == -1
        and options.get("ignore_class") is None
    )


def is_mean_over_rows(model: PureModel) -> bool:
    """Whether each loss is known to be a plain mean, so that batches add up to the pooled loss."""
    compiled = model.keras._compile_loss
    masks = any(
        getattr(layer, "mask_zero", False) or stock_name(layer) == "Masking"
        for layer in layers_of(model.keras)
    )
    return (
        compiled is not None
        and not masks
        and type(model.keras).compute_loss is keras.Model.compute_loss
        and all(
            stock_name(loss)
            and _is_row_wise(getattr(loss, "fn", None), getattr(loss, "_fn_kwargs", {}))
            and loss.reduction in ("sum_over_batch_size", "mean")
            for _, loss, _, _ in compiled._flat_losses
        )
    )


def can_pad(model: PureModel, outputs: object) -> bool:
    """Whether rows of zero weight are known to change neither the loss nor a metric."""
    rank = len(getattr(outputs, "shape", ()))
    compiled = model.keras._compile_metrics

    def metric_is_row_wise(metric: keras.Metric) -> bool:
        if stock_name(metric) in _COUNTING_METRICS:
            return rank == 2 and getattr(metric, "top_k", None) is None
        options = {"axis": getattr(metric, "axis", -1), **getattr(metric, "_fn_kwargs", {})}
        return bool(stock_name(metric)) and _is_row_wise(getattr(metric, "_fn", None), options)

    return (
        rank in (2, 3)
        and is_mean_over_rows(model)
        and all(_layer_is_row_wise(layer, model.batch_norm) for layer in layers_of(model.keras))
        and all(metric_is_row_wise(metric) for metric in (compiled.metrics if compiled else ()))
    )
