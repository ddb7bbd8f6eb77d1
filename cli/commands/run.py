"""`outlast run`"""

import argparse
import importlib.machinery
import os
import shutil
import sys

from ...daemon.agent.main import run_agent
from ...daemon.control.run_state import Rules
from ...daemon.settings import Command, OutputSettings, Settings, Timeouts
from ...ops.errors import OutlastError, UsageError, format_error
from ...ops.quantities import parse_duration
from ...storage.backends.urls import default_url
from ...storage.run.record import Retention
from ..common.parsing import Parser
from ..launch.node_errors import is_node_error
from ..launch.pool import pool_of, ranks_port
from ..launch.run_flags import parse_flags


def main(parser: Parser, argv: list[str]) -> int:
    options = parse_flags(parser, argv)
    settings = settings_of(options)
    try:
        return run_agent(settings)
    except OutlastError as error:
        if not (options.node_error_code and is_node_error(error, settings)):
            raise
        sys.stderr.write(format_error(error))
        return options.node_error_code


def settings_of(options: argparse.Namespace) -> Settings:
    command = _command(options)
    ranks = _count_ranks(options.nproc_per_node)
    pool = pool_of(options, ranks)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if options.virtual_local_rank and visible and len(visible.split(",")) < ranks:
        raise UsageError(f"--virtual-local-rank: CUDA_VISIBLE_DEVICES names fewer than {ranks} GPUs.")
    if options.preload and (not _is_warm(options) or command.kind == "program"):
        raise UsageError(
            "--preload has no effect on ranks that start cold (--start-method spawn, --no-python)."
        )
    if options.protect and command.kind == "program":
        raise UsageError(
            "--protect cannot reach into a program that --no-python starts.\n"
            "Name the Python script itself, or call outlast.trainer.protect(trainer) in it."
        )
    if options.preemption_endpoint and not options.preemption_notice:
        raise UsageError(
            "--preemption-endpoint needs --preemption-notice, to say which cloud's protocol it speaks."
        )

    def by_rank(streams: int | dict[int, int]) -> dict[int, int]:
        return streams if isinstance(streams, dict) else dict.fromkeys(range(ranks), streams)

    return Settings(
        command=command,
        run_url=default_url(command.name) if options.run_url is None else options.run_url,
        ranks=ranks,
        pool=pool,
        rules=Rules(
            script=command.name,
            retention=Retention(options.keep_last, options.keep_every),
            max_restarts=options.max_restarts,
            accept_changes=options.accept_changes,
            settings=options.resolved,
        ),
        timeouts=Timeouts(
            start_s=options.start_timeout,
            step_s=options.step_timeout,
            validation_s=options.validation_timeout,
            save_s=options.save_timeout,
            open_s=options.open_timeout or None,
            heartbeat_s=options.heartbeat_timeout,
            shutdown_s=options.shutdown_timeout or _torchrun_shutdown_timeout(),
        ),
        output=OutputSettings(
            log_dir=options.log_dir,
            redirects=by_rank(options.redirects),
            tee=by_rank(options.tee),
            shown_ranks=options.local_ranks_filter or None,
        ),
        protect=options.protect,
        save_every=options.save_every,
        save_interval_s=options.save_interval,
        memory_limit_bytes=options.memory_limit,
        snapshot_bytes=options.snapshot_memory,
        cgroup_dir=options.cgroup_dir,
        min_gpus=options.min_gpus,
        stays_with_bad_device=options.on_bad_device == "stay",
        is_replaced=bool(options.node_error_code),
        metrics_host=options.metrics_host,
        metrics_port=options.metrics_port,
        warm_start=_is_warm(options),
        preload=tuple(options.preload or ()),
        auto_preload=not options.no_auto_preload,
        stop_signals=options.signals_to_handle,
        preemption_notice=options.preemption_notice,
        preemption_endpoint=options.preemption_endpoint,
        # The loop also sends status messages and times the links, so it must run several times in a timeout.
        monitor_interval_s=min(options.monitor_interval, 1, options.heartbeat_timeout / 4),
        master_port=ranks_port(options, pool),
        rendezvous_id=options.rdzv_id,
        role=options.role,
        event_log_handler=options.event_log_handler,
        virtual_local_rank=options.virtual_local_rank,
    )


def _is_warm(options: argparse.Namespace) -> bool:
    return options.start_method != "spawn"


def _command(options: argparse.Namespace) -> Command:
    target, *arguments = options.command
    if options.module and options.no_python:
        raise UsageError("--module and --no-python cannot be used together.")
    if options.module:
        if target.endswith(".py"):
            raise UsageError(f"--module takes a module's name, and {target} is a file's.\nLeave -m out.")
        # Only its top package is looked for, because finding the rest would run that package's code.
        top = target.partition(".")[0]
        local = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
        if not (top and (local or any(finder.find_spec(top, None) for finder in sys.meta_path))):
            raise UsageError(f"there is no module named {target}.")
        return Command("module", target, tuple(arguments))
    target = os.path.expanduser(target)
    if options.no_python:
        if not shutil.which(target):
            raise UsageError(f"there is no program {target}, or it is not executable.")
        return Command("program", target, tuple(arguments))
    if not (os.path.isfile(target) or os.path.isfile(os.path.join(target, "__main__.py"))):
        hint = "\nLeave `python` out: outlast run train.py" if target.startswith("python") else ""
        raise UsageError(f"the script {target} does not exist, or is not a file.{hint}")
    return Command("script", target, tuple(arguments))


def _count_ranks(wanted: int | str) -> int:
    if isinstance(wanted, int):
        return wanted
    if wanted != "cpu":
        import torch

        if gpus := torch.cuda.device_count():
            return gpus
        if wanted == "gpu":
            raise UsageError("--nproc-per-node gpu: no CUDA device is visible.")
    return len(os.sched_getaffinity(0))


def _torchrun_shutdown_timeout() -> float:
    text = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "").strip()
    try:
        return parse_duration(text) if text else Timeouts.shutdown_s
    except ValueError as error:
        raise UsageError(f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT: {error}.") from None
