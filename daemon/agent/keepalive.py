"""Shows the coordinator that this node is alive while the agent's loop is busy."""

from ...ops import system
from ..net.message_socket import MessageSocket
from ..net.protocol import Ping
from ..settings import Timeouts

_PINGS_IN_A_TIMEOUT = 5


def start_keepalive(channel: MessageSocket, timeouts: Timeouts) -> None:
    """Pings from a thread until the channel closes.

    A stack dump, a fork or a memory report can hold the loop up for longer than a short --heartbeat-timeout.
    A loop that is stuck for good still gets its node dropped, after the default timeout.
    """
    every_s = timeouts.heartbeat_s / _PINGS_IN_A_TIMEOUT
    longest_stall_s = Timeouts.heartbeat_s - timeouts.heartbeat_s

    def ping() -> None:
        while channel.is_open:
            now = system.now()
            if now - channel.sent_at > every_s / 2 and now - channel.polled_at < longest_stall_s:
                channel.send(Ping())
            system.sleep(every_s)

    if longest_stall_s > 0:
        system.start_thread(ping)
