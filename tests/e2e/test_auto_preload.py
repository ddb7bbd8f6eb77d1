"""Each module here notes the process that imports it, so a rank can tell which ones were preloaded."""

import os
import signal
import textwrap

import psutil
import pytest

from rig.jobs import SCRIPTS, fault

SCRIPT = """\
import os, sys, time
from pathlib import Path
import torch
sys.path[1:1] = [str(Path(__file__).parent / ".venv/site-packages"), {scripts!r}]
from faults import say
rank, seen = int(os.environ["RANK"]), None
{imports}
noted = {{name: getattr(each, "__dict__", {{}}).get("IMPORTER") for name, each in list(sys.modules.items())}}
preloaded = [name for name, pid in noted.items() if pid not in (None, os.getpid())]
say("start", rank=rank, preloaded=sorted(preloaded), seen=seen)
if not torch.distributed.is_initialized():
    torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
torch.optim.SGD([torch.zeros(1)]).step()
say("stepped", pid=os.getpid())
time.sleep(3600)
"""
# True in the preloader alone: a rank has a session of its own.
IN_PRELOADER = "os.getsid(0) != os.getpid()"


def write(folder, modules):
    for name, body in modules.items():
        (path := folder / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"import os\nIMPORTER = os.getpid()\n{body}\n")


@pytest.fixture
def start(node):
    def start(imports, installed, *flags, own=None, **options):
        app = node.folder / "app"
        write(app / ".venv/site-packages", installed)
        write(app, own or {})
        script = app / "script.py"
        script.parent.mkdir(exist_ok=True)
        script.write_text(SCRIPT.format(imports=textwrap.dedent(imports), scripts=str(SCRIPTS)))
        return node.run(*flags, script=script, **options)

    return start


def restart(job):
    """Kills a rank once all have stepped, and returns what the two new ranks say, by rank."""
    job.wait_for(lambda: len(job.said("stepped")) >= 2, "the first step")
    starts, faults = len(job.said("stepped")), job.faults
    os.kill(job.said("stepped")[-1]["pid"], signal.SIGKILL)
    job.wait_for(lambda: len(job.said("stepped")) == starts + 2, "the first step after the restart")
    assert job.faults == [*faults, "crash"]
    return sorted(job.said("start")[starts:], key=lambda each: each["rank"])


def test_installed_modules_are_preloaded_and_the_users_own_are_not(start):
    imports = """
        import importlib.util, lazy, own, needs_shadowed, optional
        importlib.util.find_spec("only_looked_for")
        lazy.load()
        sys.modules["blocked"] = None
        import tries_blocked
        lazy.log.warning("logged by rank %s", rank)
        seen = [own.VERSION, lazy.main.rank, os.environ["SET_BY_LAZY"], lazy.folder.name]
        assert os.path.isdir(lazy.folder.name)
    """
    lazy = """
        import __main__ as main, logging, tempfile
        os.environ["SET_BY_LAZY"] = "yes"
        folder = tempfile.TemporaryDirectory(dir=".")
        (log := logging.getLogger("lazy")).addHandler(logging.StreamHandler())
        def load():
            import lazy.part
    """
    installed = {
        "lazy/__init__": textwrap.dedent(lazy),
        "optional": "try: import missing\nexcept ImportError: pass",
        "tries_blocked": "try: import blocked\nexcept ImportError: pass",
        "needs_shadowed": "try: import shadowed\nexcept: pass",
        **dict.fromkeys(("lazy/part", "shadowed", "for_own", "only_looked_for", "blocked"), ""),
    }
    own = {"own": "import for_own\nVERSION = 1", "shadowed": ""}
    job = start(imports, installed, "--redirects=2", "--log-dir=logs", own=own)
    assert job.wait_for_event("preloaded")["left_out"] == {
        "shadowed": "is not installed, and needs_shadowed imports it",
        "blocked": "was not imported by the ranks",
    }
    write(job.folder / "app", {"own": "import for_own\nVERSION = 22"})
    ranks = restart(job)
    assert [each["preloaded"] for each in ranks] == [["for_own", "lazy", "lazy.part", "optional"]] * 2
    assert [each["seen"][:3] for each in ranks] == [[22, 0, "yes"], [22, 1, "yes"]]
    assert ranks[0]["seen"][3] != ranks[1]["seen"][3]
    assert "logged by rank 1" in next(job.folder.glob("logs/*/attempt_1/1/stderr.log")).read_text()


def test_an_unsafe_module_is_left_out_with_those_that_need_it(start):
    threaded_op = "torch.set_num_threads(2); torch.ones(2**20).add_(1); torch.set_num_threads(1)"
    unsafe = {
        "thread": ("threading.Thread(target=time.sleep, args=[999], daemon=True).start()", "starts a thread"),
        "threaded_op": (threaded_op, "starts a thread"),
        "process": ("child = subprocess.Popen(['sleep', '999'])", "starts a process"),
        "opens": ("file = open(os.devnull)", "keeps a file or socket open"),
        "cuda": (f"torch.cuda._initialized = {IN_PRELOADER}", "starts CUDA"),
        "lock": ("import multiprocessing as mp; lock = mp.Lock()", "keeps a multiprocessing lock"),
        "precision": ("torch.set_float32_matmul_precision('high')", "changes torch's defaults"),
        "draws": ("random.random()", "uses Python's random generator"),
        "seeds": ("torch.manual_seed(1)", "uses torch's random generator"),
        "numpy_draws": ("numpy.random.rand()", "uses NumPy's random generator"),
        "handler": ("signal.signal(signal.SIGUSR1, print)", "handles a signal"),
        "logs": ("logging.basicConfig()", "configures the root logger"),
        "folder": ("tempfile.mkdtemp(dir='.')", "makes a temporary folder"),
        "raises": (f"assert not {IN_PRELOADER}", "raises AssertionError"),
        "dies": (f"if {IN_PRELOADER}: os._exit(3)", "ends the process, or hangs"),
    }
    header = "import logging, numpy.random, random, signal, subprocess, tempfile, threading, time, torch\n"
    installed = {name: header + body for name, (body, _) in unsafe.items()}
    installed |= {"package/__init__": "from . import part\nimport draws", "package/part": "", "safe": ""}
    job = start(f"import {', '.join(unsafe)}, package.part, safe\nseen = package.part.__name__", installed)
    assert job.wait_for_event("preloaded")["left_out"] == {name: why for name, (_, why) in unsafe.items()}
    assert [(each["preloaded"], each["seen"]) for each in restart(job)] == [(["safe"], "package.part")] * 2


def test_a_module_sees_the_variables_and_arguments_that_its_rank_has(start):
    names = ["EARLY", "CONSTANT", "COMPUTED", "CONDITIONAL", "RANK", "TORCHELASTIC_RESTART_COUNT"]
    installed = {f"reads_{name.lower()}": f"VALUE = os.environ.get({name!r})" for name in names}
    installed |= {
        "scans": "VALUE = [value for name, value in os.environ.items() if name == 'CONSTANT']",
        "copies": "copy = dict(os.environ)\nVALUE = copy['RANK']",
        "overwrites": "VALUE = os.environ['LATE'] = 'by the module'",
        "arguments": "import sys\nVALUE = sys.argv[-1]",
    }
    imports = f"""
        import reads_early
        os.environ["EARLY"] = str(rank)
        os.environ["CONSTANT"] = "constant"
        os.environ["COMPUTED"] = f"cache-{{rank}}"
        os.environ["LATE"] = "by the script"
        if rank == 1:
            os.environ["CONDITIONAL"] = "quiet"
        sys.argv.append(f"--rank={{rank}}")
        seen = [__import__(name).VALUE for name in {list(installed)}] + [os.environ["LATE"]]
    """
    job = start(imports, installed)
    job.wait_for_event("preloaded")
    first, second = restart(job)
    assert first["preloaded"] == ["reads_constant", "reads_early", "scans"]
    for rank, conditional, said in (("0", None, first), ("1", "quiet", second)):
        read = [None, "constant", f"cache-{rank}", conditional, rank, "1"]
        assert said["seen"] == [*read, ["constant"], rank, "by the module", f"--rank={rank}", "by the module"]


def test_restarts_work_before_the_first_step_while_preloading_and_without_the_preloader(start):
    slow = f"import time\nwhile {IN_PRELOADER} and not os.path.exists('go'): time.sleep(0.01)"
    imports = """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(3600 * rank)
            os._exit(1)
        import slow
    """
    job = start(imports, {"slow": slow})
    assert restart(job)[0]["preloaded"] == [] and not job.events("preloaded")
    (job.folder / "go").touch()
    job.wait_for_event("preloaded")
    assert restart(job)[0]["preloaded"] == ["slow"]

    ranks = [each["pid"] for each in job.said("stepped")[-2:]]
    (preloader,) = [each for each in psutil.Process(ranks[0]).parent().children() if each.pid not in ranks]
    preloader.kill()
    job.wait_for(lambda: not preloader.is_running(), "the preloader's end")
    assert restart(job)[0]["preloaded"] == []
    assert job.faults == ["crash"] * 4 and len(job.events("preloaded")) == 1


def test_a_restart_waits_for_a_preloader_that_is_nearly_done(start):
    # A restart waits as long as the preloader has run, so the first module buys it some time.
    installed = {
        "first": f"import time\ntime.sleep(4 * ({IN_PRELOADER}))",
        "last": f"import time\nwhile {IN_PRELOADER} and not os.path.exists('go'):\n"
        "    open('blocked', 'w').close(); time.sleep(0.01)",
    }
    job = start("import first, last", installed, ranks=1)
    job.wait_for(lambda: job.said("stepped") and (job.folder / "blocked").exists(), "the last import")
    os.kill(job.pid_of(0), signal.SIGKILL)
    job.wait_for_event("fault")
    (job.folder / "go").touch()
    job.wait_for(lambda: len(job.said("start")) == 2, "the restart")
    assert [each["preloaded"] for each in job.said("start")] == [[], ["first", "last"]]


def test_it_can_be_turned_off(start):
    job = start("import safe", {"safe": ""}, env={"OUTLAST_NO_AUTO_PRELOAD": "1"})
    assert [each["preloaded"] for each in restart(job)] == [[], []]
    assert job.faults == ["crash"] and not job.events("preloaded")


def test_a_trainers_replacement_is_preloaded_and_changes_no_bit(node, undisturbed):
    write(node.folder / "site-packages", {"library": ""})
    (script := node.folder / "script.py").write_text(
        f"import os, runpy, sys\nsys.path += ['site-packages', {str(SCRIPTS)!r}]\nimport faults, library\n"
        "faults.say('start', is_preloaded=library.IMPORTER != os.getpid())\n"
        f"scope = runpy.run_path({str(SCRIPTS / 'train.py')!r}, run_name='__main__')\n"
    )
    job = node.run(script=script, faults=[fault("gate", 5), fault("kill", 6, rank=1)])
    job.wait_for_event("preloaded")
    job.open_gate(5)
    assert job.finish().weights == undisturbed().weights
    assert [each["is_preloaded"] for each in job.said("start")] == [False, False, True]
    assert job.faults == ["crash"]


def test_hugging_face_restarts_preloaded_and_gives_the_bits_of_the_first_start(start):
    imports = """
        was_loaded = "transformers.models.gpt2.modeling_gpt2" in sys.modules
        import transformers as hf
        hf.set_seed(0)
        config = hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1)
        model = hf.AutoModelForCausalLM.from_config(config)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 4))]
        arguments = hf.TrainingArguments(
            "out", max_steps=3, use_cpu=True, ddp_backend="gloo", save_strategy="no", disable_tqdm=True
        )
        (trainer := hf.Trainer(model, arguments, train_dataset=rows)).train()
        seen = [was_loaded, torch.nn.utils.parameters_to_vector(model.parameters()).tolist()]
    """
    job = start(imports, {}, env={"HF_HUB_OFFLINE": "1"})
    assert job.wait_for_event("preloaded")["left_out"] == {}
    ranks = restart(job)
    was_loaded, weights = job.said("start")[0]["seen"]
    assert not was_loaded and [each["seen"] for each in ranks] == [[True, weights]] * 2


def test_lightning_is_preloaded_and_knows_its_rank(start):
    imports = """
        was_loaded = "lightning.pytorch" in sys.modules
        from lightning.pytorch.utilities import rank_zero_only
        from torchmetrics.utilities import prints
        seen = [was_loaded, rank_zero_only.rank, prints.rank_zero_only.rank]
    """
    job = start(imports, {})
    assert job.wait_for_event("preloaded")["left_out"] == {}
    assert [each["seen"] for each in restart(job)] == [[True, 0, 0], [True, 1, 1]]
