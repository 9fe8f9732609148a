"""The command loop of the Python workloads. It speaks the protocol of workload.cuh."""
import json
import os
import select
import sys
import traceback


def send(fields):
    print("\n@" + json.dumps({"pid": os.getpid(), **fields}), flush=True)


def obey(workload, line):
    name, *arguments = [int(word) if word.isdigit() else word for word in line.split()]
    try:
        return getattr(workload, name.replace("-", "_"))(*arguments) or {}
    except Exception as error:  # the test decides whether this is the error it expects
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}


def told_to_stop():
    """For a command that goes on until the next line comes. That line gets no answer of its own."""
    if not select.select([sys.stdin], [], [], 0)[0]:
        return False
    sys.stdin.readline()
    return True


def serve(workload):
    """Calls the method of `workload` that each line of stdin names."""
    send({})
    for line in iter(sys.stdin.readline, ""):
        send(obey(workload, line))
    os._exit(0)  # frameworks take seconds to shut down in good order
