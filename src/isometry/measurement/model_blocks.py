"""The division of a block tree into the blocks that `measure(per_block=True)` reports.

A residual sum is one block, and a residual attention is joined with the feed-forward sum after it.
If an item of a module list, such as "h.3", contains their layers, the block is that whole item.
Outside these blocks, each weight layer is a block, with the norms and activations that follow it.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from isometry.errors import UnsupportedModel
from isometry.graph.blocks import (
    ActivationBlock,
    AttentionBlock,
    Block,
    Chain,
    EmbeddingBlock,
    SumBlock,
    find_blocks,
    find_weight_layers,
    iterate_blocks,
)
from isometry.graph.graph import find_ancestors, sort_nodes
from isometry.graph.paths import find_common_path, is_within_module
from isometry.graph.primitives import Node
from isometry.graph.subgraph import Subgraph
from isometry.graph.tree import BlockTree

_MAX_ATTENTIONS_PER_LAYER = 2  # self-attention and cross-attention


@dataclass(frozen=True)
class _Span:
    """The blocks `chain[start:stop]` of a chain, which are reported under `name`."""

    name: str
    start: int
    stop: int


def find_block_subgraphs(tree: BlockTree) -> dict[str, Subgraph]:
    """Return the subgraph of each block of `tree` by name, in execution order.

    A repeated name, as of a module that runs several times, gets the suffix "#2", "#3" and so on.

    Raises:
        UnsupportedModel: If `tree` has no block with weights.
    """
    named_subgraphs = [
        item for chain in _iterate_streams(tree) for item in _iterate_subgraphs(tree, chain)
    ]
    subgraphs = {}
    name_counts: Counter[str] = Counter()
    for name, subgraph in sorted(named_subgraphs, key=lambda item: item[1].end.index):
        name_counts[name] += 1
        subgraphs[name if name_counts[name] == 1 else f"{name}#{name_counts[name]}"] = subgraph
    if not subgraphs:
        raise UnsupportedModel(
            "per_block=True requires a model with a weight layer other than an embedding, got none"
        )
    return subgraphs


def _iterate_streams(tree: BlockTree) -> Iterator[Chain]:
    """Yield chains that follow the skip connections of `tree`, such as a decoder and its encoder.

    They differ from `tree.chains` where a residual branch is not series-parallel, as with
    cross-attention or a scan: here such a branch is still part of its sum.
    """
    previous_blocks = {
        block: previous for chain in tree.chains for previous, block in itertools.pairwise(chain)
    }
    visited_ends: set[Node] = set()
    for last_block in reversed(tree.blocks):
        stream: list[Block] = []
        block: Block | None = last_block
        while block is not None and block.end not in visited_ends:
            previous = previous_blocks.get(block) or _find_input_producer(tree, block)
            if isinstance(block, SumBlock) and (skip := _find_skip_operand(tree, block)):
                previous = tree.get_producer(skip)
                block = _absorb_branch(tree, block, skip)
            visited_ends.update(inner.end for inner in iterate_blocks((block,)))
            stream.append(block)
            block = previous
        if stream:
            yield tuple(reversed(stream))


def _find_skip_operand(tree: BlockTree, block: SumBlock) -> Node | None:
    """Return the origin of the operand of `block` that all the others are computed from, if any.

    `tree` maps each operand to its origin.
    """
    skip, *others = sort_nodes(map(tree.get_origin, block.operands))
    is_skip = others and all(Subgraph(tree.graph, skip, other).nodes for other in others)
    return skip if is_skip else None


def _absorb_branch(tree: BlockTree, block: SumBlock, skip: Node) -> SumBlock:
    """Return `block` with a branch that holds the blocks of `tree` between `skip` and its sum."""
    inner_ends = [
        inner.end for inner in tree.blocks if skip.index < inner.end.index < block.end.index
    ]
    ancestors = set(find_ancestors([block.end], stop_at={skip}))
    branch = tuple(tree.owners[end] for end in inner_ends if end in ancestors)
    is_complete = block.is_forked and len(branch) < len(list(iterate_blocks((block,))))
    if is_complete:
        return block
    return replace(block, branches=((), branch), coefficients=(1.0, 1.0), is_forked=True)


def _find_input(tree: BlockTree, block: Block) -> Node | None:
    """Return the earliest external node of `tree` that `block` or its branches read, if any."""
    inner_blocks = list(iterate_blocks((block,)))
    origins = {tree.get_origin(operand) for inner in inner_blocks for operand in inner.operands}
    return next(iter(sort_nodes(origins - {inner.end for inner in inner_blocks})), None)


def _find_input_producer(tree: BlockTree, block: Block) -> Block | None:
    node = _find_input(tree, block)
    return None if node is None else tree.get_producer(node)


def _iterate_subgraphs(tree: BlockTree, chain: Chain) -> Iterator[tuple[str, Subgraph]]:
    """Yield the name and the subgraph of each block of `chain`, which is part of `tree`."""
    graph = tree.graph
    has_residuals = any(block.is_residual for block in tree.blocks)
    for span in _split_chain(chain):
        blocks = chain[span.start : span.stop]
        if subnetworks := _find_subnetworks(tree, blocks):
            for branch in subnetworks:
                yield from _iterate_subgraphs(tree, branch)
            continue
        is_lookup = all(isinstance(layer, EmbeddingBlock) for layer in find_weight_layers(blocks))
        if is_lookup or (has_residuals and blocks[0] in tree.heads):
            continue
        start = chain[span.start - 1].end if span.start else _find_input(tree, blocks[0])
        if start is None:
            continue
        subgraph = Subgraph(graph, start, blocks[-1].end)
        if start.is_real and start in graph.differentiable_nodes and subgraph.nodes:
            yield span.name, subgraph


def _find_subnetworks(tree: BlockTree, blocks: Chain) -> list[Chain]:
    """Return the branches of `blocks` that `tree` nests and that contain residual blocks.

    A U-Net has such branches.
    """
    return [
        branch
        for block in blocks
        for branch in block.branches
        if branch in tree.nested_layer_groups
        and any(inner.is_residual for inner in iterate_blocks(branch))
    ]


def _split_chain(chain: Chain) -> Iterator[_Span]:
    """Yield the residual spans of `chain` and the plain layers between them, in order."""
    position = 0
    for index, block in enumerate(chain):
        if index >= position and block.is_residual:
            span = _create_residual_span(chain, index, position)
            yield from _split_plain_layers(chain, position, span.start)
            yield span
            position = span.stop
    yield from _split_plain_layers(chain, position, len(chain))


def _split_plain_layers(chain: Chain, start: int, stop: int) -> Iterator[_Span]:
    """Yield a span for each weight layer of `chain[start:stop]`, up to the next weight layer."""
    indices = [index for index in range(start, stop) if find_weight_layers((chain[index],))]
    for index, next_index in itertools.pairwise([*indices, stop]):
        yield _Span(_choose_name((chain[index],)), index, next_index)


def _create_residual_span(chain: Chain, index: int, min_start: int) -> _Span:
    """Return the span around the residual sum `chain[index]`, from `min_start` at the earliest."""
    start = index
    stop = _find_feed_forward(chain, index) + 1
    module_path = _find_list_item(chain[start:stop])
    if module_path is None or not is_within_module(chain[stop - 1].end.path, module_path):
        # No module delimits the block, so it takes any post-norm and activation after its sum.
        needs_norm = not any(block.is_norm for block in iterate_blocks((chain[stop - 1],)))
        if needs_norm and stop < len(chain) and chain[stop].is_norm:
            stop += 1
        if stop < len(chain) and isinstance(chain[stop], ActivationBlock):
            stop += 1
    if module_path is None:
        return _Span(_choose_name(chain[start:stop]), start, stop)
    while start > min_start and _is_in_module(chain[start - 1], module_path):
        start -= 1
    while stop < len(chain) and (
        _is_in_module(chain[stop], module_path) or _is_shared_module(chain[stop], chain[:start])
    ):
        if _get_parameter_names(chain[start:stop]) & _get_parameter_names((chain[stop],)):
            break  # the module runs again
        stop += 1
    return _Span(module_path, start, stop)


def _find_feed_forward(chain: Chain, index: int) -> int:
    """Return the index of the feed-forward sum after the attention `chain[index]`, or `index`."""
    layer_indices = (i for i in range(index, len(chain)) if find_weight_layers((chain[i],)))
    for layer_index in itertools.islice(layer_indices, _MAX_ATTENTIONS_PER_LAYER + 1):
        if not chain[layer_index].is_residual:
            break
        if not find_blocks((chain[layer_index],), AttentionBlock):
            # A layer that is a list item never continues in the next item of a top-level list.
            is_split = _find_list_item((chain[index],)) and not find_common_path(
                _get_layer_names(chain[index : layer_index + 1])
            )
            return index if is_split else layer_index
    return index


def _find_list_item(blocks: Chain) -> str | None:
    """Return the path of the innermost list item that contains all the layers of `blocks`."""
    # A submodule that several items share has the path of the first, unlike the parameters.
    for paths in (_get_layer_names(blocks), _get_parameter_names(blocks)):
        components = find_common_path(paths)
        while components and not components[-1].isdigit():
            components.pop()
        if components:
            return ".".join(components)
    return None


def _is_shared_module(block: Block, earlier_blocks: Chain) -> bool:
    """Return whether `block` has no parameters and reuses a submodule from `earlier_blocks`.

    Only a submodule of an item of a module list counts.
    """
    path = block.end.path
    return (
        not _get_parameter_names((block,))
        and any(map(str.isdigit, path.split(".")[:-1]))
        and any(earlier.end.path == path for earlier in iterate_blocks(earlier_blocks))
    )


def _is_in_module(block: Block, module_path: str) -> bool:
    paths = _get_layer_names((block,)) or [block.end.path]
    return all(is_within_module(path, module_path) for path in paths)


def _get_layer_names(blocks: Chain) -> list[str]:
    """Return the names of the weight layers and the norms with parameters in `blocks`."""
    return [
        block.name
        for block in iterate_blocks(blocks)
        if block.has_weights or (block.is_norm and block.parameter_names)
    ]


def _get_parameter_names(blocks: Chain) -> set[str]:
    return {name for block in iterate_blocks(blocks) for name in block.parameter_names}


def _choose_name(blocks: Chain) -> str:
    """Return the path of the module that contains the layers of `blocks`, or else of the first."""
    names = [layer.name for layer in find_weight_layers(blocks)] or [blocks[0].name]
    components = find_common_path(names)
    # The path of a module list, such as "layers", would not identify the block.
    is_list = all("".join(name.split(".")[len(components) :][:1]).isdigit() for name in names)
    return ".".join(components) if components and not is_list else names[0]
