"""Run ONNX's node cases on the default OpenCL device. A complete run rewrites the operator table in the docs."""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

from nncompiler.runtime import devices
from tests.conformance import table
from tests.conformance.cases import FAILED, PASSED, Outcome, eligible_cases, judge


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("-k", metavar="REGEX", default="", help="run only the cases whose names match")
    parser.add_argument("--log", type=Path, help="append outcomes to this file, and skip the cases that it has")
    parser.add_argument("--most", type=int, metavar="N", help="stop after N cases; --log lets a later run go on")
    parser.add_argument("--target", default="auto", help="compile for this target")
    return parser.parse_args()


def main():
    arguments, cases = _arguments(), eligible_cases()
    lines = arguments.log.read_text().splitlines() if arguments.log and arguments.log.exists() else []
    logged = (Outcome(*json.loads(line)) for line in lines)
    outcomes = {outcome.name: outcome for outcome in logged if outcome.name in cases}
    pending = [name for name in cases if name not in outcomes and re.search(arguments.k, name)]
    for name in pending[: arguments.most]:
        outcome = outcomes[name] = judge(cases[name], target=arguments.target)
        if outcome.verdict != PASSED:
            print(f"{outcome.verdict}: {name}: {outcome.detail}", flush=True)
        if arguments.log:
            with arguments.log.open("a") as log:
                print(json.dumps(outcome), file=log)

    verdicts = Counter(outcome.verdict for outcome in outcomes.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()), f"of {len(cases)} cases")
    if len(outcomes) == len(cases):
        device = devices.select_device(None).name.strip()
        table.PAGE.write_text(table.render(list(outcomes.values()), device), encoding="utf-8")
        print(f"wrote {table.PAGE}")
    return int(FAILED in verdicts)


if __name__ == "__main__":
    sys.exit(main())
