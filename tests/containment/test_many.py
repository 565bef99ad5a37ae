"""Field case 5."""

import json
import subprocess
import sys

import requests

from orchestrator.image.build import helper_images
from tests.support.engine import leftovers

CONTROLLER = """
import gc, json, logging, os, sys
from concurrent.futures import ThreadPoolExecutor
from orchestrator.engine.connection import connect
from orchestrator.options import SandboxOptions
from orchestrator.server import Sandbox
from orchestrator.sandbox.spec import Spec

def descriptors():
    connect().api.close()
    return len(os.listdir("/proc/self/fd"))

logging.basicConfig(level=logging.WARNING)
before = descriptors()
answer = "sed -n '/^.$/q'; printf 'HTTP/1.0 200 OK\\\\r\\\\n\\\\r\\\\n'; cat /data/.orchestrator/owner"
command = ["socat", "TCP-LISTEN:8000,fork", "EXEC:sh /run/orchestrator/files/answer"]
spec = Spec(command, 8000, files={"answer": answer.encode()})
with ThreadPoolExecutor(3) as threads:
    boxes = list(threads.map(lambda _: Sandbox(spec, SandboxOptions(memory="64m")).start(400), range(16)))
    print(json.dumps({box.name: box.base_url for box in boxes}), flush=True)
    input()
    list(threads.map(Sandbox.stop, boxes))
print(descriptors() - before)
"""


def test_case_5_sixty_four_sandboxes_from_four_controllers(options):
    helper_images(options)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    controllers = [subprocess.Popen([sys.executable, "-c", CONTROLLER], text=True, **pipes) for _ in range(4)]
    try:
        urls = {}
        for controller in controllers:
            urls |= json.loads(controller.stdout.readline() or "{}")
        with requests.Session() as session:
            session.trust_env = False
            reached = [session.get(f"{url}/", timeout=60).text for url in urls.values()]
    finally:
        endings = [controller.communicate("\n") for controller in controllers]
    assert endings == [("0\n", "")] * 4
    assert reached == list(urls)
    assert len(urls) == 64
    assert leftovers(options) == []
