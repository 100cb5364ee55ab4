"""Torch's private and version-dependent APIs, from 1.13 on. None of them imports Dynamo.

Each is chosen by testing what this torch has. A substitute for an older release checks as much as
the API that it replaces.
"""

# ruff: noqa: F401

from autofuse._torch.arithmetic import (
    fuses_multiply_adds,
    has_scalar_complex_exp,
    inverts_divisors_in_double,
    lerps_negative_weights_from_start,
    mishandles_huge_complex,
    passes_bools_as_integers,
    rounds_number_to_half,
    scales_first,
)
from autofuse._torch.autograd import (
    backward_on_this_thread,
    bare_apply,
    gradient_edge,
    graph_is_kept,
    is_leaf_or_its_view,
    saves_through_hooks,
    version_bumper,
    with_history,
    without_saved_tensor_hooks,
)
from autofuse._torch.dtensor import (
    copied_view,
    dtensor_class,
    fake_mode,
    gives_true_view,
    is_dtensor,
    layout_of,
    memory_of,
    mesh_of,
    note_view,
    sharding_of,
)
from autofuse._torch.dynamo import (
    hide_from_dynamo,
    is_dynamo_compiling,
)
from autofuse._torch.forking import ForkSafeLock, forks, safe_after_fork
from autofuse._torch.functorch import (
    are_transforms_active,
    first_sample,
    needs_gradient,
    unwrap_if_dead,
    without_transforms,
)
from autofuse._torch.guards import global_state_guard, tensor_guard
from autofuse._torch.launching import (
    allocator,
    current_allocator,
    current_device_getter,
    current_stream_getter,
)
from autofuse._torch.machine import bf16_reduction, cpu_capability, is_capturing
from autofuse._torch.modes import (
    active_transform,
    autocast_dtypes,
    default_devices,
    default_tensor_device,
    dispatch_mode,
    forward_ad,
    function_mode_count,
    plain_operators,
    quietly,
    tuning_state,
    without_autocast,
    without_function_modes,
)
from autofuse._torch.openmp import openmp, openmp_places
from autofuse._torch.operators import has_tag, schema, written_parameters
from autofuse._torch.tensors import (
    has_storage,
    id_of_storage,
    is_plain,
    is_zero_tensor,
    itemsize,
    load_tensors,
    nbytes,
    real_dtype,
    storage_holders,
    storage_of,
)
