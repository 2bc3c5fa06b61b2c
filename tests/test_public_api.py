"""Every public function and class documents its arguments, its result and its errors."""

import dataclasses
import importlib
import inspect
import re
import typing
from functools import cached_property

import pytest

MODULE_NAMES = [
    "isometry",
    *(f"isometry.{name}" for name in ("laws", "plot", "studies", "torch", "jax")),
]
CALLBACK_MODULE_NAMES = ["isometry.torch.lightning", "isometry.torch.huggingface"]


def list_exports():
    for module in map(importlib.import_module, MODULE_NAMES):
        exports = (getattr(module, name) for name in module.__all__)
        yield from (
            item
            for item in exports
            if inspect.isclass(item) or inspect.isfunction(inspect.unwrap(item))
        )
    for module in map(importlib.import_module, CALLBACK_MODULE_NAMES):
        yield module.MonitorCallback


def get_full_name(item):
    return f"{item.__module__}.{item.__qualname__}"


def is_defined_in_package(item):
    return getattr(item, "__module__", "").startswith("isometry")


def list_result_classes(function):
    """Yield the package's classes that the return annotation of `function` names."""
    annotation = inspect.unwrap(function).__annotations__.get("return")
    for candidate in (annotation, *typing.get_args(annotation)):
        if inspect.isclass(candidate) and is_defined_in_package(candidate):
            yield candidate


def list_documented_names(item, *headings):
    """Return the names that are listed under any of the `headings` in the docstring of `item`."""
    docstring = inspect.getdoc(item) or ""
    sections = re.findall(
        rf"^(?:{'|'.join(headings)}):\n((?:    .*\n?|\n)*)", docstring, re.MULTILINE
    )
    return set(re.findall(r"^    \**(\w+):", "".join(sections), re.MULTILINE))


def list_parameter_names(item):
    names = inspect.signature(item).parameters
    return {name for name in names if name not in ("self", "cls") and not name.startswith("_")}


EXPORTS = sorted(set(list_exports()), key=get_full_name)
FUNCTIONS = [item for item in EXPORTS if not inspect.isclass(item)]
CLASSES = sorted(
    {item for item in EXPORTS if inspect.isclass(item) and not issubclass(item, Exception)}
    | {item for function in FUNCTIONS for item in list_result_classes(function)},
    key=get_full_name,
)


@pytest.mark.parametrize("function", FUNCTIONS, ids=get_full_name)
class TestFunction:
    def test_documents_every_parameter(self, function):
        assert list_documented_names(function, "Args") == list_parameter_names(function)

    def test_documents_its_result(self, function):
        returns_none = inspect.unwrap(function).__annotations__["return"] is None
        assert returns_none or "\nReturns:\n" in inspect.getdoc(function)

    def test_documents_its_errors(self, function):
        validates_arguments = re.search(r"\b(raise|_?validate_\w+\()", inspect.getsource(function))
        assert not validates_arguments or "\nRaises:\n" in inspect.getdoc(function)

    def test_has_an_example(self, function):
        assert ">>> " in inspect.getdoc(function)


@pytest.mark.parametrize("class_", CLASSES, ids=get_full_name)
class TestClass:
    def test_documents_every_field(self, class_):
        if dataclasses.is_dataclass(class_):
            expected = {field.name for field in dataclasses.fields(class_) if field.name[0] != "_"}
        else:
            expected = list_parameter_names(class_) if class_ in EXPORTS else set()
        bases = filter(is_defined_in_package, class_.__mro__)
        sections = (list_documented_names(base, "Args", "Attributes") for base in bases)
        assert expected <= set().union(*sections)

    def test_has_an_example(self, class_):
        assert ">>> " in inspect.getdoc(class_)

    def test_documents_every_public_member(self, class_):
        members = {name: getattr(class_, name, None) for name in dir(class_) if name[0] != "_"}
        undocumented = [
            name
            for name, member in members.items()
            if (inspect.isfunction(member) and is_defined_in_package(member))
            or isinstance(member, property | cached_property)
            if not inspect.getdoc(member)
            and name not in list_documented_names(class_, "Attributes")
        ]
        assert undocumented == []
