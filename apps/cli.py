"""The `seatrial` command. Each command imports what it needs only when it runs, so `--help` is quick."""

import errno
import json
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from apps.result import Result
from conf.errors import CheckError, InputError, shortage
from conf.home import home
from conf.logs import COMMAND, keep_log
from conf.schema import Settings

app = typer.Typer(
    help="From a labelled file to a fine-tuned, 4-bit, load-tested model behind an HTTP endpoint. "
    "Settings are KEY=VALUE; `seatrial settings` lists them. With --json, any command prints one JSON object.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _not_a_setting(out: str) -> str:
    from conf.load import is_override

    if is_override(out):
        raise InputError(f"'{out}' is a setting: name the place to write to before it, or write ./{out}.")
    return out


Out = Annotated[str, typer.Argument(callback=_not_a_setting)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)]
RecipeAndOverrides = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] [KEY=VALUE]...", show_default=False)]
Runs = Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", show_default=False)]
OptionalId = Annotated[str | None, typer.Argument(metavar="[ID]", show_default=False)]
All = Annotated[bool, typer.Option("--all", help="Also show the oldest.")]
SLOW_TO_START = "run", "train", "tune", "probe", "submit", "quantize", "export", "eval", "predict", "bench", "up"


def _settings(arguments: list[str] | None, recipe: str | None = None) -> Settings:
    """With a default `recipe`, a first argument that is no setting names another, or a YAML file."""
    from conf.load import load

    arguments = list(arguments or [])
    if arguments and "=" not in arguments[0] and (recipe or arguments[0].endswith((".yaml", ".yml"))):
        recipe = arguments.pop(0)
    return load(recipe, arguments)


@app.command()
def run(arguments: RecipeAndOverrides = None) -> Result:
    """Train, quantise, deploy in BF16 and FP4, and stress-check."""
    settings = _settings(arguments, "decision")
    from apps.commands import submitting

    return submitting.run(settings)


@app.command()
def train(arguments: RecipeAndOverrides = None) -> Result:
    """Train alone. The same `out` resumes."""
    settings = _settings(arguments, "decision")
    from apps.commands import training

    return training.train(settings)


@app.command()
def tune(arguments: RecipeAndOverrides = None) -> Result:
    """Train with several values, as in train.lr=1e-4,1e-3 or train.lr=1e-4..1e-2, and pick the best."""
    from conf.search import Search

    search = Search.of(arguments or [])
    settings = _settings(search.common, "decision")
    from apps.commands import tuning

    return tuning.tune(settings, search)


@app.command()
def runs(names: Runs = None, everything: All = False) -> Result:
    """List the training runs, or compare those that are named."""
    from apps.commands import history

    return history.compare(names) if names else history.list_runs(everything)


@app.command()
def prune(names: Runs = None, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False) -> Result:
    """Say which runs no submission needs, and remove them if you agree."""
    from apps.commands import history

    return history.prune(names or [], yes)


@app.command()
def probe(arguments: RecipeAndOverrides = None) -> Result:
    """Will this train here, and in what memory and time?"""
    settings = _settings(arguments, "decision")
    from apps.commands import training

    return training.probe(settings)


@app.command()
def data(file: str, arguments: RecipeAndOverrides = None) -> Result:
    """Show what would be trained on: a few rows with the loss marked, and the counts."""
    given = _settings(arguments, "decision")
    from apps.commands import data, training

    is_named = arguments and ("=" not in arguments[0] or any(text.startswith("recipe=") for text in arguments))
    guessed = given.recipe if is_named else data.recipe_for(file, given)
    return data.show(file, training.with_trained_base(_settings(arguments, guessed)))


@app.command()
def audit(run: str, profile: Annotated[str | None, typer.Argument(metavar="[PROFILE]")] = None) -> Result:
    """Check a run's records against its settings, or against a recipe or YAML file."""
    from apps.commands import auditing

    return auditing.audit(run, profile)


@app.command("eval")
def evaluate(model: str, overrides: Overrides = None) -> Result:
    """Quality figures: on data.test=FILE, or of an image model against its teacher."""
    settings = _settings(overrides)
    from apps.commands import evaluation

    return evaluation.evaluate(model, settings)


@app.command()
def predict(model: str, file: str, out: Out, overrides: Overrides = None) -> Result:
    """Write FILE to OUT with the model's answers beside each row. The same command resumes."""
    settings = _settings(overrides)
    from apps.commands import predicting

    return predicting.predict(model, file, out, settings)


@app.command()
def quantize(model: str, out: Out, overrides: Overrides = None) -> Result:
    """Write the FP4 folder, if it passes the fidelity gate."""
    settings = _settings(overrides)
    from apps.commands import models

    return models.quantize(model, out, settings)


@app.command()
def export(model: str, out: Out, overrides: Overrides = None) -> Result:
    """Write the BF16 folder, with the adapter merged into its base."""
    settings = _settings(overrides)
    from apps.commands import models

    return models.export(model, out, settings)


@app.command()
def bench(model: str, overrides: Overrides = None) -> Result:
    """BF16 beside FP4: latency, throughput, memory and agreement."""
    settings = _settings(overrides)
    from apps.commands import models

    return models.bench(model, settings)


@app.command()
def up(overrides: Overrides = None) -> Result:
    """Start the service, and bring back what was deployed."""
    settings = _settings(overrides)
    from apps.commands import serving

    return serving.up(settings)


@app.command()
def down() -> Result:
    """Stop the service. The registry keeps what was deployed."""
    from apps.commands import serving

    return serving.down()


@app.command()
def status(id: OptionalId = None, everything: All = False) -> Result:
    """The service's URL and every submission, or one submission with its lineage."""
    from apps.commands import overview

    return overview.lineage(id) if id else overview.status(everything)


@app.command()
def logs(
    id: OptionalId = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing, until Ctrl-C.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How many of the last lines.")] = 200,
) -> Result:
    """What the service and the commands have logged, or only about one submission or name."""
    from apps.commands import logs

    return logs.show(id, lines, follow)


@app.command(hidden=True)
def answer(model: str, overrides: Overrides = None) -> Result:
    """Answer each line of standard input, for `seatrial.load`."""
    settings = _settings(overrides)
    from apps.commands import predicting

    return predicting.answer_lines(model, settings)


@app.command()
def submit(model: str, overrides: Overrides = None) -> Result:
    """Put a model folder, a PEFT adapter or a hub model through the pipeline."""
    settings = _settings(overrides)
    from apps.commands import submitting

    return submitting.submit(model, settings)


@app.command()
def stress(id: str, overrides: Overrides = None) -> Result:
    """Stress-check a submission; sweep=true finds the highest rate that holds its SLO."""
    from apps.commands import serving

    return serving.stress(id, overrides or [])


@app.command()
def deactivate(id: str) -> Result:
    """Take a submission out of service and free its replicas."""
    from apps.commands import serving

    return serving.act("deactivate", id)


@app.command()
def redeploy(id: str, overrides: Overrides = None) -> Result:
    """Bring an inactive submission back, if it passes a stress check."""
    from apps.commands import serving

    return serving.redeploy(id, overrides or [])


@app.command()
def teardown(id: str) -> Result:
    """Remove a submission's application and artifacts. Its history stays."""
    from apps.commands import serving

    return serving.act("teardown", id)


@app.command()
def promote(id: str) -> Result:
    """Complete a rollout now: full weight, and the end of what it replaces."""
    from apps.commands import serving

    return serving.act("promote", id)


@app.command()
def pause(id: str) -> Result:
    """Hold a rollout at its present weight."""
    from apps.commands import serving

    return serving.act("pause", id)


@app.command()
def resume(id: str) -> Result:
    """Let a paused rollout go on."""
    from apps.commands import serving

    return serving.act("resume", id)


@app.command()
def rollback(name: str) -> Result:
    """Return a name to its earlier model, which starts before the new one stops."""
    from apps.commands import serving

    return serving.act("rollback", name)


@app.command()
def preferences(name: str, out: Out) -> Result:
    """Write the preference votes on a chat model's replies, as training data for `dpo` and `reward`."""
    from apps.commands import overview

    return overview.preferences(name, out)


@app.command()
def settings() -> Result:
    """Every setting, with its default."""
    from apps.commands import overview

    return overview.settings()


def _execute(arguments: list[str]) -> Result:
    from apps.cluster import connection

    try:
        connection.prepare()
        result = app(arguments, prog_name="seatrial", standalone_mode=False)
        if isinstance(result, Result):
            return result
        return Result.failure("Interrupted.", result) if result else Result({}, [])  # Ctrl-C, or --help
    except InputError as error:
        return Result.failure(str(error), 2)
    except CheckError as error:
        return Result.failure(str(error), 1)
    except typer.TyperException as error:
        return Result.failure(error.format_message(), 2)
    except (KeyboardInterrupt, typer.Abort):
        return Result.failure("Interrupted.", 130)
    except Exception as error:
        if message := shortage(error):
            return Result.failure(message, 1)
        from registry.database import AWAY

        if isinstance(error, AWAY):
            return Result.failure(f"The registry's database is away: {str(error.orig).splitlines()[0]}", 1)
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            return Result.failure(f"{error.filename or 'A file'}: {error.strerror}.", 2)
        raise


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    log = logging.getLogger("seatrial")
    log.addHandler(terminal := logging.StreamHandler())
    terminal.setLevel(logging.INFO)
    keep_log(home(), COMMAND)
    log.propagate = False

    as_json = "--json" in sys.argv
    if as_json:  # whatever any library prints goes to standard error
        output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    arguments = [argument for argument in sys.argv[1:] if argument != "--json"]
    if arguments and arguments[0] in SLOW_TO_START and "--help" not in arguments:
        log.info(f"Starting seatrial {arguments[0]}.")
    result = _execute(arguments)
    if "error" in result.data:
        log.error(result.data["error"])
    result.show()
    if as_json:
        print(json.dumps(result.data), file=output, flush=True)
    sys.exit(result.exit_status)
