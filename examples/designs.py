"""Generate the figures of docs/transformers.md.

Usage: python examples/designs.py OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

from matplotlib import pyplot

import isometry as iso

output_directory = Path(sys.argv[1])
options_by_name = {"post-norm": {"post_norm": True}, "pre-norm": {}, "GPT-2": {"scaling": "gpt2"}}
networks = {
    name: iso.transformer(96, width=12288, heads=96, tokens=2048, causal=True, **options)
    for name, options in options_by_name.items()
}

# Signal propagation through three transformers of the size of GPT-3.
figure, axes = pyplot.subplots(1, 3, figsize=(10, 3.4), sharey=True, layout="constrained")
for ax, (name, network) in zip(axes, networks.items(), strict=True):
    iso.plot.propagation(iso.propagate(network), ax).set(title=name, ylim=(-5, 3.3))
    if ax is not axes[-1]:
        ax.get_legend().remove()
figure.savefig(output_directory / "designs.png", dpi=110)

# The spectra of the two pre-norm designs.
names = ["pre-norm", "GPT-2"]
ax = iso.plot.spectrum(*(iso.predict(networks[name]) for name in names), labels=names)
ax.figure.savefig(output_directory / "designs_spectra.png", dpi=110)

# Prediction against simulation, for a transformer that is small enough to simulate.
small_network = iso.transformer(6, width=32, heads=4, tokens=24, causal=True, scaling="gpt2")
ax = iso.plot.spectrum(iso.predict(small_network), iso.simulate(small_network, trials=4, seed=0))
ax.figure.savefig(output_directory / "designs_check.png", dpi=110)

# Rank collapse and entropy collapse, by the scales of the logits and of the branches.
ax = iso.plot.phase(iso.attention_phases(iso.transformer(24, tokens=512, post_norm=True), 20, 16))
ax.figure.savefig(output_directory / "attention_phases.png", dpi=110)
