"""Creates the input batch of a model from texts, from image files or at random."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

lazy import numpy as np
lazy import torch
lazy from PIL import Image, ImageOps

from isometry.cli.models import LoadedModel, import_optional
from isometry.cli.options import parse_numbers
from isometry.errors import InvalidInput
lazy from isometry.validation import create_generator, validate_integer, validate_memory

# The size of a random batch, for a model that declares the shape of one example.
_DEFAULT_BATCH_SIZE = 4
_DEFAULT_TOKEN_COUNT = 64
_DEFAULT_DECODER_TOKEN_COUNT = 8
_DEFAULT_IMAGE_SIZE = 224
_MAX_TOKEN_COUNT = 512
_BYTES_PER_INPUT_VALUE = 200.0  # An allowance for the activations that a diagnosis keeps.
_MAX_REASON_LENGTH = 200
_UINT8_MAX = 2**8 - 1
_UINT16_MAX = 2**16 - 1


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """The flags that select a model's input, validated before the model is built.

    Attributes:
        texts: The texts to tokenize.
        image_paths: The image files to preprocess.
        shape: The shape of a random batch. It is empty to use the model's default.
        vocabulary_size: The number of token ids in a random batch, or None for Gaussian values.
    """

    texts: Sequence[str] = ()
    image_paths: Sequence[Path] = ()
    shape: Sequence[int] = ()
    vocabulary_size: int | None = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.texts, self.image_paths, self.shape))) > 1:
            raise InvalidInput("--text, --image and --input-shape are mutually exclusive")
        for text in self.texts:
            if not text.strip():
                raise InvalidInput(f"--text must not be empty or blank, got {text!r}")
            # Python represents undecodable bytes in an argument as lone surrogates.
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise InvalidInput(f"--text must be valid Unicode, got {text!r}")

    @classmethod
    def from_flags(
        cls,
        texts: list[str] | None,
        image_paths: list[Path] | None,
        shape: str | None,
        vocabulary_size: int | None,
    ) -> Self:
        """Return the options for the flag values `texts`, `image_paths` and `vocabulary_size`.

        `shape` is the unparsed value of --input-shape. None means an absent flag.
        """
        return cls(
            texts=texts or (),
            image_paths=image_paths or (),
            shape=parse_numbers("--input-shape", shape or "", int),
            vocabulary_size=vocabulary_size,
        )

    @property
    def uses_preprocessor(self) -> bool:
        return bool(self.texts or self.image_paths)


def create_batch(loaded: LoadedModel, options: InputOptions, seed: int) -> Any:
    """Return the batch that `options` select, in the dtype and on the device of `loaded.model`.

    `seed` determines a random batch, which is used if `options` have no texts or images.
    """
    batch: Any
    if options.texts:
        batch = _tokenize_texts(loaded, options.texts)
    elif options.image_paths:
        batch = _preprocess_images(loaded, options.image_paths)
    else:
        batch = _sample_batch(loaded, options, seed)
    if not loaded.is_torch:
        return batch
    if isinstance(batch, dict):
        batch = {name: _convert_input(value, loaded.model) for name, value in batch.items()}
    else:
        batch = _convert_input(torch.as_tensor(batch), loaded.model)
    if loaded.library == "transformers" and loaded.model.config.is_encoder_decoder:
        if not isinstance(batch, dict):
            batch = {loaded.model.main_input_name: batch}
        batch |= _create_decoder_inputs(batch)
    return batch


def read_image(path: Path) -> Image.Image:
    """Return the image file at `path` as an upright 8-bit RGB image."""
    try:
        with Image.open(path) as file:
            # Pillow opens a 16-bit PGM file in its 32-bit mode "I".
            is_16_bit = file.mode.startswith("I;16") or (file.format == "PPM" and file.mode == "I")
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"cannot read --image {path}: {reason}") from None
    if is_16_bit or image.mode in ("I", "F"):  # `convert` would clip these modes at 255.
        pixels = np.asarray(image, dtype=float)
        if not np.isfinite(pixels).all():
            raise InvalidInput(f"--image {path} must have finite pixel values, got NaN or infinity")
        black, white = (0, _UINT16_MAX) if is_16_bit else _infer_pixel_range(pixels)
        scaled_pixels = np.rint(_UINT8_MAX * (pixels - black) / (white - black))
        image = Image.fromarray(scaled_pixels.astype(np.uint8))
    return image.convert("RGB")


def _infer_pixel_range(pixels: Any) -> tuple[float, float]:
    """Return the values of black and white for 32-bit `pixels`, whose format defines neither."""
    low, high = pixels.min(), pixels.max()
    for white in (1, _UINT8_MAX, _UINT16_MAX):
        if low >= 0 and high <= white:
            return 0, white
    return min(low, 0), max(high, 0)


def _preprocess_images(loaded: LoadedModel, paths: Sequence[Path]) -> Any:
    images = [read_image(path) for path in paths]
    if loaded.library != "timm":
        processor = _load_preprocessor(loaded, "AutoImageProcessor", "--image")
        return dict(processor(images, return_tensors="pt"))
    timm_data = import_optional("timm.data")
    transform = timm_data.create_transform(**timm_data.resolve_model_data_config(loaded.model))
    return torch.stack([transform(image) for image in images])


def _tokenize_texts(loaded: LoadedModel, texts: Sequence[str]) -> dict[str, Any]:
    """Tokenize `texts` with the tokenizer of `loaded`, with an attention mask if any is padded."""
    tokenizer = _load_preprocessor(loaded, "AutoTokenizer", "--text")
    # Without tokenizer files, Transformers creates a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InvalidInput(f"--text needs tokenizer files in {loaded.preprocessor_location}")
    for text in texts:
        if not tokenizer(text, add_special_tokens=False)["input_ids"]:
            raise InvalidInput(f"--text must contain at least one token, got {text!r}")
    limits = (_MAX_TOKEN_COUNT, tokenizer.model_max_length, _get_position_limit(loaded.model))
    token_limit = int(min(limit for limit in limits if limit is not None and limit > 0))
    rows = tokenizer(list(texts), truncation=True, max_length=token_limit)["input_ids"]
    lengths = torch.tensor([len(row) for row in rows])
    max_length = int(lengths.max())
    if max_length < 2:
        raise InvalidInput(f"the longest --text must have at least 2 tokens, got {max_length}")
    # The padding is masked, so any valid id serves for a tokenizer that has no pad token.
    pad_id = tokenizer.pad_token_id
    if pad_id is None or pad_id >= loaded.model.config.get_text_config().vocab_size:
        pad_id = 0
    batch = {"input_ids": torch.tensor([row + [pad_id] * (max_length - len(row)) for row in rows])}
    if lengths.min() < max_length:
        batch["attention_mask"] = (torch.arange(max_length) < lengths[:, None]).long()
    return batch


def _load_preprocessor(loaded: LoadedModel, class_name: str, flag: str) -> Any:
    if loaded.library != "transformers":
        raise InvalidInput(
            f"{flag} needs a model with a preprocessor, got {type(loaded.model).__name__}; "
            "use --input-shape"
        )
    location = loaded.preprocessor_location
    try:
        preprocessor_class = getattr(import_optional("transformers"), class_name)
        return preprocessor_class.from_pretrained(location, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
        raise InvalidInput(f"{flag} needs a preprocessor in {location}: {reason}") from None


def _sample_batch(loaded: LoadedModel, options: InputOptions, seed: int) -> Any:
    """Return a NumPy batch for `loaded` and `options`: uniform token ids or standard normals.

    `seed` determines the values.
    """
    shape = [
        validate_integer("each size in --input-shape", size)
        for size in options.shape or [_DEFAULT_BATCH_SIZE, *_get_example_shape(loaded)]
    ]
    validate_memory(_BYTES_PER_INPUT_VALUE * math.prod(shape), f"an input of shape {tuple(shape)}")
    rng = create_generator(seed)
    if vocabulary_size := options.vocabulary_size or _get_vocabulary_size(loaded):
        return rng.integers(vocabulary_size, size=shape)
    return rng.standard_normal(shape, "float32")


def _get_example_shape(loaded: LoadedModel) -> list[int]:
    model = loaded.model
    if loaded.library == "timm":
        return list(model.pretrained_cfg["input_size"])
    if loaded.library == "transformers" and model.main_input_name == "input_ids":
        position_count = _get_position_count(model)
        if position_count is None:
            return [_DEFAULT_TOKEN_COUNT]
        return [min(_DEFAULT_TOKEN_COUNT, position_count // 2)]
    if loaded.library == "transformers" and hasattr(model, "timm_model"):
        return _get_timm_wrapper_shape(model)
    if loaded.library == "transformers" and model.main_input_name == "pixel_values":
        image_size = getattr(model.config, "image_size", _DEFAULT_IMAGE_SIZE)
        if isinstance(image_size, int):
            image_size = (image_size, image_size)
        return [model.config.num_channels, *image_size]
    raise InvalidInput(
        f"{type(model).__name__} declares no input shape; pass one, such as --input-shape 8,3,32,32"
    )


def _get_timm_wrapper_shape(model: Any) -> list[int]:
    """Return the shape of one image for `model`, a Transformers wrapper of a timm model."""
    defaults = model.timm_model.pretrained_cfg
    channel_count, *image_size = defaults["input_size"]
    # The wrapper builds the architecture from its defaults and `model_args` alone.
    if not defaults.get("fixed_input_size"):
        saved_values = getattr(model.config, "pretrained_cfg", None) or {}
        image_size = saved_values.get("input_size", defaults["input_size"])[1:]
    arguments = model.config.model_args or {}
    image_size = arguments.get("img_size") or image_size
    if isinstance(image_size, int):
        image_size = [image_size, image_size]
    return [arguments.get("in_chans", channel_count), *image_size]


def _get_position_count(model: Any) -> int | None:
    """Return the `max_position_embeddings` of `model`, or None if its length is unlimited."""
    position_count = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    # A model with relative positions can declare -1.
    return position_count if position_count is not None and position_count > 0 else None


def _get_position_limit(model: Any) -> int | None:
    """Return the largest number of tokens that `model` accepts, or None if there is no limit."""
    position_count = _get_position_count(model)
    if position_count is None:
        return None
    for name, module in model.named_modules():
        # A position table with a padding row, as in RoBERTa, starts after that row.
        padding_index = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding_index is not None:
            return position_count - padding_index - 1
    return position_count


def _get_vocabulary_size(loaded: LoadedModel) -> int | None:
    if loaded.library == "transformers" and loaded.model.main_input_name == "input_ids":
        return loaded.model.config.get_text_config().vocab_size
    return None


def _convert_input(value: Any, model: Any) -> Any:
    """Move the tensor `value` to the device of `model`, and cast a float to the model's dtype."""
    if not isinstance(value, torch.Tensor):
        return value
    parameter = next(model.parameters(), torch.empty(0))
    return value.to(parameter) if value.is_floating_point() else value.to(parameter.device)


def _create_decoder_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    """Return decoder inputs: the token ids of `batch`, or consecutive ids, shifted right by one."""
    token_ids = batch.get("input_ids")
    if token_ids is None:
        batch_size = len(next(iter(batch.values())))
        token_ids = torch.arange(_DEFAULT_DECODER_TOKEN_COUNT).expand(batch_size, -1)
    inputs = {"decoder_input_ids": token_ids.roll(1, 1)}
    if "attention_mask" in batch:
        inputs["decoder_attention_mask"] = batch["attention_mask"].roll(1, 1)
        inputs["decoder_attention_mask"][:, 0] = 1  # The first position can attend only to itself.
    return inputs
