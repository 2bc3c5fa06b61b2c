"""Transfers between the host and an emulated accelerator."""

from collections import Counter
from collections.abc import Sequence

from benchmarks.harness import print_header, print_row, print_table
from benchmarks.scale.cases import CALL_FACTORIES, CASES

from support.emulated_device import EmulatedTensor, Transfer, copy_to_device, emulate_device

LOCATION_COUNT = 8  # of the source lines that are listed, by bytes and by count


def report_transfers(case_names: Sequence[str], call_names: Sequence[str], verbose: bool) -> None:
    """Print the transfers of each call on each case, and their source lines if `verbose`."""
    EmulatedTensor.has_float64 = True
    print_header(
        "model",
        "call",
        "bytes per parameter, to the host",
        "to the device",
        "synchronizations, first call",
        "second call",
    )
    for case_name in case_names:
        cpu_model, cpu_x = CASES[case_name].build()
        parameter_count = sum(parameter.numel() for parameter in cpu_model.parameters())
        for call_name in call_names:
            with emulate_device() as transfers:
                model = copy_to_device(cpu_model)
                call = CALL_FACTORIES[call_name](model, cpu_x.to(model.device))
                transfers.clear()
                call()
                first = list(transfers)
                transfers.clear()
                call()
            to_host_bytes = sum(item.byte_count for item in first if item.is_to_host)
            to_device_bytes = sum(item.byte_count for item in first) - to_host_bytes
            print_row(
                case_name,
                f"`{call_name}`",
                f"{to_host_bytes / parameter_count:.2g}",
                f"{to_device_bytes / parameter_count:.2g}",
                sum(item.is_to_host for item in first),
                sum(item.is_to_host for item in transfers),
            )
            if verbose:
                print_locations(first)


def print_locations(transfers: Sequence[Transfer]) -> None:
    """Print the source lines with the most `transfers`, and those with the most bytes."""
    counts: Counter[str] = Counter()
    byte_counts: Counter[str] = Counter()
    for item in transfers:
        key = f"{item.location}, to the {'host' if item.is_to_host else 'device'}"
        counts[key] += 1
        byte_counts[key] += item.byte_count
    keys = dict(byte_counts.most_common(LOCATION_COUNT) + counts.most_common(LOCATION_COUNT))
    print_table(("line", "count", "bytes"), ((key, counts[key], byte_counts[key]) for key in keys))
