"""Times calls with a conversation of some size. Prints their median in ms, and the relay's memory in MB."""

import json
import os
import re
import statistics
import sys
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

size, calls = map(int, sys.argv[1:])
url = urlsplit(os.environ["OPENAI_BASE_URL"])
connection = HTTPConnection(url.netloc)
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
text = '    print("a line of code")\n' * 64
messages = [
    {"role": ("assistant", "user")[n % 2], "content": text} for n in range(1, size // 2000 // 2 * 2 + 2)
]
times = []
for _ in range(calls):
    body = json.dumps({"messages": messages}).encode()
    started = time.perf_counter()
    connection.request("POST", url.path + "/chat/completions", body, key)
    answer = connection.getresponse().read()
    times.append(1000 * (time.perf_counter() - started))
    reply = json.loads(answer)["choices"][0]["message"]
    messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "ok"}]

# Its code is shared by all the sandboxes of a host.
statuses = (
    [path.read_text() for path in Path("/proc").glob("[0-9]*/status")]
    if "TRIALFLOW_MODEL" in os.environ
    else []
)
own = [status for status in statuses if re.match(r"Name:\s+(relay-|cat\n)", status)]
print(statistics.median(times), sum(int(re.search(r"RssAnon:\s+(\d+)", status)[1]) for status in own) / 1024)
