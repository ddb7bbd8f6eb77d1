"""Runs the GPU tests and timings within a time limit, and writes one report. It installs nothing."""

import argparse
import concurrent.futures
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[1]
FILES = ["tests/e2e/test_nccl.py", "tests/e2e/test_gpu_frameworks.py", "tests/e2e/test_gpu.py"]
FIRST = ("test_two_ranks_connect",)
# They fill or measure the memory of the whole GPU.
ALONE = ("test_survivors_live_on", "test_a_micro_batch_that_does_not_fit")
_LEAST_S = 15
_TIMINGS_S = 170
_TIMINGS = """
from rig.isolation import isolate
isolate()
from benchmarks.figures import table
from benchmarks.gpu import gpu_kills, gpu_steps
from benchmarks.host_work import host_work
for suite in (gpu_steps(2, "{model}"), gpu_kills(3), host_work(1, ranks={ranks}, url="run")):
    print(table(suite), end="\\n\\n", flush=True)
"""


class Run:
    def __init__(self, folder, mark, limit_s):
        self.folder, self._mark, self._deadline = folder, mark, time.monotonic() + limit_s
        self._environment = os.environ | {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{folder}/nccl-%p.log"}

    def tests(self):
        listed = self._pytest("--collect-only", *FILES, capture_output=True, text=True)
        if listed.returncode:
            sys.exit(f"the tests cannot be collected:\n{listed.stdout}{listed.stderr}")
        return [line for line in listed.stdout.splitlines() if "::" in line]

    def verdict(self, test):
        """With the seconds that it took, or the reason why it has not run."""
        name, started = test.partition("::")[2], time.monotonic()
        if (left_s := self._deadline - _TIMINGS_S - started) < _LEAST_S:
            return "not run", "no time was left"
        results, scratch = self.folder / f"{name}.xml", self.folder / "scratch" / name
        with (self.folder / f"{name}.log").open("w") as log:
            flags = f"--timeout={left_s:.0f}", f"--junitxml={results}", f"--basetemp={scratch}"
            code = self._pytest(test, *flags, stdout=log, stderr=log).returncode
        if not code and (skipped := ElementTree.parse(results).find(".//skipped")) is not None:
            return "not run", skipped.get("message")
        print(f"{name}: {'FAILED' if code else 'passed'}", flush=True)
        return "FAILED" if code else "passed", f"{time.monotonic() - started:.0f} s"

    def timings(self, gpus):
        path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        code = _TIMINGS.format(model="gpt-large" if gpus else "small", ranks=1 if gpus == 1 else 2)
        command = [sys.executable, "-c", code]
        # With SIGINT, so that the benchmark ends its jobs.
        limit = ["timeout", "--signal=INT", f"{max(1, self._deadline - time.monotonic() - 5):.0f}"]
        done = subprocess.run(
            [*limit, *command],
            cwd=ROOT,
            env=self._environment | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        (self.folder / "timings.log").write_text(done.stderr)
        return done.stdout + "FAILED: see timings.log." * bool(done.returncode)

    def _pytest(self, *arguments, **how):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "-m",
            self._mark,
            *arguments,
        ]
        return subprocess.run(command, cwd=ROOT, env=self._environment, **how)


def all_verdicts(run, at_once):
    tests = run.tests()
    first, alone = (
        [each for each in tests if each.partition("::")[2].startswith(names)] for names in (FIRST, ALONE)
    )
    verdicts = {test: run.verdict(test) for test in first}
    if any(verdict != "passed" for verdict, _ in verdicts.values()):
        verdicts = {
            each: ("not run", "two ranks did not connect") for each in tests if FILES[-1] not in each
        } | verdicts
    others = [each for each in tests if each not in (*verdicts, *alone)]
    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        verdicts |= zip(others, pool.map(run.verdict, others), strict=True)
    return verdicts | {test: run.verdict(test) for test in alone}


def versions(has_gpu):
    found = {"Python": platform.python_version(), "torch": torch.__version__, "GPUs": "none"}
    if has_gpu:
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        found |= {"GPUs": ", ".join(names), "CUDA": torch.version.cuda, "NCCL": nccl}
    return found


def main():
    parser = argparse.ArgumentParser(prog="make gpu-test ARGS=", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, over the stand-in for NCCL")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build/gpu-test", help="for the report and the logs"
    )
    parser.add_argument("--seconds", type=int, default=520, help="the time limit (default: 520)")
    options, started = parser.parse_args(), time.monotonic()
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    (folder := options.folder.expanduser().resolve()).joinpath("scratch").mkdir(parents=True, exist_ok=True)
    gpus = torch.cuda.device_count()
    run = Run(folder, "rehearsal" if options.rehearse else "gpu", options.seconds)
    if gpus or options.rehearse:
        verdicts = all_verdicts(run, at_once=max(2, min(6, len(os.sched_getaffinity(0)) // 3)))
        timings = run.timings(gpus)
    else:
        verdicts, timings = dict.fromkeys(run.tests(), ("not run", "no CUDA device")), "Not run."
    lines = [
        "# A rehearsal on the CPU, which says nothing of a GPU" if options.rehearse else "# The GPU tests",
        "",
        *(f"- {name}: {value}" for name, value in versions(gpus).items()),
        f"- In all: {time.monotonic() - started:.0f} s",
        "",
        "| test | verdict | |\n| --- | --- | --- |",
        *(f"| {test.partition('::')[2]} | {' | '.join(verdict)} |" for test, verdict in verdicts.items()),
        f"\n## Against a plain loop\n\n{timings}",
    ]
    (folder / "report.md").write_text(report := "\n".join(lines))
    print(f"\n{report}\nThis report and the logs are in {folder}")
    return any(verdict != "passed" for verdict, _ in verdicts.values()) or "FAILED" in timings


if __name__ == "__main__":
    sys.exit(main())
