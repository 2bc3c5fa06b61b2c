"""The accumulator of the theory's layers for one chain of blocks."""

from isometry.conversion.context import ConversionContext, create_block_error
from isometry.graph.blocks import AffineBlock, Block
from isometry.network.layers import Dense, Layer


class LayerBuilder:
    """The layers that the rules have produced so far for one chain.

    One layer of the theory often spans several blocks, so the builder defers work in three ways.

    Attributes:
        context: The state that all the chains of the model share.
        layers: The layers so far.
        width: The number of channels after those layers, once a weight layer has set it.
        pending_gain: A constant factor on the output, which the next weight layer absorbs.
        open_layer: The last layer, if later blocks can still extend it. A `Dense` layer can take a
            norm and an activation, and an `Attention` layer can take its output projection.
        pending_padding: The first of the rearrangements directly before the current block. They
            are supported only as the padding of a convolution.
    """

    def __init__(self, context: ConversionContext, width: int | None = None) -> None:
        self.context = context
        self.layers: list[Layer] = []
        self.width = width
        self.pending_gain = 1.0
        self.open_layer: Layer | None = None
        self.pending_padding: Block | None = None

    def append_layer(self, layer: Layer, is_open: bool = False) -> None:
        """Append `layer`, which must have absorbed `pending_gain`.

        If `is_open` is true, it becomes `open_layer`, which later blocks can extend.
        """
        self.layers.append(layer)
        self.pending_gain = 1.0
        self.open_layer = layer if is_open else None

    def replace_open_layer(self, layer: Layer, is_open: bool = False) -> None:
        """Replace `open_layer` with its extension `layer`, and keep `pending_gain`.

        If `is_open` is true, later blocks can extend `layer` further.
        """
        self.layers[-1] = layer
        self.open_layer = layer if is_open else None

    def multiply_gain(self, factor: float) -> None:
        """Multiply `pending_gain` by `factor`, whose sign does not affect singular values."""
        self.pending_gain *= abs(factor)

    def consume_gain(self) -> float:
        """Return `pending_gain` for the caller to absorb into a layer, and reset it to 1."""
        gain = self.pending_gain
        self.pending_gain = 1.0
        return gain

    def flush_gain(self) -> None:
        """Append `pending_gain` as a scaled orthogonal layer, unless it is 1."""
        if self.pending_gain != 1:
            self.append_layer(Dense(sigma_w=self.pending_gain))

    def update_width(self, block: AffineBlock) -> None:
        """Set `width` to the fan-out of `block`, after checking it against the fan-in."""
        if self.width not in (None, block.shape.fan_in):
            raise create_block_error(
                block,
                f"has fan_in={block.shape.fan_in} after a layer of width {self.width}, so it reads "
                "several positions at once, or a part of one",
            )
        self.width = block.shape.fan_out

    def validate_no_padding(self) -> None:
        """Raise `UnsupportedModel` if there is a rearrangement that no convolution has absorbed."""
        if self.pending_padding:
            raise create_block_error(
                self.pending_padding, "rearranges or drops entries, which the theory does not cover"
            )

    def build_layers(self) -> tuple[Layer, ...]:
        """Return all the layers, including one for any `pending_gain`."""
        self.flush_gain()
        return tuple(self.layers)
