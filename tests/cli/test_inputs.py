from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image
from tokenizers import Tokenizer, models, pre_tokenizers

from isometry.cli.inputs import InputOptions, create_batch, read_image
from isometry.cli.models import LoadedModel
from isometry.errors import InvalidInput

GRADIENT = np.arange(0, 256, 17, dtype=np.uint8).reshape(2, 8)


@pytest.mark.parametrize(
    ("filename", "pixels"),
    [
        ("8_bit.png", GRADIENT),
        ("16_bit.png", GRADIENT.astype("<u2") * 257),
        ("16_bit.pgm", GRADIENT.astype("<u2") * 257),
        ("big_endian.tiff", (GRADIENT.astype("u2") * 257).astype(">u2")),
        ("int32.tiff", GRADIENT.astype("i4") * 2**23),
        ("unit_float.tiff", GRADIENT.astype("f4") / 255),
        ("byte_float.tiff", GRADIENT.astype("f4")),
        ("signed_float.tiff", GRADIENT.astype("f4") - 100),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_image_is_scaled_to_8_bits(tmp_path, filename, pixels):
    Image.fromarray(pixels).save(tmp_path / filename)
    np.testing.assert_array_equal(read_image(tmp_path / filename), np.dstack([GRADIENT] * 3))


@pytest.mark.parametrize("pixels", [GRADIENT, GRADIENT.astype("u2") * 257], ids=["8", "16"])
@pytest.mark.parametrize("filename", ["rotated.png", "rotated.tiff"])
def test_exif_orientation_is_applied(tmp_path, filename, pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / filename, exif=exif)
    np.testing.assert_array_equal(np.asarray(read_image(tmp_path / filename))[..., 0], GRADIENT)


def test_image_with_nan_is_rejected(tmp_path):
    Image.fromarray(np.full((2, 2), np.nan, "f4")).save(tmp_path / "nan.tiff")
    with pytest.raises(InvalidInput, match="finite"):
        read_image(tmp_path / "nan.tiff")


def test_truncated_image_is_named_in_the_error(tmp_path):
    path = tmp_path / "truncated.png"
    Image.fromarray(GRADIENT).save(path)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(OSError, match=r"truncated\.png"):
        read_image(path)


@pytest.mark.parametrize("text", ["", " \t\n", "\N{NO-BREAK SPACE}", "caf\udce9"])
def test_invalid_text_is_rejected_before_the_model_loads(cli, text):
    result = cli("diagnose", "missing.json", "--text", "a b", "--text", text)
    assert result.status == 2
    assert "--text must" in result.stderr


def tokenize_texts(directory, texts, pad_token=None, model=None, **tokenizer_options):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate("?abcd_")}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapper = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad_token, **tokenizer_options
    )
    wrapper.save_pretrained(directory)
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=6)
    loaded = LoadedModel(model or transformers.GPT2Model(config), "transformers", str(directory))
    return create_batch(loaded, InputOptions(texts=texts), seed=0)


@pytest.mark.parametrize(("pad_token", "pad_id"), [(None, 0), ("_", 5)])
def test_unequal_texts_are_padded(tmp_path, pad_token, pad_id):
    batch = tokenize_texts(tmp_path, ["a b c", "d"], pad_token)
    assert batch["input_ids"].tolist() == [[1, 2, 3], [4, pad_id, pad_id]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_equal_texts_have_no_mask(tmp_path):
    batch = tokenize_texts(tmp_path, ["a b", "c d"])
    torch.testing.assert_close(batch, {"input_ids": torch.tensor([[1, 2], [3, 4]])})


@pytest.mark.parametrize(("model_max_length", "expected_length"), [(3, 3), (None, 512)])
def test_text_is_truncated_to_the_tokenizer_limit(tmp_path, model_max_length, expected_length):
    batch = tokenize_texts(tmp_path, ["a " * 600], model_max_length=model_max_length)
    assert batch["input_ids"].shape == (1, expected_length)


def test_text_is_truncated_to_the_usable_positions(tmp_path):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 6}
    config = transformers.RobertaConfig(num_hidden_layers=1, max_position_embeddings=10, **sizes)
    model = transformers.RobertaModel(config)
    batch = tokenize_texts(tmp_path, ["b " * 20], model=model)
    assert model(**batch).last_hidden_state.shape == (1, 8, 4)


def test_unlimited_length_gets_the_default_token_count():
    config = transformers.XLNetConfig(n_layer=1, d_model=4, n_head=1, d_inner=4, vocab_size=6)
    loaded = LoadedModel(transformers.XLNetModel(config), "transformers")
    assert create_batch(loaded, InputOptions(), seed=0).shape == (4, 64)


@pytest.mark.parametrize(
    ("is_fixed_size", "model_args", "expected_shape"),
    [
        (False, None, (3, 16, 16)),
        (True, None, (3, 24, 24)),
        (True, {"img_size": 8, "in_chans": 1}, (1, 8, 8)),
    ],
)
def test_timm_wrapper_gets_its_configured_image_size(is_fixed_size, model_args, expected_shape):
    model = torch.nn.Identity()  # A stub, since timm is not a test dependency.
    model.main_input_name = "pixel_values"
    defaults = {"input_size": (3, 24, 24), "fixed_input_size": is_fixed_size}
    model.timm_model = SimpleNamespace(pretrained_cfg=defaults)
    model.config = SimpleNamespace(
        pretrained_cfg={"input_size": [3, 16, 16]}, model_args=model_args, is_encoder_decoder=False
    )
    batch = create_batch(LoadedModel(model, "transformers"), InputOptions(), seed=0)
    assert batch.shape[1:] == expected_shape
