"""A bucket whose calls take time, fail during an outage, and may take effect although they fail."""

import collections

from outlast.storage import StorageError, Store


class Bucket(Store):
    """Its calls take no time. The invariants read it, and are told of each change."""

    url = "simulated://run"

    def __init__(self):
        self.files = {}
        self.on_change = lambda key: None

    def read(self, key, max_bytes=None):
        return self.files.get(key)

    def write(self, key, data):
        self.files[key] = bytes(data)
        self.on_change(key)

    def create(self, key, data):
        if key in self.files:
            return False
        self.write(key, data)
        return True

    def keys(self, folder):
        prefix = f"{folder}/"
        return sorted([key for key in self.files if key.startswith(prefix)])

    def sizes(self, folder):
        return {key: len(self.files[key]) for key in self.keys(folder)}

    def delete(self, key):
        if self.files.pop(key, None) is not None:
            self.on_change(key)


class RemoteStore(Store):
    """The bucket as the simulated processes see it."""

    url = Bucket.url

    def __init__(self, bucket, scheduler, chance):
        self._bucket, self._scheduler, self._chance = bucket, scheduler, chance
        self._disturbances = []
        # How many each host has made.
        self.requests = collections.Counter()
        # The next host to write to the journal freezes for this long, just before its request is sent.
        self.freeze_writer_s = 0

    def disturb(self, host, seconds, delay_s=0.0, failure_rate=0.0):
        """For one host, or with None for all."""
        self._disturbances.append((host, self._scheduler.now + seconds, delay_s, failure_rate))

    def read(self, key, max_bytes=None):
        return self._call(self._bucket.read, key)

    def write(self, key, data):
        self._call(self._bucket.write, key, data)

    def create(self, key, data):
        if self.freeze_writer_s and key.startswith("journal/"):
            self._scheduler.process.root.frozen_until = self._scheduler.now + self.freeze_writer_s
            self.freeze_writer_s = 0
            self._scheduler.block(0)
        return self._call(self._bucket.create, key, data)

    def keys(self, folder):
        return self._call(self._bucket.keys, folder)

    def sizes(self, folder):
        return self._call(self._bucket.sizes, folder)

    def delete(self, key):
        self._call(self._bucket.delete, key)

    def _call(self, call, *arguments):
        scheduler, draw = self._scheduler, self._chance.random
        self.requests[scheduler.process.root] += 1
        delay_s, fails = 0.01, False
        for host, until, longest_s, failure_rate in self._disturbances:
            if until > scheduler.now and host in (None, scheduler.process.root):
                delay_s, fails = max(delay_s, longest_s), fails or draw() < failure_rate
        # Either the request or its reply is slow, and then that is the one that may be lost.
        if draw() < 0.5:
            scheduler.block(delay_s * draw())
            result = None if fails else call(*arguments)
        else:
            result = call(*arguments)
            scheduler.block(delay_s * draw())
        if fails:
            raise StorageError("the store did not answer.\nWait.", refused=False)
        return result
