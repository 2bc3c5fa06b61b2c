"""The training jobs: each has a model, a task, a step count and baseline initializations.

The rules of `init_` were tuned on the first five jobs before it ran on the five held-out ones.
Three constants were later tuned on the Mixtral job, so that job is not an independent test.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import transformers
from torch import Tensor, nn

from benchmarks.jobs import baselines, tasks
from benchmarks.jobs.tasks import VOCABULARY_SIZES

CHARACTER_COUNT = VOCABULARY_SIZES["characters"]
NO_SPECIAL_TOKENS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
HEAD_COUNT = 4
CLASS_COUNT = 10  # of Fashion-MNIST


@dataclass(frozen=True)
class Job:
    """A model and its training setup. No run repeats its data, so the models have no dropout.

    Attributes:
        name: The job's key in losses.jsonl.
        build_model: Returns the model for a width, with its default initialization.
        sample_batch: Samples the task's inputs and labels.
        baselines: Functions that reinitialize the default model in place, by name.
        batch_size: The number of examples per step.
        width: The argument of `build_model`.
        step_count: The training budget at which the methods are compared.
        initial_learning_rate: The start of every method's search, on a grid of powers of 2.
        is_held_out: Whether the job was excluded from the initial tuning of `init_`.
        base_job: The job that this one repeats at a larger size, if any.
    """

    name: str
    build_model: Callable[[int], nn.Module]
    sample_batch: tasks.BatchSampler
    baselines: dict[str, Callable[[nn.Module], None]]
    batch_size: int = 16
    width: int = 64
    step_count: int = 400
    initial_learning_rate: float = 4e-3
    is_held_out: bool = False
    base_job: Job | None = None


def build_gpt2(width: int) -> nn.Module:
    config = transformers.GPT2Config(
        vocab_size=CHARACTER_COUNT,
        n_positions=tasks.SEQUENCE_LENGTH,
        n_embd=width,
        n_layer=4,
        n_head=HEAD_COUNT,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        activation_function="gelu",
        use_cache=False,
        **NO_SPECIAL_TOKENS,
    )
    return transformers.GPT2LMHeadModel(config)


def build_decoder(model_type: str, vocabulary_size: int, width: int, **overrides) -> nn.Module:
    """Return a causal language model of `model_type`, with `overrides` in its configuration.

    It has `vocabulary_size` tokens and a hidden size of `width`.
    """
    options = {
        "vocab_size": vocabulary_size,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": HEAD_COUNT,
        "num_key_value_heads": HEAD_COUNT,
        "head_dim": width // HEAD_COUNT,
        "use_cache": False,
        **NO_SPECIAL_TOKENS,
        **overrides,
    }
    config = transformers.AutoConfig.for_model(model_type, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def build_llama(width: int) -> nn.Module:
    return build_decoder("llama", VOCABULARY_SIZES["subwords"], width)


def build_gemma(width: int) -> nn.Module:
    return build_decoder("gemma", VOCABULARY_SIZES["words"], width, num_key_value_heads=1)


def build_mixtral(width: int) -> nn.Module:
    return build_decoder(
        "mixtral",
        CHARACTER_COUNT,
        width,
        num_hidden_layers=2,
        num_key_value_heads=2,
        num_local_experts=4,
        intermediate_size=2 * width,
    )


def build_t5(width: int) -> nn.Module:
    config = transformers.T5Config(
        vocab_size=CHARACTER_COUNT,
        d_model=width,
        d_kv=width // HEAD_COUNT,
        d_ff=4 * width,
        num_layers=3,
        num_heads=HEAD_COUNT,
        dropout_rate=0,
        use_cache=False,
    )
    return transformers.T5ForConditionalGeneration(config)


def build_causal_bert(width: int) -> nn.Module:
    """Return a post-norm BERT of 48 blocks with hidden size `width` and a causal mask.

    The mask is causal because no baseline beat the unigram loss on masked-character prediction.
    """
    config = transformers.BertConfig(
        vocab_size=CHARACTER_COUNT,
        hidden_size=width,
        num_hidden_layers=48,
        num_attention_heads=2,
        intermediate_size=2 * width,
        max_position_embeddings=32,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        pad_token_id=None,
        is_decoder=True,
        use_cache=False,
    )
    return transformers.BertLMHeadModel(config)


def build_vit(width: int) -> nn.Module:
    config = transformers.ViTConfig(
        hidden_size=width,
        num_hidden_layers=4,
        num_attention_heads=HEAD_COUNT,
        num_labels=CLASS_COUNT,
        intermediate_size=2 * width,
        image_size=32,
        patch_size=4,
        num_channels=1,
    )
    return transformers.ViTForImageClassification(config)


def build_resnet(width: int) -> nn.Module:
    config = transformers.ResNetConfig(
        num_channels=1,
        embedding_size=width,
        hidden_sizes=[width, 2 * width, 4 * width],
        depths=[3, 3, 3],
        layer_type="basic",
        num_labels=CLASS_COUNT,
    )
    return transformers.ResNetForImageClassification(config)


def build_convnext(width: int) -> nn.Module:
    config = transformers.ConvNextConfig(
        num_channels=1,
        num_stages=3,
        hidden_sizes=[width, 2 * width, 4 * width],
        depths=[2, 2, 2],
        num_labels=CLASS_COUNT,
    )
    return transformers.ConvNextForImageClassification(config)


class LSTMLanguageModel(nn.Module):
    """A character-level language model with two LSTM layers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CHARACTER_COUNT, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, CHARACTER_COUNT)

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden_states, _ = self.lstm(self.embedding(input_ids))
        return self.head(hidden_states)


def scale_up_job(job: Job) -> Job:
    """Return `job` with twice the width and four times the steps."""
    return replace(
        job,
        name=f"{job.name}, larger",
        width=2 * job.width,
        step_count=4 * job.step_count,
        base_job=job,
    )


sample_character_batch = partial(tasks.sample_next_token_batch, "characters")

WIDTH_SCALED = {"width-scaled": baselines.apply_width_scaling}
SPEEDRUN = {"speedrun": baselines.apply_speedrun_init}
DECODER_BASELINES = WIDTH_SCALED | SPEEDRUN | {"GPT-2": baselines.apply_gpt2_init}

# The default weights of T5, ResNet and the LSTM already scale with the width. GPT-2's default
# already scales its branch outputs, so for that model "width-scaled" is the GPT-2 baseline.
BASE_JOBS = (
    Job("gpt2", build_gpt2, sample_character_batch, WIDTH_SCALED | SPEEDRUN),
    Job(
        "llama", build_llama, partial(tasks.sample_next_token_batch, "subwords"), DECODER_BASELINES
    ),
    Job(
        "post-norm",
        build_causal_bert,
        partial(sample_character_batch, length=32),
        WIDTH_SCALED | {"DeepNorm": baselines.apply_deepnorm_init},
        width=32,
        initial_learning_rate=1e-3,
    ),
    Job(
        "vit",
        build_vit,
        tasks.sample_image_batch,
        WIDTH_SCALED | {"mimetic": baselines.apply_mimetic_init},
    ),
    Job(
        "resnet",
        build_resnet,
        tasks.sample_image_batch,
        {"zero gamma": baselines.apply_zero_gamma_init},
        batch_size=32,
        width=24,
    ),
    Job(
        "gemma",
        build_gemma,
        partial(tasks.sample_next_token_batch, "words"),
        DECODER_BASELINES,
        is_held_out=True,
    ),
    Job("mixtral", build_mixtral, tasks.sample_periodic_batch, DECODER_BASELINES, is_held_out=True),
    Job(
        "t5",
        build_t5,
        tasks.sample_continuation_batch,
        SPEEDRUN | {"GPT-2": baselines.apply_depth_scaling},
        is_held_out=True,
    ),
    Job(
        "convnext",
        build_convnext,
        tasks.sample_image_batch,
        WIDTH_SCALED | {"CaiT": baselines.apply_cait_init},
        batch_size=32,
        width=24,
        is_held_out=True,
    ),
    Job(
        "lstm",
        LSTMLanguageModel,
        sample_character_batch,
        {"Keras": baselines.apply_keras_init},
        width=128,
        is_held_out=True,
    ),
)
LARGER_JOBS = tuple(scale_up_job(job) for job in BASE_JOBS if job.name in ("gpt2", "lstm"))
JOBS = {job.name: job for job in BASE_JOBS + LARGER_JOBS}
