import copy
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import yaml
from pydantic import AfterValidator

from orchestrator.environment import compose
from orchestrator.environment.compose import Refusal, read_compose
from orchestrator.environment.compose.validation import NO_EFFECT, ComposeModel

MODELS = ComposeModel.__subclasses__()
DOCUMENT = yaml.safe_load("""
services:
  app:
    build: {context: .}
    env_file: [{path: absent, required: false}]
    healthcheck: {test: "true"}
    depends_on: {db: {condition: service_started}}
    networks: {default: {aliases: [web]}}
    storage_opt: {size: 1g}
    deploy: {resources: {limits: {cpus: 1}, reservations: {cpus: 1}}}
    volumes:
      - {type: bind, source: ./Dockerfile, target: /a, bind: {create_host_path: true}}
      - {type: volume, source: data, target: /b, volume: {nocopy: false}}
      - {type: tmpfs, target: /c, tmpfs: {size: 1m}}
  db: {image: db}
networks: {default: {internal: true}}
volumes: {data: {driver: local}}
""")
# In these mappings, the file chooses the keys.
NAMED_ENTRY_KEYS = "services", "networks", "volumes", "depends_on"


def list_mapping_paths(value, path=()):
    if isinstance(value, dict):
        if not path or path[-1] not in NAMED_ENTRY_KEYS:
            yield path
        children = value.items()
    else:
        children = enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield from list_mapping_paths(child, (*path, key))


def read_with_extra_key(directory, path, key, value):
    document = copy.deepcopy(DOCUMENT)
    reduce(getitem, path, document)[key] = value
    (directory / "Dockerfile").touch()
    (directory / "compose.yaml").write_text(yaml.safe_dump(document))
    return read_compose(directory / "compose.yaml", {})


@pytest.mark.parametrize("value", ["1", None])
@pytest.mark.parametrize("path", list(list_mapping_paths(DOCUMENT)), ids=str)
def test_unknown_key_is_rejected_at_any_depth_and_extension_is_skipped(tmp_path, path, value):
    assert read_with_extra_key(tmp_path, path, "x-qqq", value).keys() == {"app", "db"}
    with pytest.raises(Refusal) as caught:
        read_with_extra_key(tmp_path, path, "qqq", value)
    prefix = ".".join(map(str, path)) + ": " if path else ""
    assert caught.value.faults == (f"{prefix}unknown key 'qqq'",)


def test_schema_errors_and_file_errors_of_one_service_are_reported_together(tmp_path):
    path = tmp_path / "compose.yaml"
    path.write_text("services: {a: {image: x, privileged: true, comand: x, env_file: absent, depends_on: [b]}}")
    with pytest.raises(Refusal) as caught:
        read_compose(path, {})
    assert caught.value.faults == (
        "services.a.privileged: privileged services are not supported",
        "services.a: unknown key 'comand'; did you mean 'command'?",
        "services.a.env_file.0: 'absent' is missing",
        "services.a: depends on 'b', which is not a service that starts",
    )


def test_documentation_lists_exactly_the_keys_without_effect():
    page = (Path(__file__).parents[2] / "docs/terminal-bench.md").read_text()
    table = page.partition("accepted and have no effect:\n\n")[2].partition("\n\n")[0]
    declared = {name for model in MODELS for name, field in model.model_fields.items() if NO_EFFECT in field.metadata}
    assert set(re.findall(r"`(\w+)`", table)) == declared


def test_every_key_is_read_or_checked_or_declared_without_effect():
    source = "".join(path.read_text() for path in Path(compose.__file__).parent.glob("*.py"))
    used_names = set(re.findall(r'(?:\w\.|\]\.|\.get\(")(?=(\w+))', source))
    unused = [
        (model.__name__, name)
        for model in MODELS
        for name, field in model.model_fields.items()
        if name not in used_names and not any(map(is_check_or_marker, field.metadata))
    ]
    # Each of these only contains keys or items that are themselves checked or without effect.
    assert unused == [("ComposeMount", "volume"), ("ComposeBuild", "platforms"), ("ComposeResources", "reservations")]


def is_check_or_marker(metadata):
    return metadata == NO_EFFECT or isinstance(metadata, AfterValidator)
