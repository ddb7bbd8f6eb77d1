from outlast.storage.run.heartbeat import HeartbeatMonitor, Progress, write_heartbeat
from simulator.storage import Bucket


class Watched:
    def __init__(self):
        self.store, self.now = Bucket(), 0
        self.monitor = HeartbeatMonitor(self.store, max_gap_s=2, clock=lambda: self.now)
        self.beat(step=0)
        self.monitor.read(1)

    def beat(self, step):
        write_heartbeat(self.store, 1, Progress(step))

    def silence_after(self, seconds, term=1):
        self.now += seconds
        self.monitor.read(term)
        return self.monitor.silent_s


def test_silence_adds_up_until_a_beat_or_a_new_term():
    watched = Watched()
    assert [watched.silence_after(1), watched.silence_after(1.5)] == [1, 2.5]
    watched.beat(step=1)
    assert (watched.silence_after(1), watched.monitor.beats) == (0, 1)
    assert [watched.silence_after(1), watched.silence_after(1, term=2)] == [1, 0]
    assert (watched.monitor.heartbeat, watched.monitor.beats) == (None, 0)


def test_the_readers_own_stall_and_an_outage_are_not_held_against_the_writer():
    watched = Watched()
    assert watched.silence_after(100) == 2
    watched.monitor.skip_gap()
    assert watched.silence_after(100) == 2
