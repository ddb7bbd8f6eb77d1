"""Works out how NCCL would reach other nodes, from what it would find on this one."""

import contextlib
import ctypes
import os
from pathlib import Path

from .finding import Finding

_ADAPTERS = Path("/sys/class/infiniband")


def nccl_transport() -> Finding:
    """NCCL takes a plug-in if one loads, then InfiniBand or RoCE, and else TCP, without a warning."""
    if forced := os.environ.get("NCCL_NET"):
        return Finding("NCCL", "ok", f"it would use {forced} between nodes, as NCCL_NET says")
    adapters = _active_adapters()
    efa = [name for name, driver in adapters.items() if driver == "efa"]
    verbs = [name for name in adapters if name not in efa]
    if adapters and (plugin := _plugin()):
        return Finding(
            "NCCL", "ok", f"it would use the plug-in {plugin} between nodes, on {', '.join(adapters)}"
        )
    interface = os.environ.get("NCCL_SOCKET_IFNAME") or "an interface that it picks"
    tcp = f"it would use TCP between nodes, on {interface}"
    if efa:
        mend = "Use an image with libfabric and aws-ofi-nccl, and put them on LD_LIBRARY_PATH."
        return Finding("NCCL", "warning", f"{tcp}, because it finds no plug-in for EFA", mend)
    if not verbs or os.environ.get("NCCL_IB_DISABLE", "0") != "0":
        return Finding("NCCL", "ok", tcp)
    if not _loads("libibverbs.so.1"):
        mend = "Install the packages libibverbs1 and ibverbs-providers."
        return Finding("NCCL", "warning", f"{tcp}, because libibverbs is missing for {verbs[0]}", mend)
    return Finding("NCCL", "ok", f"it would use InfiniBand or RoCE between nodes, on {', '.join(verbs)}")


def _active_adapters() -> dict[str, str]:
    """Each with the name of its driver."""
    found = {}
    for state in sorted(_ADAPTERS.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            if "ACTIVE" in state.read_text():
                found[state.parents[2].name] = (state.parents[2] / "device/driver").resolve().name
    return found


def _plugin() -> str | None:
    named = os.environ.get("NCCL_NET_PLUGIN", "").split(",")[0]
    names = [named, f"libnccl-net-{named}.so"] if named else ["libnccl-net.so"]
    return next((name for name in names if named != "none" and _loads(name)), None)


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library, os.RTLD_LAZY)
    except OSError:
        return False
    return True
