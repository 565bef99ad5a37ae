"""Measures the latency that the gateway adds to a model call, and its memory usage. Usage: gateway.py [CALLS]"""

import json
import subprocess
import sys

from orchestrator.demo import ScriptedModel
from orchestrator.network.route import Route
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.spec import Spec
from orchestrator.server import Sandbox

MESSAGE_COUNTS = {"a small call": 1, "a call of 1 MB": 200}
# The worst case: every call opens new connections, and none of its content has been recorded before.
CLIENT_PROGRAM = """
import http.client, json, statistics, sys, time
port, call_count, message_count = map(int, sys.argv[1:])
latencies_ms = []
for call in range(call_count):
    texts = [f"{call} {number} " + 'Some "text", in lines.\\n' * 192 for number in range(message_count)]
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text} for text in texts]}).encode()
    connection = http.client.HTTPConnection("127.0.0.1", port)
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body)
    response = connection.getresponse()
    assert response.status == 200 and response.read()
    latencies_ms.append(1000 * (time.perf_counter() - start))
    connection.close()
print(json.dumps([statistics.median(latencies_ms), statistics.quantiles(latencies_ms, n=20)[-1]]))
"""


def main(call_count: str = "200") -> None:
    with ScriptedModel() as model:
        origin = model.url.removesuffix("/v1")
        headers = {"Authorization": f"Bearer {model.key}"}
        route = Route(origin, origin, ("POST /v1/chat/completions",), headers, provider="scripted")
        spec = Spec(["python3", "-m", "http.server"], 8000, routes=[route])
        with Sandbox(spec, SandboxOptions()) as sandbox:
            for label, message_count in MESSAGE_COUNTS.items():
                arguments = ["-c", CLIENT_PROGRAM, str(model.port), call_count, str(message_count)]
                direct_median, direct_p95 = json.loads(subprocess.check_output([sys.executable, *arguments]))
                proxied_median, proxied_p95 = json.loads(sandbox.exec(["python3", *arguments]).stdout)
                print(
                    f"{label}: {direct_median:.1f} ms directly; adds {proxied_median - direct_median:.1f} ms, "
                    f"{proxied_p95 - direct_p95:.1f} at the 95th percentile"
                )
            gateway_name = sandbox.handle.containers["gateway"].name
            memory_stats = sandbox.handle.engine.api.stats(gateway_name, stream=False)["memory_stats"]["stats"]
    memory_bytes = memory_stats.get("anon") or memory_stats["rss"]
    print(f"the gateway's own memory: {memory_bytes / 2**20:.1f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
