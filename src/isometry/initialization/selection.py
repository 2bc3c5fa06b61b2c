"""Selection of the parameters to initialize, from `only=`, `exclude=` and frozen parameters."""

import difflib
import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from isometry.errors import InvalidInput
from isometry.graph.adapter import ModelAdapter, RunningStatistics
from isometry.graph.blocks import Block
from isometry.graph.graph import Graph
from isometry.graph.paths import is_within_module
from isometry.graph.tree import BlockTree

PathPatterns = str | Iterable[str] | None  # paths of modules or parameters, or globs of them

_MAX_PATTERN_LENGTH = 100  # bounds the error message, and the search for a similar path


@dataclass(frozen=True)
class ParameterSelection:
    """The parameters of `graph` that a plan may write: those that are trainable and not kept.

    Attributes:
        graph: The traced model.
        kept: The reason for each parameter that keeps its value. Planning adds entries.
    """

    graph: Graph
    kept: dict[str, str]

    def is_writable(self, name: str) -> bool:
        """Return whether the plan may write the parameter `name`."""
        return self.graph.parameters[name].is_trainable and name not in self.kept

    def is_selected(self, block: Block) -> bool:
        """Return whether the plan may write the weight of `block`."""
        return bool(block.parameter_names) and self.is_writable(block.parameter_names[0])

    def keep_parameters(self, names: Iterable[str], reason: str) -> None:
        """Keep the parameters `names` for `reason`, unless they already have another reason."""
        for name in names:
            self.kept.setdefault(name, reason)


def select_parameters(
    adapter: ModelAdapter, tree: BlockTree, only: PathPatterns, exclude: PathPatterns
) -> ParameterSelection:
    """Return the parameters that match `only`, do not match `exclude` and overlap no other array.

    The candidates are the parameters of `adapter`. A tied parameter is selected only if every layer
    of `tree` that uses it is selected.
    """
    owner_paths = _find_owner_paths(adapter, tree)
    conflicts = adapter.get_sharing().conflicts
    kept = {name: reason for name, reason in conflicts.items() if name in owner_paths}
    all_paths = {path for paths in owner_paths.values() for path in paths}
    for layer in adapter.get_running_statistics():  # a BatchNorm may have no parameters
        all_paths.update(_list_statistic_paths(layer))
    if only is not None:
        included_paths = _match_paths("only", only, all_paths)
        for name, paths in owner_paths.items():
            if included_paths.isdisjoint(paths):
                kept[name] = "it does not match only="
            elif not included_paths.issuperset(paths):
                kept[name] = "it is shared with a layer that does not match only="
    if exclude is not None:
        excluded_paths = _match_paths("exclude", exclude, all_paths)
        for name, paths in owner_paths.items():
            if not excluded_paths.isdisjoint(paths):
                kept[name] = "it matches exclude="
    return ParameterSelection(tree.graph, kept)


def find_kept_statistics(
    layers: Iterable[RunningStatistics],
    kept_parameters: Container[str],
    only: PathPatterns,
    exclude: PathPatterns,
) -> set[str]:
    """Return the names of the statistics in `layers` that are frozen or not selected.

    A layer with parameters is selected if any of them is not in `kept_parameters`, and a layer
    without parameters if `only` is None or matches its path. A match in `exclude` deselects either.
    A shared layer is selected only if each of its paths is.
    """

    def is_matched(layer: RunningStatistics, patterns: PathPatterns) -> bool:
        patterns = [patterns] if isinstance(patterns, str) else patterns or ()
        paths = _list_statistic_paths(layer)
        return any(_is_match(path, pattern) for path in paths for pattern in patterns)

    kept_names: set[str] = set()
    for layer in layers:
        if layer.parameter_names:
            is_selected = any(name not in kept_parameters for name in layer.parameter_names)
        else:
            is_selected = only is None or is_matched(layer, only)
        if not is_selected or is_matched(layer, exclude):
            kept_names.update(layer.arrays)
    return kept_names


def _list_statistic_paths(layer: RunningStatistics) -> list[str]:
    """Return the names of the statistics of `layer`, as they are reached through its path."""
    if not layer.has_traced_path:
        return list(layer.arrays)
    return [_replace_module_path(name, layer.path) for name in layer.arrays]


def _replace_module_path(name: str, module_path: str) -> str:
    return f"{module_path}.{name.rpartition('.')[2]}".removeprefix(".")


def _find_owner_paths(adapter: ModelAdapter, tree: BlockTree) -> dict[str, list[str]]:
    """Return each parameter's name and aliases in `adapter`, and its other readers in `tree`."""
    owner_paths = {name: [name] for name in adapter.get_parameters()}
    for alias, name in adapter.get_sharing().aliases.items():
        owner_paths[name].append(alias)
    for layer in adapter.get_running_statistics():  # each path of a shared layer is listed
        for name in layer.parameter_names:
            if layer.has_traced_path and name in owner_paths:
                owner_paths[name].append(_replace_module_path(name, layer.path))
    for block in tree.blocks:
        for name in block.parameter_names:
            is_external = block.nodes[0].path and not is_within_module(name, block.name)
            if is_external and name in owner_paths:
                owner_paths[name].append(block.name)
    return owner_paths


def _match_paths(option: str, patterns: PathPatterns, paths: set[str]) -> set[str]:
    """Return the `paths` that match any of `patterns`, the value of the argument `option`."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Iterable):
        raise InvalidInput(f"{option} must be a list of paths or globs, got {patterns!r:.50}")
    prefixes = {path: _list_prefixes(path) for path in paths}
    all_prefixes = set().union(*prefixes.values())
    matched_prefixes: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InvalidInput(
                f"{option} must contain paths or globs, got a {type(pattern).__name__}"
            )
        matches = [prefix for prefix in all_prefixes if fnmatchcase(prefix, pattern)]
        if not matches:
            truncated_pattern = pattern[:_MAX_PATTERN_LENGTH]
            suggestions = difflib.get_close_matches(truncated_pattern, sorted(all_prefixes), n=1)
            hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
            raise InvalidInput(f"{option}={truncated_pattern!r} matches no parameter.{hint}")
        matched_prefixes.update(matches)
    return {path for path in paths if not matched_prefixes.isdisjoint(prefixes[path])}


def _is_match(path: str, pattern: str) -> bool:
    """Return whether `pattern` matches `path` or a module that contains it."""
    return any(fnmatchcase(prefix, pattern) for prefix in _list_prefixes(path))


def _list_prefixes(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("."), "{}.{}".format))
