"""The Prometheus metrics of one agent."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from .events import CAUSES, Event


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"outlast_{name}", text, registry=registry)

        self.step = gauge("step", "Finished updates.")
        self.loss = gauge("loss", "Loss of the last step, over the global batch.")
        self.world_size = gauge("world_size", "Ranks in the current generation.")
        self.generation = gauge("generation", "Generations formed in the current term.")
        self.checkpoint_step = gauge("checkpoint_step", "Step of the newest checkpoint.")
        self.checkpoint_time = gauge(
            "checkpoint_timestamp_seconds", "When the newest checkpoint was committed."
        )
        self._faults = Counter("outlast_faults", "Faults in the run's life.", ["cause"], registry=registry)
        self.storage_failures = Counter(
            "outlast_storage_failures",
            "Failed attempts to upload or to write the journal.",
            registry=registry,
        )
        self._recovery = Histogram(
            "outlast_recovery_seconds",
            "Time from noticing a fault to the next finished step.",
            buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300),
            registry=registry,
        )

    def count_earlier_faults(self, counts: dict[str, int]) -> None:
        # Every cause is there from the first scrape, or increase() would miss its first fault.
        for cause in CAUSES:
            self._faults.labels(cause).inc(counts.get(cause, 0))

    def observe(self, event: Event) -> None:
        match event["kind"]:
            case "fault":
                self._faults.labels(event["cause"]).inc()
            case "recovered":
                self._recovery.observe(event["seconds"])
            case "checkpoint":
                self.checkpoint_step.set(event["step"])
                self.checkpoint_time.set(event["time"])
