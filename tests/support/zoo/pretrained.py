"""Pretrained checkpoints from the Hugging Face Hub, in evaluation mode, with real inputs.

The images come from scikit-learn, and the speech recordings from Debian's `alsa-utils`.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from support.zoo.base import Builder, ModelAndBatch

TRANSLATIONS = {
    "The river rose overnight and covered the lower fields.": (
        "Der Fluss stieg über Nacht und bedeckte die unteren Felder."
    ),
    "She keeps her old letters in a wooden box under the stairs.": (
        "Sie bewahrt ihre alten Briefe in einer Holzkiste unter der Treppe auf."
    ),
    "Why is the train late again?": "Warum hat der Zug schon wieder Verspätung?",
    "After three years of work, the engineers finally opened the new bridge to traffic.": (
        "Nach drei Jahren Arbeit gaben die Ingenieure die neue Brücke endlich für den Verkehr frei."
    ),
    "Bread needs only flour, water, salt and time.": (
        "Brot braucht nur Mehl, Wasser, Salz und Zeit."
    ),
    "Most stars are too faint to be seen without a telescope.": (
        "Die meisten Sterne sind zu schwach, um ohne Teleskop gesehen zu werden."
    ),
}
SENTENCES = list(TRANSLATIONS)
RECORDING_DIRECTORY = Path("/usr/share/sounds/alsa")
SPOKEN_PHRASES = ("Front Center", "Rear Left", "Side Right")  # also the recordings' file names


def load_checkpoint(name: str, auto_class: str) -> nn.Module:
    """Return the checkpoint `name` in float32, loaded by the transformers class `auto_class`."""
    import transformers

    # Without `dtype`, a checkpoint that is stored in half precision would load in half precision.
    return getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)


def tokenize_sentences(name: str, sentences: list[str]) -> dict[str, Any]:
    """Return `sentences` as a right-padded batch, using the tokenizer of the checkpoint `name`."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(sentences, padding=True, return_tensors="pt"))


def load_images() -> list[Any]:
    """Return scikit-learn's two sample photographs as PIL images."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def load_recording(phrase: str, sampling_rate: int) -> np.ndarray:
    """Return the recording of `phrase`, scaled to [-1, 1] and resampled to `sampling_rate`."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    path = RECORDING_DIRECTORY / f"{phrase.replace(' ', '_')}.wav"
    original_rate, samples = wavfile.read(path)
    return resample_poly(samples / np.iinfo(np.int16).max, sampling_rate, original_rate)


def load_text_model(name: str, auto_class: str = "AutoModelForCausalLM") -> ModelAndBatch:
    return load_checkpoint(name, auto_class), tokenize_sentences(name, SENTENCES)


def load_translation_model(name: str) -> ModelAndBatch:
    model = load_checkpoint(name, "AutoModelForSeq2SeqLM")
    prompts = [f"translate English to German: {sentence}" for sentence in SENTENCES]
    labels = tokenize_sentences(name, list(TRANSLATIONS.values()))["input_ids"]
    decoder_input_ids = model.prepare_decoder_input_ids_from_labels(labels)
    return model, tokenize_sentences(name, prompts) | {"decoder_input_ids": decoder_input_ids}


def load_image_classifier(name: str) -> ModelAndBatch:
    from transformers import AutoImageProcessor

    batch = AutoImageProcessor.from_pretrained(name)(load_images(), return_tensors="pt")
    return load_checkpoint(name, "AutoModelForImageClassification"), dict(batch)


def load_timm_classifier(name: str) -> ModelAndBatch:
    import timm

    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, torch.stack([transform(image) for image in load_images()])


def load_speech_recognizer(name: str) -> ModelAndBatch:
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(name)
    extractor = processor.feature_extractor
    recordings = [load_recording(phrase, extractor.sampling_rate) for phrase in SPOKEN_PHRASES]
    features = extractor(recordings, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    processor.tokenizer.set_prefix_tokens(language="english", task="transcribe")
    transcripts = [f" {phrase}." for phrase in SPOKEN_PHRASES]
    token_ids = processor.tokenizer(transcripts, padding=True, return_tensors="pt").input_ids
    model = load_checkpoint(name, "AutoModelForSpeechSeq2Seq")
    return model, {**features, "decoder_input_ids": token_ids}


LOADERS = {
    "openai-community/gpt2": load_text_model,
    "distilbert/distilgpt2": load_text_model,
    "HuggingFaceTB/SmolLM2-135M-Instruct": load_text_model,
    "google-bert/bert-base-uncased": partial(load_text_model, auto_class="AutoModelForMaskedLM"),
    "sentence-transformers/all-MiniLM-L6-v2": partial(load_text_model, auto_class="AutoModel"),
    "google-t5/t5-small": load_translation_model,
    "google/vit-base-patch16-224": load_image_classifier,
    "microsoft/resnet-50": load_image_classifier,
    "timm/resnet50.a1_in1k": load_timm_classifier,
    "openai/whisper-tiny": load_speech_recognizer,
}
PRETRAINED_MODELS: dict[str, Builder] = {
    name: partial(loader, name) for name, loader in LOADERS.items()
}
