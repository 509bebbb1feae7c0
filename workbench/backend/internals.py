"""Every private name of Keras and TensorFlow that the package uses, each with its reason.

A library may drop a private name in any release. Each is looked up when it is used, and a missing
one raises an error that names the versions to install.
"""

import contextlib
import dataclasses
import functools
import pkgutil
from collections.abc import Iterator
from typing import Any

SUPPORTED = ("keras>=3.13.2,<3.17", "tensorflow>=2.20,<2.23")
"""As in pyproject.toml."""


def _missing(name: str) -> ImportError:
    versions = " ".join(f'"{requirement}"' for requirement in SUPPORTED)
    return ImportError(
        f"The workbench needs {name}, a private name that your Keras or TensorFlow lacks. Install "
        f"the supported versions, and restart the kernel: pip install {versions}"
    )


@dataclasses.dataclass(frozen=True)
class _Attribute:
    """Call it with an object to read that object's attribute."""

    name: str

    def __call__(self, owner: Any) -> Any:
        try:
            return getattr(owner, self.name)
        except AttributeError as error:
            raise _missing(f"{type(owner).__name__}.{self.name}") from error

    def name_on(self, owner: Any) -> str:
        """The name, for replacing the attribute. A method that nobody calls would go unnoticed."""
        self(owner)
        return self.name


@functools.cache
def _imported(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _missing(path) from error


def _function(path: str) -> Any:
    """Imported at its first call, since TensorFlow is absent where Keras runs on JAX."""
    return lambda *args, **kwargs: _imported(path)(*args, **kwargs)


# What a layer holds. The public lists mix in the layers inside it, or leave generators out.
flatten_layers = _Attribute("_flatten_layers")  # Layers inside layers, and not only inside models.
seed_generators = _Attribute("_seed_generators")  # Their states are set from the run's key.
own_trainable = _Attribute("_trainable_variables")  # To name a weight after its layer.
own_non_trainable = _Attribute("_non_trainable_variables")  # To tell statistics from frozen ones.

# Keras's own training step, which ours follows call by call.
takes_training = _Attribute("_call_has_training_arg")  # Whether `call` may be passed `training`.
compute_loss = _Attribute("_compute_loss")  # Also calls a `compute_loss` that lacks `training`.
clear_losses = _Attribute("_clear_losses")  # Or a traced `add_loss` would outlive its graph.

# What `compile` made. The public `metrics` list does not say which entry is which.
compile_config = _Attribute("_compile_config")  # Its arguments as given, which may not serialise.
compiled_loss = _Attribute("_compile_loss")
compiled_metrics = _Attribute("_compile_metrics")
loss_tracker = _Attribute("_loss_tracker")
flat_losses = _Attribute("_flat_losses")  # Each output's loss and weight, to pool them exactly.
call_loss = _Attribute("_call_loss")  # From Keras 3.16. Shows which labels meet which output.
flat_metrics = _Attribute("_flat_metrics")  # Given weights, so that they do not count padding.
flat_weighted_metrics = _Attribute("_flat_weighted_metrics")  # Likewise.
metric_function = _Attribute("_fn")  # To know whether a metric treats each row by itself.
function_keywords = _Attribute("_fn_kwargs")  # Such as `ignore_class`, which changes a divisor.
keras_mask = _function("keras.src.backend.common.masking:get_keras_mask")  # So do masked steps.
set_keras_mask = _function("keras.src.backend.common.masking:set_keras_mask")  # On other outputs.
apply_mask = _function("keras.src.losses.loss:apply_mask")  # How Keras weights those steps.

# Stock layers that have a stand-in.
moments = _Attribute("_moments")  # Replaced, to keep padding out of batch statistics.
reduction_axes = _Attribute("_reduction_axes")  # The axes that those are taken over.
noise_shape = _Attribute("_get_noise_shape")  # The shape of a spatial dropout's mask.

# Copying a model that holds a layer of the user's. `clone_model` would copy a shared layer twice.
run_through_graph = _Attribute("_run_through_graph")
tracked_layers = _Attribute("_layers")
tracker = _Attribute("_tracker")  # A built model refuses a new layer in any other way.

# Names and seeds, which Keras draws from global state that a run must not depend on.
to_snake_case = _function("keras.src.utils.naming:to_snake_case")  # A class's automatic name.
default_seed = _function(
    "keras.src.random.seed_generator:make_default_seed"
)  # An unseeded layer's.
get_global = _function("keras.src.backend.common.global_state:get_global_attribute")
set_global = _function("keras.src.backend.common.global_state:set_global_attribute")
SEED_GENERATOR = "global_seed_generator"  # The global behind draws that were given no seed.
NAME_COUNTS = "object_name_uids"  # The global behind the 7 of "auc_7".
_RANDOM_MODULES = (  # Where initialisers get their seeds, from Python's `random`.
    ("keras.src.random.seed_generator", _Attribute("python_random")),
    ("keras.src.utils.rng_utils", _Attribute("random")),
)

# TensorFlow.
call_flat = _Attribute("_call_flat")  # With the public call, digits take 1.3 times as long.
shape_tuple = _Attribute("_shape_tuple")  # Likewise: `shape` builds an object for each tensor.
xla_context = _function("tensorflow:__internal__.get_enclosing_xla_context")  # Is XLA compiling?
_XLA = "tensorflow.compiler.tf2xla.python.xla"
barrier = _function(f"{_XLA}:optimization_barrier")  # Stops a fusion.
uses_onednn = _function("tensorflow.python.util._pywrap_util_port:IsMklEnabled")  # As in force.
_CONFIG = "tensorflow.python.framework.config"  # Op determinism has a public switch, but no getter.
op_determinism = _function(f"{_CONFIG}:is_op_determinism_enabled")
set_length = _function(f"{_XLA}:set_dynamic_dimension_size")  # How many rows of a batch are real.
unset_length = _function(f"{_XLA}:remove_dynamic_dimension_size")  # All of them again.
function_of = _Attribute("_get_function")  # The graph that an op calls, by its name.
_DRAWS = (
    "tensorflow.python.ops.gen_stateless_random_ops_v2"  # Wrapped, for the same draws under XLA.
)
UNIFORM, NORMAL = ((_DRAWS, _Attribute(f"stateless_random_{n}_v2")) for n in ("uniform", "normal"))
NO_INLINE = {"_noinline": True}  # The attribute of a graph that is optimised by itself.

# JAX.
jax_has_started = _function("jax._src.xla_bridge:backends_are_initialized")  # Too late for flags?


@contextlib.contextmanager
def keras_global(name: str, value: Any) -> Iterator[None]:
    """Inside, one of Keras's global settings has another value."""
    before = get_global(name)
    set_global(name, value)
    try:
        yield
    finally:
        set_global(name, before)


@contextlib.contextmanager
def wrapping(function: tuple[str, _Attribute], wrapper: Any) -> Iterator[None]:
    """Inside, a call of a module's function goes to `wrapper`, with that function put first."""
    module, attribute = _imported(function[0]), function[1]
    real = attribute(module)
    setattr(module, attribute.name, functools.partial(wrapper, real))
    try:
        yield
    finally:
        setattr(module, attribute.name, real)


def keras_logits(probabilities: Any) -> Any:
    """What went into a softmax, which Keras's own loss uses where the back end has kept it."""
    return getattr(probabilities, "_keras_logits", None)


def draw_seeds_from(generator: Any) -> None:
    """Gives Keras a `random.Random` to draw seeds from, or else the `random` module again."""
    for path, attribute in _RANDOM_MODULES:
        setattr(_imported(path), attribute.name_on(_imported(path)), generator)
