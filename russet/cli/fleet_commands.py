"""The commands for a fleet of other people's machines."""

import os
import secrets
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from russet.cli.options import Folder, Redis, Run, Store, err, out
from russet.errors import UserError
from russet.host import services
from russet.monitoring.status import advice, headline
from russet.monitoring.terminal import printable
from russet.monitoring.why import explain_account
from russet.queues.connection import connect_checked
from russet.queues.summary import accounts
from russet.remote import joining
from russet.run import client, invites

app = typer.Typer()
service = typer.Typer(no_args_is_help=True, help="Keep this machine joined, in the background and across logins.")
app.add_typer(service, name="service")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Whose it is: letters, digits, - and _.")]
Token = Annotated[str | None, typer.Argument(metavar="[INVITE]", help="- is standard input. Default: the last one.")]
Memory = Annotated[float | None, typer.Option(min=0.001, metavar="GB", help="Act as a machine with only this much.")]
OnBattery = Annotated[bool, typer.Option("--on-battery", help="Keep working on battery power.")]
Allow = Annotated[
    list[str] | None, typer.Option(metavar="ENV", help="Run this environment's code, which you installed.")
]
Label = Annotated[str | None, typer.Option("--name", help="What the run calls this machine. Default: its host name.")]


@app.command()
def invite(
    name: Name,
    folder: Folder = None,
    redis: Redis = None,
    run: Run = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where that machine reaches the run.")
    ] = None,
) -> None:
    """Print the line that lets somebody's machines join a live run. It replaces any earlier one of that name."""
    out.print(f"russet join {invites.make_invite(client.find_run(folder, redis, run), name, address).token()}")


@app.command()
def revoke(name: Name, folder: Folder = None, redis: Redis = None, run: Run = None) -> None:
    """Cut off an invite's workers at once."""
    invites.revoke(client.find_run(folder, redis, run), name)
    out.print(f"Revoked {name}.")


@app.command()
def join(
    token: Token = None, memory: Memory = None, on_battery: OnBattery = False, name: Label = None, allow: Allow = None
) -> None:
    """Lend this machine to a run."""
    try:
        joining.join(joining.find_invite(token), memory, on_battery, name, allow or [])
    except joining.Unreachable as error:
        err.print(printable(str(error)), style="red")
        raise typer.Exit(1) from None  # Not 2, so that a service tries again.


@app.command()
def why(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this invite or worker.")] = None,
    folder: Folder = None,
    redis: Redis = None,
    run: Run = None,
) -> None:
    """Say what work was counted, what was not, and why. With no run named: for the run that this machine joined."""
    redis = redis or (None if folder else client.named_redis(None) or os.environ.get("RQ_REDIS_URL"))
    if not (folder or redis or run):
        out.print("\n".join(explain_account(joining.account(joining.find_invite(None)))))
        return
    summary = client.find_run(folder, redis, run).summary()
    lines = []
    for credential, account in accounts(summary).items():
        workers = [worker for worker in account.workers if name in (None, credential, worker.id, worker.name)]
        lines += explain_account(account.model_copy(update={"workers": workers})) if workers else []
    if name and not lines:
        raise UserError(f"The run has had no invite or worker named {name}. `russet status` lists them.")
    out.print("\n".join([headline(summary), *(lines or ["No worker has joined yet."]), *advice(summary)]))


@app.command()
def doctor(
    model: Annotated[str, typer.Option(metavar="NAME", help="On the Hub, or a folder.")] = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ),
    redis: Annotated[
        str | None, typer.Option(metavar="URL", envvar="RUSSET_REDIS_URL", help="Default: its own.")
    ] = None,
    store: Store = None,
) -> None:
    """Check, with no trainer, that this machine can be a worker, and measure its speed."""
    from russet.consumers.text.doctor import examine
    from russet.host.redis_server import RedisServer, choose_url
    from russet.models.source import locate_model
    from russet.weights.stores import default_location, open_store

    with ExitStack() as stack:
        scratch, run = stack.enter_context(tempfile.TemporaryDirectory()), f"doctor-{secrets.token_hex(4)}"
        location, url = store or default_location() or scratch, redis or choose_url(None)
        objects, source = open_store(location, run), locate_model(model, "main")
        if not redis:
            stack.enter_context(closing(RedisServer(url, Path(scratch, "redis.log"))))
        try:
            for line in examine(source, stack.enter_context(connect_checked(url)), objects):
                out.print(f"ok  {printable(line)}")
        finally:
            with suppress(OSError):  # A folder store's own folders.
                for made in (Path(location, run, "doctor"), Path(location, run)):
                    made.expanduser().rmdir()


@service.command()
def install(
    token: Token = None, memory: Memory = None, on_battery: OnBattery = False, name: Label = None, allow: Allow = None
) -> None:
    """Join now, and at every login."""
    invitation, system = joining.find_invite(token), services.for_this_system()
    joining.knock(invitation).close()
    joining.remember(invitation)
    flags = [f"--memory={memory}"] * bool(memory) + ["--on-battery"] * on_battery + [f"--name={name}"] * bool(name)
    services.install(system, flags + [f"--allow={each}" for each in allow or ()])
    out.print(f"The worker is installed as {system.path}. Its log: {system.log}")


@service.command()
def uninstall() -> None:
    """Leave the run, and remove the service."""
    out.print("The worker is removed." if services.uninstall(services.for_this_system()) else "None is installed.")


@service.command()
def status() -> None:
    """Say whether the service is installed and running. Exits 0 only if it is both."""
    system = services.for_this_system()
    running = system.path.exists() and system.running()
    state = f"{'running' if running else 'installed, but not running'}. Its log: {system.log}"
    out.print(f"The worker is {state if system.path.exists() else 'not installed.'}")
    raise typer.Exit(0 if running else 3)
