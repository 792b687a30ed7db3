"""Commands on one model, in this process and with no cluster: `eval`, `quantize`, `export` and `bench`."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from apps import plots
from apps.result import Result, mebibytes, quality_table, table
from conf.errors import InputError
from conf.home import home
from conf.schema import Settings
from modeling import machine
from modeling.bench import compare
from modeling.export import Export, check_free
from modeling.kinds import kind_of
from modeling.samples import Samples, read_samples
from modeling.source import open_source
from train import evaluate as evaluator


def _reports(settings: Settings, command: str) -> Path:
    if "://" in (settings.out or ""):
        raise InputError(f"out={settings.out} is not valid: `{command}` writes to a local folder.")
    folder = Path(settings.out or home() / "reports" / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()


def _export(model: str, settings: Settings) -> Export:
    source = open_source(model, settings.model.revision)
    kind = kind_of(source, settings.kind, "decision")
    given = settings.data.train and Samples.split(evaluator.sample_inputs(source, settings))
    return Export(source, kind, given or read_samples(source.folder, kind))


def evaluate(model: str, settings: Settings) -> Result:
    machine.claim(settings.engine.threads)
    report = evaluator.evaluate(open_source(model, settings.model.revision), settings)
    folder = _reports(settings, "eval")
    report["plot"] = str(plots.reliability(report["reliability"], folder / "reliability.png"))
    (folder / "eval.json").write_text(json.dumps(report, indent=1))
    mistakes = table(["question", "truth", "answer", "count"], (list(row.values()) for row in report["confusions"]))
    figures = quality_table(dict(list(report["questions"].items())[:50]) | {"(all)": report["metrics"]})
    return Result(report, [figures, "The commonest confusions:", mistakes, f"The report and plot are in {folder}."])


def quantize(model: str, out: str, settings: Settings) -> Result:
    machine.claim(settings.engine.threads)
    check_free(folder := Path(out).expanduser().absolute())
    fidelity = _export(model, settings).to_fp4(folder, settings.quant)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    row = [
        fidelity["method"],
        fidelity["agreement"],
        f"{fidelity['kl']:.4f}",
        fidelity["answers"],
        mebibytes(size),
    ]
    dense = [f"{name} stays in BF16: {why}." for name, why in fidelity.get("dense_layers", {}).items()]
    display = [
        table(["method", "agreement", "KL", "answers", "size"], [row]),
        *dense,
        f"The model is in {folder}.",
    ]
    return Result({"model": str(folder), "fidelity": fidelity, "size_bytes": size}, display)


def export(model: str, out: str, settings: Settings) -> Result:
    machine.claim(settings.engine.threads)
    check_free(folder := Path(out).expanduser().absolute())
    _export(model, settings).to_bf16(folder)
    return Result({"model": str(folder)}, [f"The model is in {folder}."])


def bench(model: str, settings: Settings) -> Result:
    if config := compare.bare_config(model):
        report = compare.compare_random(config, settings.engine)
    else:
        machine.claim(settings.engine.threads)
        exporter = _export(model, settings)
        with tempfile.TemporaryDirectory() as scratch:
            exporter.to_bf16(bf16 := Path(scratch) / "bf16")
            # The gate is for what goes into service. Here a poor agreement is a result.
            exporter.to_fp4(fp4 := Path(scratch) / "fp4", replace(settings.quant, min_agreement=0, max_kl=float("inf")))
            report = compare.compare_folders({"bf16": bf16, "fp4": fp4}, settings.engine)
    folder = _reports(settings, "bench")
    report["plot"] = str(plots.latencies(report["results"], folder / "bench.png"))
    (folder / "bench.json").write_text(json.dumps(report, indent=1))
    header, *rows = compare.rows(report)
    return Result(report, [table(header, rows), *compare.notes(report), f"The report and plot are in {folder}."])
