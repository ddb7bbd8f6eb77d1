import csv

from rig.jobs import OUTLAST, SCRIPTS, fault, listed


def test_every_feature_survives_faults_and_resizes_as_the_weights_do(node):
    def run(ranks, url=None, **options):
        return node.run("--preload=datasets", script="complete.py", ranks=ranks, url=url, **options)

    def best(job):
        return [
            (each["step"], each["score"], each["ema_score"])
            for each in listed("checkpoints", job.url)
            if each["best"]
        ]

    def log(job):
        (name,) = [end["log"] for end in job.said("end") if end["log"]]
        with (node.folder / name).open(newline="") as file:
            names = (
                "step",
                "loss",
                "grad_norm",
                "lr/0",
                "loss_scale",
                "validation/loss",
                "validation/ema/right",
            )
            return [[row[name] for name in names] for row in csv.DictReader(file)]

    calm = run(1, url=node.folder / "calm").finish()
    faults = [
        fault("kill", 4, rank=0),
        fault("kill", 12, rank=1, where="validation"),
        fault("gate", 18, rank=0, where="validation"),
        fault("kill", 23, rank=0),
        fault("poison", 27, rank=1),
        fault("kill", 40, rank=0, where="validation"),
    ]
    first = run(3, faults=faults)
    first.wait_for_gate()
    first.process.terminate()
    first.wait_for(lambda: "preempted" in first.faults, "the notice")
    first.open_gate(18)
    first.finish(75)
    assert [event["step"] for event in first.events("validated")] == [6, 12]
    second = run(2, faults=faults, workers=2).finish()

    assert first.faults + second.faults == ["crash", "crash", "preempted", "crash", "nan", "crash"]
    assert second.weights == calm.weights
    assert second.said("end")[0]["validation"] == calm.said("end")[0]["validation"]
    assert best(second) == best(calm) and len(best(calm)) >= 2
    assert log(second) == log(calm) and len(log(calm)) == 40
    assert len({row[3] for row in log(calm)}) > 1 and float(log(calm)[-1][4]) < 2**16
    assert sum(event["bytes"] > 10**6 for job in (first, second) for event in job.events("checkpoint")) == 2
    assert len(list((node.url / "frozen").iterdir())) == 1


def test_replay_names_the_module_and_the_sample_or_says_that_it_is_fixed(node):
    (script := node.folder / "rooted.py").write_text(
        "import sys, torch\n"
        "from outlast.trainer import Batches, Trainer, init\n"
        "class Root(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return (x.abs() if 'fixed' in sys.argv else x).sqrt()\n"
        "init()\n"
        "model = torch.nn.Sequential(torch.nn.Identity(), Root(), torch.nn.Linear(2, 1))\n"
        "x = torch.rand(30, 2)\n"
        "x[17, 1] = 1 if 'cleaned' in sys.argv else -1\n"
        "kind = torch.optim.Adam if 'fixed' in sys.argv else torch.optim.SGD\n"
        "optimizer = kind(model.parameters(), lr=0.1)\n"
        "Trainer(model, optimizer, lambda model, x: model(x).mean(), Batches(x, 10, 5)).fit(3)\n"
    )
    node.run(script=script, ranks=1).finish()
    journal = sorted((node.url / "journal").iterdir())

    def replay(*arguments):
        return node.start([*OUTLAST, "replay", node.url, script, *arguments])

    assert (
        "The first module whose output is not finite is 1 (Root), for the samples [17]."
        in replay().finish(70).stdout
    )
    assert "It no longer goes non-finite" in replay("fixed").finish().stdout
    assert "but not as they are now" in replay("cleaned").finish().stdout
    script.write_text("")
    assert "nothing was replayed" in replay().error(2)
    assert sorted((node.url / "journal").iterdir()) == journal
    assert "has no such incident" in node.start(
        [*OUTLAST, "replay", "--step=99", node.url, SCRIPTS / "train.py"]
    ).error(2)
