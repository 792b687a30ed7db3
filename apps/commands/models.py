"""Commands on one model, in this process and with no cluster: `quantize`, `export` and `bench`."""

import json
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

from apps import plots
from apps.commands import distilling
from apps.commands.naming import named_model
from apps.result import Result, mebibytes, table
from conf.errors import InputError
from conf.home import home
from conf.kinds import DEFAULT_KIND, served_kinds
from conf.progress import heartbeat
from conf.schema import Settings
from load_tests.traffic.base import traffic_of
from modeling.backends import machine
from modeling.bench import compare
from modeling.export.writer import Export, check_free
from modeling.kinds.lookup import kind_named, kind_of
from modeling.kinds.samples import Samples, read_samples
from train.evaluation.base import sample_inputs


def reports_folder(settings: Settings, command: str) -> Path:
    if "://" in (settings.out or ""):
        raise InputError(f"out={settings.out} is not valid: `{command}` writes to a local folder.")
    folder = Path(settings.out or home() / "reports" / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()


def _export(model: str, settings: Settings) -> Export:
    source = named_model(model, settings)[0]()
    kind = kind_of(source, settings.kind, DEFAULT_KIND)
    given = settings.data.train and Samples.split(sample_inputs(source, kind, settings))
    samples = given or read_samples(source.folder, kind)
    vary = traffic_of(kind).vary if kind in served_kinds() else None
    return Export(source, kind, samples, vary=vary, settings=settings)


def quantize(model: str, out: str, settings: Settings) -> Result:
    machine.claim(settings.engine.threads)
    check_free(folder := Path(out).expanduser().absolute())
    exporter = _export(model, settings)
    teacher = model if settings.model.revision or not exporter.source.manifest else str(exporter.source.folder)
    settings = distilling.with_run(teacher, exporter.source, exporter.kind, settings)
    with heartbeat("Quantising"):
        report = exporter.to_fp4(folder, settings.quant)
    fidelity = report.to_json()
    size = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    figures = {key: value for key, value in fidelity.items() if not isinstance(value, dict)}
    row = [*(f"{value:.4g}" if isinstance(value, float) else value for value in figures.values()), mebibytes(size)]
    reasons = report.quantization.dense_layers if report.quantization else {}
    dense = [f"{name} stays in BF16: {why}." for name, why in reasons.items()]
    data = {
        "model": str(folder),
        "fidelity": fidelity,
        "size_bytes": size,
        "proof": report.proof and asdict(report.proof),
    }
    return Result(data, [table([*figures, "size"], [row]), *dense, f"The model is in {folder}."])


def export(model: str, out: str, settings: Settings) -> Result:
    machine.claim(settings.engine.threads)
    check_free(folder := Path(out).expanduser().absolute())
    proof = _export(model, settings).to_bf16(folder)
    return Result({"model": str(folder), "proof": proof and asdict(proof)}, [f"The model is in {folder}."])


def bench(model: str, settings: Settings) -> Result:
    if config := compare.bare_config(model):
        report = compare.compare_random(config, settings.engine)
    else:
        machine.claim(settings.engine.threads)
        exporter = _export(model, settings)
        with tempfile.TemporaryDirectory() as scratch:
            exporter.to_bf16(bf16 := Path(scratch) / "bf16")
            # The gate is for what goes into service. Here a poor agreement is a result.
            no_gate = replace(settings.quant, min_agreement=0, max_kl=float("inf"), min_psnr=0)
            exporter.to_fp4(fp4 := Path(scratch) / "fp4", no_gate)
            report = compare.compare_folders(
                {"bf16": bf16, "fp4": fp4}, kind_named(exporter.kind).fidelity, settings.engine
            )
    folder = reports_folder(settings, "bench")
    data = report.to_json() | {"plot": str(plots.latencies(report.results, folder / "bench.png"))}
    (folder / "bench.json").write_text(json.dumps(data, indent=1))
    header, *rows = report.rows()
    return Result(data, [table(header, rows), *report.notes(), f"The report and plot are in {folder}."])
