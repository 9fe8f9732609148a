"""The far end of machine.Worker: runs each line of code that it is sent."""

import ast
import json
import os
import sys
import time
import traceback

from . import GIB, KIB, MIB, cuda, nvml, rm


def evaluate(code, names):
    tree = ast.parse(code)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<worker>", "exec"), names)
    return eval(compile(ast.Expression(last.value), "<worker>", "eval"), names) if last else None


def main():
    names = dict(cuda=cuda, nvml=nvml, rm=rm, os=os, time=time, KIB=KIB, MIB=MIB, GIB=GIB)
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        try:
            answer = [True, repr(evaluate(json.loads(line), names))]
        except Exception:
            answer = [False, traceback.format_exc()]
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
