"""Evaluate `diagnose` and `init_` on third-party models, injected faults and training runs.

    python -m benchmarks.verdicts [REPORT ...]

development  The verdicts on the zoo models that the thresholds were tuned on.
held-out     The verdicts on the other zoo models.
pretrained   The verdicts on pretrained checkpoints, which it downloads.
injected     How often the first finding names the block that has an injected fault.
sweeps       The verdicts against the training results of `benchmarks.sweeps`.
init_        Four checks of every zoo model after `init_`.

It requires the `zoo` extra. Each report is a Markdown table.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import isometry as iso
import isometry.torch as isot
from benchmarks.harness import add_selection_argument, create_parser, print_table
from benchmarks.sweeps import SWEEP_POINTS
from benchmarks.sweeps.outcomes import OUTCOME_LABELS, compute_outcome

from support.zoo import ZOO_MODELS, Batch, ZooModel, call_model
from support.zoo.base import Builder
from support.zoo.faults import list_injected_faults
from support.zoo.pretrained import PRETRAINED_MODELS

DIAGNOSIS_RESULTS = ("healthy", "false positive", "error")
MAX_EXCESS_LOSS = 0.6  # in nats, above the loss of uniform predictions
MAX_PARAMETER_MAGNITUDE = 30

HEALTH_CHECK = "healthy"
LOSS_CHECK = f"loss within {MAX_EXCESS_LOSS}"
MAGNITUDE_CHECK = f"no entry above {MAX_PARAMETER_MAGNITUDE}"
FLOAT16_CHECK = "finite in float16"
INIT_CHECKS = (HEALTH_CHECK, LOSS_CHECK, MAGNITUDE_CHECK, FLOAT16_CHECK)


def list_buildable_models() -> Iterator[ZooModel]:
    """Yield the zoo models that build, and print those whose library fails in this environment."""
    for zoo_model in ZOO_MODELS.values():
        try:
            zoo_model.build_model()
        except Exception as error:
            print(f"{zoo_model.name}: skipped, because it failed to build: {error}", flush=True)
        else:
            yield zoo_model


def classify_diagnosis(name: str, build_model: Builder) -> str:
    """Diagnose a model that is known to train, and return one of `DIAGNOSIS_RESULTS`.

    `build_model` returns the model and its batch. The evidence for any result other than "healthy"
    is printed after `name`.
    """
    try:
        report = isot.diagnose(*build_model())
    except iso.IsometryError as error:
        print(f"{name}: error: {error}")
        return "error"
    if report.verdict != "healthy":
        print(f"{name}: {report.verdict} at {report.layer}: {report.findings[0].evidence}")
        return "false positive"
    return "healthy"


def report_zoo_verdicts(is_held_out: bool) -> None:
    """Print the verdict counts by family, for the zoo models that match `is_held_out`."""
    counts_by_family = defaultdict(Counter)
    for zoo_model in list_buildable_models():
        if zoo_model.is_held_out == is_held_out:
            result = classify_diagnosis(zoo_model.name, zoo_model.build_model)
            counts_by_family[zoo_model.family][result] += 1
    counts_by_family["all"] = sum(counts_by_family.values(), Counter())
    rows = [
        (family, *(counts[result] for result in DIAGNOSIS_RESULTS))
        for family, counts in counts_by_family.items()
    ]
    print_table(("family", *DIAGNOSIS_RESULTS), rows)


def report_pretrained_verdicts() -> None:
    rows = [(name, classify_diagnosis(name, build)) for name, build in PRETRAINED_MODELS.items()]
    print_table(("model", "verdict"), rows)


def report_injected_faults() -> None:
    """Print how often each kind of injected fault is located by the first finding."""
    detections_by_kind = defaultdict(list)
    for fault in list_injected_faults():
        first_finding = next(iter(isot.diagnose(*fault.build_model()).findings), None)
        is_detected = (
            first_finding is not None
            and first_finding.is_fault == fault.is_fault
            and fault.is_expected_layer(first_finding.layer)
        )
        if not is_detected:
            print(f"{fault.architecture}, {fault.kind}: {first_finding}")
        detections_by_kind[fault.kind].append(is_detected)
    detections_by_kind["all"] = [*detections for detections in detections_by_kind.values()]
    rows = [(kind, len(results), sum(results)) for kind, results in detections_by_kind.items()]
    print_table(("injected fault", "architectures", "located first"), rows)


def report_sweep_verdicts() -> None:
    """Print the confusion matrix of verdicts and training outcomes, and each disagreement."""
    counts_by_verdict = {"healthy": Counter(), "a fault": Counter()}
    for point in SWEEP_POINTS:
        outcome = compute_outcome(point)
        verdict = isot.diagnose(*point.build_model()).verdict
        is_healthy = verdict == "healthy"
        counts_by_verdict["healthy" if is_healthy else "a fault"][outcome.label] += 1
        if outcome.label == ("fails" if is_healthy else "learns"):
            print(f"{point.sweep}, {point.setting}: {verdict}, progress {outcome.progress:.2f}")
    rows = [
        (verdict, *(counts[label] for label in OUTCOME_LABELS))
        for verdict, counts in counts_by_verdict.items()
    ]
    print_table(("verdict", *OUTCOME_LABELS), rows)


def is_finite_in_float16(model: nn.Module, x: Batch) -> bool:
    """Return whether a float16 copy of `model` runs on `x` and has finite outputs."""
    half_x = tree_map_only(
        torch.Tensor, lambda tensor: tensor.half() if tensor.is_floating_point() else tensor, x
    )
    try:
        outputs = tree_leaves(call_model(copy.deepcopy(model).half(), half_x))
    except RuntimeError, NotImplementedError:  # an operator has no float16 kernel
        return False
    return all(output.isfinite().all() for output in outputs if torch.is_tensor(output))


def compute_excess_loss(logits: torch.Tensor) -> float:
    """Return the cross-entropy of `logits`, averaged over all labels, minus ln(class count)."""
    return float((logits.logsumexp(-1) - logits.mean(-1)).mean()) - math.log(logits.shape[-1])


@torch.no_grad()
def find_init_failures(zoo_model: ZooModel) -> dict[str, str]:
    """Return the `INIT_CHECKS` that `zoo_model` fails after `init_`, each with its evidence.

    The outputs are checked on a batch that `init_` did not use.
    """
    model, x = zoo_model.build_model()
    _, test_batch = zoo_model.build_model(seed=1)
    was_finite = is_finite_in_float16(model, test_batch)
    try:
        isot.init_(model, x, seed=0)
    except iso.IsometryError as error:
        return {HEALTH_CHECK: str(error)}
    failures = {}
    output = call_model(model, test_batch)
    logits = getattr(output, "logits", output)
    if torch.is_tensor(logits) and logits.ndim < 4:  # a 4-dimensional output is an image
        excess_loss = compute_excess_loss(logits)
        if not excess_loss < MAX_EXCESS_LOSS:  # also true for NaN
            failures[LOSS_CHECK] = f"{excess_loss:.2f}"
    max_magnitude = max(parameter.abs().max() for parameter in model.parameters())
    if not max_magnitude <= MAX_PARAMETER_MAGNITUDE:
        failures[MAGNITUDE_CHECK] = f"{max_magnitude:.3g}"
    if was_finite and not is_finite_in_float16(model, test_batch):
        failures[FLOAT16_CHECK] = "finite only before init_"
    return failures


def report_init_checks() -> None:
    """Print how many zoo models pass each of `INIT_CHECKS`, and how many pass all of them."""
    failures_by_model = []
    for zoo_model in list_buildable_models():
        failures = find_init_failures(zoo_model)
        failures_by_model.append(failures)
        if failures:
            print(f"{zoo_model.name}: {failures}", flush=True)
    pass_counts = [
        sum(check not in failures for failures in failures_by_model) for check in INIT_CHECKS
    ]
    row = len(failures_by_model), *pass_counts, failures_by_model.count({})
    print_table(("models", *INIT_CHECKS, "all four"), [row])


REPORTS = {
    "development": partial(report_zoo_verdicts, is_held_out=False),
    "held-out": partial(report_zoo_verdicts, is_held_out=True),
    "pretrained": report_pretrained_verdicts,
    "injected": report_injected_faults,
    "sweeps": report_sweep_verdicts,
    "init_": report_init_checks,
}


def main() -> None:
    parser = create_parser(__doc__)
    add_selection_argument(parser, "reports", REPORTS)
    torch.manual_seed(0)
    for name in parser.parse_args().reports:
        REPORTS[name]()


if __name__ == "__main__":
    main()
