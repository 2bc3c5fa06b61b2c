"""The edits of a scanned stack update one staged copy in place."""

import jax
import numpy as np

from isometry.graph.layouts import StridedLayout
from isometry.initialization.recipes import Assign, Edit
from isometry.jax.adapter import JaxAdapter
from isometry.jax.staging import JaxStagingArea

STACK_SHAPE = 2, 2**16  # too large for NumPy to evaluate the edits
LAYER_SHAPE = STACK_SHAPE[1:]


def assign_layer(staging, index, value):
    """Return the staged stack after `value` is assigned to its layer `index`."""
    selection = range(index, index + 1), range(*LAYER_SHAPE)
    first_index = index * STACK_SHAPE[1]
    layout = StridedLayout(
        LAYER_SHAPE, STACK_SHAPE, selection, (1, 0), LAYER_SHAPE, LAYER_SHAPE, first_index
    )
    staging.add_edit("w", Edit(Assign(layout, 0.0), (value,)))
    return staging.get_value("w")


def create_staging_area():
    tree = {"w": jax.device_put(np.zeros(STACK_SHAPE, "float32"))}
    x = np.ones((1, 2), "float32")
    return JaxStagingArea(JaxAdapter(tree, x, lambda tree, x: x @ tree["w"]))


def test_edit_of_one_layer_reuses_staged_buffer():
    staging = create_staging_area()
    address = assign_layer(staging, 0, 1.0).unsafe_buffer_pointer()
    assert assign_layer(staging, 1, 2.0).unsafe_buffer_pointer() == address


def test_edit_of_one_layer_preserves_original_array():
    staging = create_staging_area()
    assign_layer(staging, 0, 1.0)
    assert not np.asarray(staging.adapter.get_array("w")).any()
