from orchestrator.engine.connection import connect
from orchestrator.engine.containers import list_containers, list_volumes
from orchestrator.engine.folder import HOME_LABEL, sandboxes_folder


def _label(options):
    return f"{HOME_LABEL}={sandboxes_folder(options.home)}"


def running(options):
    """The names of the running containers that belong to a home."""
    return sorted(each.name for each in list_containers(connect(), _label(options)) if each.status == "running")


def leftovers(options):
    """Every container, volume and private folder that belongs to a home."""
    engine = connect()
    found = [*list_containers(engine, _label(options)), *list_volumes(engine, _label(options))]
    return sorted(each.name for each in [*found, *sandboxes_folder(options.home).iterdir()])
