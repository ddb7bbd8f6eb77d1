"""The flags of `outlast run`. Each can also be set as OUTLAST_NAME, and torchrun's as PET_NAME."""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...daemon.control.run_state import DEFAULT_MAX_RESTARTS
from ...daemon.health.notices import CLOUDS
from ...daemon.settings import Timeouts
from ...ops.errors import UsageError
from ...ops.quantities import parse_count, parse_duration, parse_switch
from ...ops.telemetry.endpoints import DEFAULT_PORT
from ...storage.run.record import Retention
from ..common.parsing import Parser
from . import flag_values as values

MAX_VALUE_CHARACTERS = 4096


@dataclass(frozen=True)
class Flag:
    name: str
    metavar: str
    parse: Callable[[str], Any]
    default: str | None
    help: str
    short: str | None = None

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")


OWN = (
    Flag("run-url", "URL", str, None, "the run's folder or bucket URL (default: outlast-runs/SCRIPT)"),
    Flag("protect", "", parse_switch, "0", "protect the script's Hugging Face or Lightning trainer"),
    Flag("accept-changes", "", parse_switch, "0", "resume although the run's recorded settings differ"),
    Flag("world-size-divides", "N", values.divided, None, "train only on a number of ranks that divides N"),
    Flag(
        "heartbeat-timeout",
        "TIME",
        values.heartbeat_timeout,
        f"{Timeouts.heartbeat_s:g}s",
        "a node that is silent this long is lost",
    ),
    Flag("open-timeout", "TIME", values.wait, None, "wait this long for storage, or for another job to end"),
    Flag("min-gpus", "N", parse_count, "0", "a node that can use fewer fails its device check"),
    Flag("on-bad-device", "WHAT", values.choice("exit", "stay"), "exit", "exit 70, or stay and get no work"),
    Flag("node-error-code", "N", values.exit_code, None, "exit with N, not 2 or 70, if the job may go on"),
    Flag("save-every", "STEPS", values.positive, None, "save this often, whatever the script says"),
    Flag("save-interval", "TIME", parse_duration, None, "also save when this long has passed"),
    Flag("keep-last", "K", values.positive, str(Retention().keep_last), "keep this many recent checkpoints"),
    Flag("keep-every", "M", values.positive, None, "keep one for good every M x save_every steps"),
    Flag("step-timeout", "TIME", parse_duration, None, "a step stuck this long is a hang (default: 5m)"),
    Flag("start-timeout", "TIME", parse_duration, None, "the same for start-up and compiling (default: 30m)"),
    Flag("validation-timeout", "TIME", parse_duration, None, "the same for a micro-batch of validation"),
    Flag(
        "save-timeout",
        "TIME",
        parse_duration,
        f"{Timeouts.save_s / 60:g}m",
        "the same for saving, restoring and awaiting storage",
    ),
    Flag(
        "snapshot-memory",
        "SIZE",
        values.memory_or_zero,
        None,
        "keep at most this much state in memory for a restart; 0 for none (default: what is free)",
    ),
    Flag(
        "memory-limit",
        "SIZE",
        values.memory,
        None,
        "end the largest rank past this (default: 95%% of the container)",
    ),
    Flag(
        "cgroup-dir", "DIR", values.folder, None, "the container's memory cgroup (default: found from /proc)"
    ),
    Flag("preload", "MODULES", values.items, None, "more modules to import once, before ranks are forked"),
    Flag("no-auto-preload", "", parse_switch, "0", "do not preload what the first ranks import"),
    Flag(
        "preemption-notice",
        "CLOUD",
        values.choice(*CLOUDS),
        None,
        "save and exit on a notice from aws, gcp or azure",
    ),
    Flag(
        "preemption-endpoint", "URL", values.http_url, None, "where to ask for it (default: the cloud's own)"
    ),
    Flag(
        "metrics-host",
        "ADDRESS",
        values.listening_host,
        "127.0.0.1",
        "where /metrics, /healthz and /readyz listen",
    ),
    Flag(
        "metrics-port",
        "PORT",
        values.port_number,
        None,
        f"their port (default: {DEFAULT_PORT}, or any free one)",
    ),
    Flag(
        "secret-file",
        "FILE",
        values.any_path,
        None,
        "without --run-url, only nodes with its content may join",
    ),
)
TORCHRUN = (
    Flag("nproc-per-node", "N", values.rank_count, "1", "ranks on this node: a number, auto, cpu or gpu"),
    Flag("max-restarts", "N", parse_count, str(DEFAULT_MAX_RESTARTS), "restarts allowed without progress"),
    Flag(
        "shutdown-timeout",
        "TIME",
        parse_duration,
        None,
        "time to save and exit after a signal (default: 30s)",
    ),
    Flag(
        "signals-to-handle",
        "NAMES",
        values.signal_names,
        "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "signals that stop the run",
    ),
    Flag(
        "start-method",
        "HOW",
        values.choice("forkserver", "fork", "spawn"),
        "forkserver",
        "spawn starts ranks cold",
    ),
    Flag("monitor-interval", "TIME", parse_duration, "0.1s", "how often to look for hangs and at memory"),
    Flag("module", "", parse_switch, "0", "run SCRIPT as `python -m` would", short="-m"),
    Flag("no-python", "", parse_switch, "0", "run SCRIPT as a program"),
    Flag("run-path", "", parse_switch, "0", "accepted: scripts are always run with runpy"),
    Flag("role", "NAME", str, "default", "the ranks' ROLE_NAME"),
    Flag("virtual-local-rank", "", parse_switch, "0", "show each rank only its own GPU"),
    Flag("log-dir", "DIR", values.any_path, None, "where redirected output goes"),
    Flag(
        "redirects",
        "STREAMS",
        values.stream_choice,
        "0",
        "to files: 1 stdout, 2 stderr, 3 both, or RANK:N,...",
        short="-r",
    ),
    Flag("tee", "STREAMS", values.stream_choice, "0", "the same, to both files and console", short="-t"),
    Flag("local-ranks-filter", "RANKS", values.rank_set, None, "show the output of these ranks only"),
    Flag(
        "event-log-handler", "NAME", values.choice("null", "console"), "null", "where torch's own events go"
    ),
    Flag(
        "master-port",
        "PORT",
        values.port_number,
        None,
        "the ranks' MASTER_PORT on one node, or the port of --master-addr",
    ),
    Flag("rdzv-id", "ID", str, None, "the ranks' TORCHELASTIC_RUN_ID (default: the run's id)"),
    Flag("nnodes", "MIN:MAX", values.node_range, "1", "how many nodes train; one number is both"),
    Flag("node-rank", "N", parse_count, None, "this node's place among the others"),
    Flag(
        "local-addr",
        "ADDRESS",
        values.host_name,
        None,
        "where the others reach this node (default: by the routes)",
    ),
    Flag("rdzv-backend", "NAME", values.choice("static", "c10d"), "static", "static or c10d"),
    Flag(
        "rdzv-endpoint", "HOST:PORT", values.host_and_port, None, "the coordinator, if there is no --run-url"
    ),
    Flag("master-addr", "HOST", values.host_name, None, "the same, with --master-port"),
    Flag(
        "rdzv-conf",
        "KEY=VALUE,...",
        values.rendezvous_settings,
        None,
        "last_call_timeout, join_timeout, is_host",
    ),
    Flag("standalone", "", parse_switch, "0", "one node, whatever the endpoint"),
    *(
        Flag(name, "VALUE", values.refuse, None, argparse.SUPPRESS)
        for name in ("logs-specs", "numa-binding", "duplicate-stdout-filters", "duplicate-stderr-filters")
    ),
)


def parse_flags(parser: Parser, argv: list[str], more: tuple[Flag, ...] = ()) -> argparse.Namespace:
    """Parses the flags and their environment variables, and adds two dicts of text by flag name.

    `given` has the flags that were typed or set, with "" for a switch. `resolved` has the defaults too.
    """
    parser.usage = f"{parser.prog} [flags] SCRIPT [ARGS ...]"
    parser.epilog = __doc__ and __doc__.partition(". ")[2]
    for title, flags in (("its own flags", more), ("Outlast's flags", OWN), ("torchrun's flags", TORCHRUN)):
        group = parser.add_argument_group(title)
        for flag in flags:
            _declare(group, flag)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(_respell(argv))
    options.given, options.resolved = {}, {}
    for flag in (*more, *OWN, *TORCHRUN):
        source, text = _source_of(flag, getattr(options, flag.key))
        setattr(options, flag.key, value := _parse(flag, source, text))
        if text is not None:
            options.resolved[flag.name] = text
        if source and (flag.metavar or value):
            options.given[flag.name] = text if flag.metavar else ""
    options.command = options.command[options.command[:1] == ["--"] :]
    if not options.command:
        parser.error("no script was given")
    return options


def _declare(group: Any, flag: Flag) -> None:
    names = [*filter(None, [flag.short]), f"--{flag.name}"]
    if not flag.metavar:
        group.add_argument(*names, action="append_const", const="1", help=flag.help)
        return
    shows_default = flag.default and flag.help != argparse.SUPPRESS
    text = f"{flag.help} (default: {flag.default})" if shows_default else flag.help
    group.add_argument(*names, action="append", metavar=flag.metavar, help=text)


def _respell(argv: list[str]) -> list[str]:
    """Accepts underscores, as in --nproc_per_node, and puts `--` before the script and its arguments."""
    switches = {
        name for flag in (*OWN, *TORCHRUN) if not flag.metavar for name in (f"--{flag.name}", flag.short)
    }
    ours, rest = [], list(argv)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        name, equals, value = rest.pop(0).partition("=")
        name = name.replace("_", "-")
        ours.append(name + equals + value)
        is_switch = name in ("-h", "--help") or any(s and s.startswith(name) for s in switches)
        has_value = equals or (not name.startswith("--") and len(name) > 2)
        if rest and not is_switch and not has_value:
            ours.append(rest.pop(0))
    return [*ours, *([] if rest[:1] == ["--"] else ["--"]), *rest]


def _source_of(flag: Flag, typed: list[str] | None) -> tuple[str, str | None]:
    """Where the value comes from, and its text without the spaces around it. A blank variable is unset."""
    variables = [f"OUTLAST_{flag.key.upper()}", *[f"PET_{flag.key.upper()}"] * (flag in TORCHRUN)]
    sources = [(name, text) for name in variables if (text := os.environ.get(name, "").strip())]
    if typed:
        text = ",".join(typed) if flag.parse is values.items else typed[-1]
        sources.insert(0, (f"--{flag.name}", text.strip()))
    return sources[0] if sources else ("", flag.default)


def _parse(flag: Flag, source: str, text: str | None) -> Any:
    try:
        if text and len(text) > MAX_VALUE_CHARACTERS:
            raise ValueError(f"a value may have {MAX_VALUE_CHARACTERS} characters at most")
        return None if text is None else flag.parse(text)
    except ValueError as error:
        where = source if source.startswith("--") else f"{source} (--{flag.name})"
        raise UsageError(f"{where}: {error}.") from None
