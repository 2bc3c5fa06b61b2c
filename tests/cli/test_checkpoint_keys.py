import pytest
import torch
from torch import nn

from isometry.cli.checkpoint_keys import map_keys
from isometry.errors import InvalidInput

MODEL = nn.Sequential(nn.Linear(3, 2))


def create_state(*prefixes):
    return {prefix + key: value for prefix in prefixes for key, value in MODEL.state_dict().items()}


@pytest.mark.parametrize("prefix", ["", "net.", "module.model._orig_mod.net.", "learner.backbone."])
def test_prefix_is_removed(prefix):
    assert list(map_keys(create_state(prefix), MODEL).values()) == ["0.weight", "0.bias"]


def test_inner_wrapper_is_removed():
    key = "net.0._checkpoint_wrapped_module._orig_mod.weight"
    assert map_keys({key: MODEL[0].weight}, MODEL) == {key: "0.weight"}


def test_submodule_with_the_name_of_a_wrapper_is_kept():
    model = nn.ModuleDict({"module": MODEL})
    assert (
        map_keys(create_state("module.module."), model)["module.module.0.bias"] == "module.0.bias"
    )


@pytest.mark.parametrize("other_prefix", ["ema.", "net."])
def test_primary_copy_is_preferred(other_prefix):
    assert map_keys(create_state(other_prefix, "model."), MODEL)["model.0.bias"] == "0.bias"


def test_copy_with_matching_shapes_is_preferred():
    state = dict.fromkeys(create_state(""), torch.ones(1)) | create_state("generator.")
    names = map_keys(state, MODEL)
    assert [key for key in names if names[key] == "0.bias"] == ["generator.0.bias"]


def test_ambiguous_copies_are_rejected():
    with pytest.raises(InvalidInput, match=r"'student\.', 'teacher\.'"):
        map_keys(create_state("student.", "teacher."), MODEL)
