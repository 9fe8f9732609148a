"""Starts a Jupyter kernel, and runs there first the argument and then each line of stdin, as cells."""
import itertools
import sys

from jupyter_client.manager import start_new_kernel
from protocol import send

manager, client = start_new_kernel()
try:
    for cell in itertools.chain(sys.argv[1:], iter(sys.stdin.readline, "")):
        reply = client.execute_interactive(cell, allow_stdin=False)["content"]
        sys.stdout.flush()
        if reply["status"] != "ok":
            send({"error": f"{reply.get('ename')}: {reply.get('evalue')}"})
finally:
    manager.shutdown_kernel(now=True)
