"""Rewrite a quantized ONNX model so that it stays accurate on a chip with stuck bits in its weight memory."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when onnxruntime is imported

if TYPE_CHECKING:
    from faqonnx.base.errors import InputError as InputError
    from faqonnx.campaign.estimate import estimate_campaign as estimate_campaign
    from faqonnx.campaign.replay import replay_fault as replay_fault
    from faqonnx.campaign.run import run_campaign as run_campaign
    from faqonnx.campaign.statistics import Campaign as Campaign
    from faqonnx.campaign.statistics import Campaigns as Campaigns
    from faqonnx.chip.faultmap import FaultMap as FaultMap
    from faqonnx.chip.generate import generate_faultmap as generate_faultmap
    from faqonnx.chip.generate import merge_faultmaps as merge_faultmaps
    from faqonnx.chip.logs.importing import import_faultmap as import_faultmap
    from faqonnx.chip.logs.importing import import_faultmaps as import_faultmaps
    from faqonnx.chip.mapping.mapping import Mapping as Mapping
    from faqonnx.compiler.learn import Learning as Learning
    from faqonnx.compiler.learn import learn_mapping as learn_mapping
    from faqonnx.conversion.pipeline import convert as convert
    from faqonnx.conversion.quantize import Quantization as Quantization
    from faqonnx.conversion.quantize import quantize as quantize
    from faqonnx.conversion.result import Conversion as Conversion
    from faqonnx.data.dataset import Dataset as Dataset
    from faqonnx.demo.run import run_demo as run_demo
    from faqonnx.graph.halves import SplitModel as SplitModel
    from faqonnx.graph.model import Model as Model
    from faqonnx.release.evaluate import Evaluation as Evaluation
    from faqonnx.release.evaluate import evaluate as evaluate
    from faqonnx.release.fleet import Fleet as Fleet
    from faqonnx.release.fleet import fleet as fleet
    from faqonnx.release.gate import Verdict as Verdict
    from faqonnx.release.gate import gate as gate
    from faqonnx.release.inspect import Inspection as Inspection
    from faqonnx.release.inspect import inspect as inspect
    from faqonnx.release.limits import Limits as Limits
    from faqonnx.release.sweep import Sweep as Sweep
    from faqonnx.release.sweep import sweep as sweep
    from faqonnx.report.plots.chip import plot_faultmap as plot_faultmap
    from faqonnx.report.write import write_report as write_report
    from faqonnx.splitting.bottleneck.bottleneck import Bottleneck as Bottleneck
    from faqonnx.splitting.bottleneck.bottleneck import bottleneck as bottleneck
    from faqonnx.splitting.cuts import Cuts as Cuts
    from faqonnx.splitting.cuts import Splitting as Splitting
    from faqonnx.splitting.cuts import list_cuts as list_cuts
    from faqonnx.splitting.cuts import split as split
    from faqonnx.splitting.harden import Hardening as Hardening
    from faqonnx.splitting.harden import harden as harden
    from faqonnx.splitting.link import Link as Link
    from faqonnx.training.fault_aware import make_fault_aware as make_fault_aware
    from faqonnx.training.retrain import Retraining as Retraining
    from faqonnx.training.retrain import retrain as retrain

# Each name is imported on first use, so that a command pays only for the libraries that it needs.
_MODULES = {
    "Bottleneck": "splitting.bottleneck.bottleneck",
    "Campaign": "campaign.statistics",
    "Campaigns": "campaign.statistics",
    "Conversion": "conversion.result",
    "Cuts": "splitting.cuts",
    "Dataset": "data.dataset",
    "Evaluation": "release.evaluate",
    "FaultMap": "chip.faultmap",
    "Fleet": "release.fleet",
    "Hardening": "splitting.harden",
    "InputError": "base.errors",
    "Inspection": "release.inspect",
    "Learning": "compiler.learn",
    "Limits": "release.limits",
    "Link": "splitting.link",
    "Mapping": "chip.mapping.mapping",
    "Model": "graph.model",
    "Quantization": "conversion.quantize",
    "Retraining": "training.retrain",
    "SplitModel": "graph.halves",
    "Splitting": "splitting.cuts",
    "Sweep": "release.sweep",
    "Verdict": "release.gate",
    "bottleneck": "splitting.bottleneck.bottleneck",
    "convert": "conversion.pipeline",
    "estimate_campaign": "campaign.estimate",
    "evaluate": "release.evaluate",
    "fleet": "release.fleet",
    "gate": "release.gate",
    "generate_faultmap": "chip.generate",
    "harden": "splitting.harden",
    "import_faultmap": "chip.logs.importing",
    "import_faultmaps": "chip.logs.importing",
    "inspect": "release.inspect",
    "learn_mapping": "compiler.learn",
    "list_cuts": "splitting.cuts",
    "make_fault_aware": "training.fault_aware",
    "merge_faultmaps": "chip.generate",
    "plot_faultmap": "report.plots.chip",
    "quantize": "conversion.quantize",
    "replay_fault": "campaign.replay",
    "retrain": "training.retrain",
    "run_campaign": "campaign.run",
    "run_demo": "demo.run",
    "split": "splitting.cuts",
    "sweep": "release.sweep",
    "write_report": "report.write",
}
_NEED_TORCH = ("training", "splitting.bottleneck")

if not TYPE_CHECKING:
    __all__ = [name for name, module in _MODULES.items() if not module.startswith(_NEED_TORCH)]

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'faqonnx' has no attribute {name!r}")
        return getattr(import_module(f"faqonnx.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
