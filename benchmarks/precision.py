"""The time until a campaign knows its critical share to 0.05 points, beside PyTorchFI with uniform faults.

python benchmarks/precision.py [ResNet-20 ResNet-18] [weights features int8]      # needs what campaigns.py needs

PyTorchFI's time is that which it takes for a fault, times the uniform faults that the normal interval needs. That interval
makes no allowance for rare harm, as ours does, so the comparison favours it.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from campaigns import SAMPLES, peer_run, prepared, with_pytorchfi
from common import CASES, heading, row

import faqonnx
from faqonnx.evaluation.estimates import z_score

PRECISION = 0.0005
KINDS = {"weights": "weight", "features": "feature", "int8": "weight"}


def uniform_faults(campaign: faqonnx.Campaign) -> int:
    shares = np.array([each["sdc_critical"] for each in campaign.rows]) / campaign.samples
    deviations = shares - campaign.total.share("sdc_critical")
    variance = np.average(deviations**2, weights=[each["stands_for"] for each in campaign.rows])
    return round(variance * (z_score(0.95) / PRECISION) ** 2)


def main(folder: Path, names: list[str], kinds: list[str]) -> None:
    heading(
        "Model", "Faults", "Critical", "Faults run", "Seconds", "Uniform faults", "PyTorchFI, seconds", "Times sooner"
    )
    for name in names:
        network, pictures, inputs = prepared(name, folder)
        for kind in kinds:
            config = inputs | {"faults": [{"kind": KINDS[kind], "layers": "*Conv", "precision": PRECISION}]}
            config |= {"model": str(CASES[name].model)} if kind == "int8" else {}
            start = time.perf_counter()
            campaign = faqonnx.run_campaign(config, results := folder / f"{name} {kind}")
            seconds, needed, peer = time.perf_counter() - start, uniform_faults(campaign), ["", ""]
            if kind == "weights":
                theirs = needed * peer_run(with_pytorchfi, network, pictures, results)[0]
                peer = [f"{theirs:,.0f}", round(theirs / seconds)]
            share = f"{campaign.total.share('sdc_critical'):.2%}"
            row(name, kind, share, f"{campaign.planned:,}", round(seconds), f"{needed:,}", *peer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        names, kinds = ([each for each in known if each in sys.argv] or list(known) for known in (SAMPLES, KINDS))
        main(Path(scratch), names, kinds)
