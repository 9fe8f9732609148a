"""The main loop of a PythonWorker (machine.py): runs each piece of compiled code that it is sent.

The tests start over a thousand of these, so it and the modules that it loads import as little as they can.
"""

import marshal
import os
import sys
import time

from . import GIB, KIB, MIB, MS, cuda, nvml, rm


def main():
    names = dict(cuda=cuda, nvml=nvml, rm=rm, os=os, time=time, KIB=KIB, MIB=MIB, GIB=GIB, MS=MS)
    sys.stdout = sys.stderr
    for line in sys.stdin:
        statements, expression = marshal.loads(bytes.fromhex(line))
        try:
            exec(statements, names)
            key, text = "value", repr(eval(expression, names))
        except Exception:
            import traceback
            key, text = "error", traceback.format_exc()
        sys.__stdout__.write(f'@{{"{key}": "{text.encode(errors="backslashreplace").hex()}"}}\n')
        sys.__stdout__.flush()
