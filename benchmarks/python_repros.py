"""Minify programs whose bugs live in Python, and print the time and the length of each repro.

By default these are the programs in python_bugs/, each written after a public report about PyTorch.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def own_lines(repro):
    """Count the lines that are not blank, and belong neither to the header and imports nor to the checking code."""
    body = re.search(r"(?s)sys\.exit\(125\)\n(.*?)\ndef run\(", repro)[1]
    return sum(bool(line.strip()) for line in body.splitlines())


def row(program):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "reprokit", "minify", "--json", program.absolute()]
        report = json.loads(subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout)
        lines = own_lines(Path(folder, report["repro"]).read_text()) if report.get("verified") else "no repro"
    verdict = "{stage}/{kind}".format(**report["verdict"]) if report["verdict"] else report["error"] or "healthy"
    return f"| {program.stem} | {verdict} | {lines} | {report['seconds']:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", type=Path)
    print("| Program | Verdict | Lines | Seconds |\n|---|---|---|---|")
    for program in parser.parse_args().programs or sorted(Path(__file__).with_name("python_bugs").glob("*.py")):
        print(row(program), flush=True)


if __name__ == "__main__":
    main()
