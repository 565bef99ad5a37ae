"""The `image` commands."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

import click

from orchestrator.cli.flags import json_flag, option_flags
from orchestrator.cli.output import emit, list_done, say, table
from orchestrator.cli.values import FILE, Amount
from orchestrator.engine.connection import connect
from orchestrator.engine.images import size_above
from orchestrator.errors import BuildError
from orchestrator.image import base, transfer
from orchestrator.image.build import build_image, helper_images
from orchestrator.image.clone.source import open_source
from orchestrator.image.layer import KIND_LABEL
from orchestrator.image.prune import our_images, prune_images
from orchestrator.image.task.store import TAG_PREFIX, ImageStore
from orchestrator.ouroboros.boot.inputs import LAYOUT
from orchestrator.ouroboros.options import LaunchOptions, Options
from orchestrator.sandbox.limits import size

# The settings that decide which images a start needs.
image_flags = option_flags(
    LaunchOptions,
    only=["repo", "untracked", "base_image", "gateway_base_image", "packages", "egress", "allow_host", "quiet", "home"],
)
home_flag = option_flags(Options, only=["home"])
archive_argument = click.argument("file", type=FILE)


def _build_all(options: LaunchOptions) -> list[str]:
    with open_source(options.find_clone(), options.code.untracked) as source:
        return transfer.build_all(source, options, LAYOUT)


@click.group()
def image() -> None:
    """Build, list, move and prune images. Other commands build what they lack by themselves."""


@image.command()
@image_flags
@json_flag
def build(options: LaunchOptions, as_json: bool) -> None:
    """Build the images for a clone as it stands, and print the sandbox's tag."""
    built = build_image(options.find_clone(), options, layout=LAYOUT, untracked=options.code.untracked)
    helpers = helper_images(options)
    if as_json:
        emit(vars(built) | helpers)
    else:
        say(built.tag)


@image.command()
@archive_argument
@image_flags
@json_flag
def save(file: Path, options: LaunchOptions, as_json: bool) -> None:
    """Build the images for a clone, and write them all to FILE, such as for a CI cache."""
    names = _build_all(options)
    transfer.save(names, file)
    list_done("saved", names, as_json)


@image.command()
@archive_argument
@click.option("--if-exists", is_flag=True, help="Do nothing if there is no such file, as after a cache miss.")
@json_flag
def load(file: Path, if_exists: bool, as_json: bool) -> None:
    """Give the engine the images that `image save` wrote to FILE."""
    list_done("loaded", [] if if_exists and not file.exists() else transfer.load(file), as_json)


@image.command()
@click.argument("repository")
@image_flags
@json_flag
def push(repository: str, options: LaunchOptions, as_json: bool) -> None:
    """Build the images for a clone, and send them to REPOSITORY. They hold the clone's code and history."""
    registry = transfer.Registry(repository)
    names = _build_all(options)
    registry.push(names, options.state)
    list_done("pushed", names, as_json)


@image.command()
@click.argument("repository")
@image_flags
@json_flag
def pull(repository: str, options: LaunchOptions, as_json: bool) -> None:
    """Fetch those of a clone's images that REPOSITORY has. The next start builds the rest."""
    registry = transfer.Registry(repository)
    with open_source(options.find_clone(), options.code.untracked) as source:
        list_done("pulled", registry.pull(source, options, LAYOUT), as_json)


@image.command()
@click.option("--if-needed", is_flag=True, help="Do nothing if the engine has a base, or can pull one.")
@click.option("--no-pull", is_flag=True, help="With --if-needed: do not try to pull.")
@option_flags(Options, only=["quiet", "home"])
def bootstrap(if_needed: bool, no_pull: bool, options: Options) -> None:
    """Make a base image from Debian's packages, for a machine that reaches no registry."""
    found = base.local_base() if if_needed else None
    if if_needed and not (found or no_pull):
        with suppress(BuildError):
            found = base.base_image(options.state)
    say(found or base.bootstrap(options.state))


@image.command("ls")
@home_flag
@json_flag
def list_(options: Options, as_json: bool) -> None:
    """List the images that were built here, and those that were pulled for tasks."""
    found = [(tag, i.labels[KIND_LABEL], i.id, i.size, i.created) for i in our_images() for tag in i.tags]
    found = [row for row in found if not row[0].startswith(TAG_PREFIX)]
    for each in reversed(ImageStore(connect(), options.state.home).present()):
        found.append((each.name, f"task-{each.origin}", each.id, size_above(connect(), each.id), int(each.created)))
    if as_json:
        emit([dict(zip(("tag", "kind", "id", "size", "created"), row, strict=True)) for row in found])
    else:
        rows = ((tag, size(count), f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M}") for tag, *_, count, time in found)
        table([("TAG", "SIZE WITH PARENTS", "BUILT"), *rows])


@image.command()
@click.option("--days", type=Amount(), default=0, help="Only images built, or used by a task, at least this long ago.")
@click.option("--all", "everything", is_flag=True, help="The dependency, base, gateway and egress layers too.")
@home_flag
@json_flag
def prune(days: float, everything: bool, options: Options, as_json: bool) -> None:
    """Remove the images of clones and tasks that nothing uses. Each is built or pulled again when it is needed."""
    of_tasks = ImageStore(connect(), options.state.home).prune(days * 86400)
    list_done("removed", [*of_tasks, *prune_images(days * 86400, everything=everything)], as_json)
