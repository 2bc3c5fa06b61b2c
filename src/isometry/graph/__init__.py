"""The traced graph of a model, its replay, and the block tree that is parsed from it.

A framework implements `adapter.ModelAdapter` and `backend.Backend`, and traces a model into a
`graph.Graph` of `primitives.Node`s. `replay.Replay` re-executes any part of that graph.
`parser.parse_graph` matches the `patterns` against it, and returns a `tree.BlockTree` of the
`blocks`. This package imports none of its consumers.
"""
