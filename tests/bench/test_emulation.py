"""`synth run --emulate`, on a backend that moves data between threads and keeps a clock of its own."""

import csv
import json
import math
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import synth
from synth.bench import emulation, measure, ranks
from synth.cli import main
from synth.errors import InputError
from synth.runtime import backends, run_threads
from synth.runtime.backends.host import NumpyBackend
from synth.runtime.bootstrap.gpus import Placement
from synth.schedule.file import save_schedule
from synth.topology.graph import Link, Topology

LABEL = "measured on emulated links"
RATE, LATENCY, LAUNCH = 1e9, 2e-6, 7e-6
SIZES = 12 << 10, 768 << 10
CLOCK = threading.local()
IN_PROCESSES = ranks.Ranks._in_processes


def mesh(count):
    gpus = [f"g{rank}" for rank in range(count)]
    links = [Link(a, b, RATE, LATENCY) for at, a in enumerate(gpus) for b in gpus[:at]]
    return Topology.from_links("mesh", gpus, [], links)


class Paced(NumpyBackend):
    """A call takes LAUNCH. Paced, the last rank also takes its modelled time, and the others half of that."""

    native = "NCCL"
    speed, spoils, made = 1, None, 0

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        Paced.made += self.rank == 0

    def emulate(self, topology, stretch):
        assert len(set(self._group.exchange(f"{topology.name} {stretch}", "emulate", self.timeout))) == 1
        self.stretch = stretch

    def run(self, call):
        super().run(call)
        share = 1 if self.rank == self.ranks - 1 else 0.5
        modelled = synth.cost(call.shape.flow.schedule, call.size)
        CLOCK.now = now() + LAUNCH + self.stretch * share * modelled / self.speed

    def transfer(self, sends, receives, call, step):
        super().transfer(sends, receives, call, step)
        if self.stretch and call.shape.flow.schedule.method == self.spoils and receives:
            receives[0][1][:1] += 1


def now():
    CLOCK.now = getattr(CLOCK, "now", 0.0) + 1e-9
    return CLOCK.now


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    def in_threads(self, count, work, progress, variables):
        return run_threads(count, lambda group: work(group, len if group.rank else progress))[0]

    for name in "fused", "nccl":
        monkeypatch.setitem(backends.BACKENDS, name, (f"{__name__}:Paced", ""))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", "unused")
    monkeypatch.setattr(emulation, "unavailable", lambda: None)
    monkeypatch.setattr(ranks, "count_gpus", lambda: 1)
    monkeypatch.setattr(ranks.Ranks, "_in_processes", in_threads)
    monkeypatch.setattr(measure, "claim_gpu", lambda *_: Placement("stand-in", 1, 1, shared=True, mps=True))
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=now))
    monkeypatch.setattr(Paced, "made", 0)


@pytest.fixture
def file(tmp_path):
    save_schedule(synth.solve(mesh(3), "allgather", SIZES[1], method="direct"), tmp_path / "direct.json")
    return tmp_path / "direct.json"


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, arguments)))
        return (caught.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def emulate(cli, file):
    sizes = "-b", SIZES[0], "-e", SIZES[1], "-f", 64
    return lambda *flags: cli("run", file, "--emulate", *sizes, "--samples", 1, *flags)


def test_the_figures_follow_the_closed_form(emulate):
    status, out, _ = emulate("--json")
    run = json.loads(out)
    assert (status, run["kind"], run["version"], run["backend"], Paced.made) == (0, "emulated", 2, "fused", 2)
    assert LABEL in run["label"]
    assert run["environment"]["flags"].endswith("--emulate")
    for row, size in zip(run["results"], SIZES, strict=True):
        # A third of the size crosses each link: at once, or in two steps on two rings.
        limit = size / 3 / RATE
        direct, ring = limit + LATENCY, limit + 2 * LATENCY
        stretch = max(4, math.ceil(20 * LAUNCH / direct))
        assert (row["stretch"], row["ring_method"], row["native"]) == (stretch, "ring", None)
        assert 0.03 < row["iterations"] * stretch * ring < 0.05
        modelled = [row["limit_us"], row["modelled_us"], row["ring_modelled_us"]]
        assert modelled == pytest.approx([limit * 1e6, direct * 1e6, ring * 1e6], rel=1e-3)
        measured = [row[way]["time"] for way in ("out_of_place", "in_place", "ring")]
        launched = [(each + LAUNCH / stretch) * 1e6 for each in (direct, direct, ring)]
        assert measured == pytest.approx(launched, rel=1e-4)
    assert [row["stretch"] for row in run["results"]] == [23, 4]


def test_the_table_is_labelled_and_passes_for_no_log_of_nccl_tests(emulate, cli, tmp_path):
    status, out, _ = emulate("-n", 1)
    rows = [" ".join(line.split()) for line in out.splitlines() if not line.startswith("#")]
    assert (status, rows[0]) == (0, "12 KiB 6.40 6.10 1.05 4.10 23 0 ring 8.40 8.10 1.31x")
    assert LABEL in out
    (tmp_path / "run.log").write_text(out)
    status, _, err = cli("report", tmp_path / "run.log", "--topology", "dgx1", "--gpus", "0-2")
    assert status == 2
    assert "this is what `synth run` prints" in err


def test_a_slow_call_still_gets_three_to_a_sample(file):
    assert emulation.Emulation.of(synth.load_schedule(file), [1 << 30]).pace(1 << 30, [0, 0]) == (4, 3)


def test_a_time_below_the_limit_is_a_faulty_rig(emulate, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(Paced, "speed", 1.1)
    status, out, err = emulate("-n", 1, "-o", tmp_path / "results.json")
    assert (status, "limit     : FAILED" in out) == (1, True)
    assert "beat the topology's limit at 768 KiB" in err
    assert (
        "above the limit at 768 KiB: the emulation is faulty" in cli("report", tmp_path / "results.json")[1]
    )


@pytest.mark.parametrize("method", ["direct", "ring"])
def test_results_are_checked_with_pacing_on(emulate, monkeypatch, method):
    monkeypatch.setattr(Paced, "spoils", method)
    status, _, err = emulate("-n", 1)
    assert (status, "the results are wrong" in err) == (1, True)


@pytest.mark.parametrize(
    ("shaping", "collective", "options", "beside"),
    [
        ({"nodes": 2, "gpus": "0-1,8-9"}, "allreduce", {}, "ring"),
        ({"nodes": 2, "gpus": "0-1,8"}, "broadcast", {"root": 2, "backend": "nccl"}, "ring"),
        ({"nodes": 2, "groups": "every:8"}, "reducescatter", {"backend": "auto"}, "ring"),
        ({"gpus": "0-2"}, "alltoall", {}, "direct"),
        ({"gpus": "0-2"}, "gather", {"root": 1}, "direct"),
        ({"gpus": "0-2"}, synth.CustomCollective("mine", 3, [(3, 0, [1]), (1, [0, 1], [0])]), {}, "direct"),
    ],
)
def test_any_topology_and_collective(shaping, collective, options, beside, tmp_path):
    topology, settings = synth.load_topology("dgx-a100", **shaping), {"iterations": 1, "samples": 1}
    found = synth.benchmark(
        topology, collective, (0, 50_000), factor=200, emulate=True, time_limit=0.3, **settings, **options
    )
    assert (found.right, found.too_fast) == (True, [])
    assert {row.ring_method for row in found.run.results} == {beside}
    assert found.schedules.topology.step_overhead == (10e-6 if options.get("backend") == "nccl" else 1e-6)
    last = found.run.results[-1]
    best = synth.solve(found.schedules.topology, found.schedules.collective, last.size, method=beside)
    assert last.ring_modelled_us == pytest.approx(best.predictions[0].time * 1e6, rel=2e-3)
    synth.write_report(found, [tmp_path / f"report.{suffix}" for suffix in ("html", "md", "csv")])


def test_every_report_is_labelled_and_shows_the_ring(emulate, cli, tmp_path):
    emulate("-n", 1, "-o", results := tmp_path / "results.json")
    outputs = {suffix: tmp_path / f"report.{suffix}" for suffix in ("html", "md", "csv", "json")}
    _, out, _ = cli("report", results, *(word for path in outputs.values() for word in ("-o", path)))
    for text in out, outputs["html"].read_text(), outputs["md"].read_text():
        assert f"as fast as the best ring, both {LABEL}" in text
        assert "8.4 us" in text.replace("8.40 us", "8.4 us")
        assert "(!)" not in text
    assert ">measured<" not in outputs["html"].read_text()
    series = {(row["series"], row["kind"]) for row in csv.DictReader(outputs["csv"].read_text().splitlines())}
    assert {("schedule out of place", LABEL), ("best ring", LABEL), ("best ring", "modelled")} < series
    assert {kind for _, kind in series} == {LABEL, "modelled"}
    assert outputs["json"].read_text() == results.read_text()


def test_the_gate_keeps_emulated_and_real_runs_apart(file):
    emulated = synth.benchmark(file, size=SIZES[0], emulate=True, iterations=1).run
    ordinary = synth.benchmark(file, size=SIZES[0], backend="numpy")
    real = ordinary.run.model_copy(update={"backend": emulated.backend, "hardware": emulated.hardware})
    assert synth.write_report(emulated, baseline=emulated).passed
    apart = synth.write_report(emulated, baseline=real)
    assert (apart.passed, apart.comparison.changes) == (False, [])
    assert LABEL in apart.comparison.gaps[0].reason
    assert (ordinary.as_json()["version"], "stretch" in ordinary.as_json()["results"][0]) == (1, False)


def test_an_emulated_run_cannot_be_passed_off_as_a_real_one(emulate, tmp_path):
    emulate("-n", 1, "-o", results := tmp_path / "results.json")
    results.write_text(results.read_text().replace('"kind":"emulated"', '"kind":"measured"'))
    with pytest.raises(InputError, match="an emulated run has stretch"):
        synth.write_report(results)


def test_refusals_name_a_remedy(emulate, cli, monkeypatch):
    def refusal(answer):
        assert answer[:2] == (2, "")
        return " ".join(answer[2].split())

    assert "--backend numpy cannot; choose fused, mixed or nccl" in refusal(emulate("--backend", "numpy"))
    assert "with --gpus or --nodes" in refusal(cli("run", "dgx-a100", "allgather", "--nodes", 8, "--emulate"))
    assert "uses no link" in refusal(cli("run", "dgx1", "allgather", "--gpus", 0, "--emulate", "--json"))
    monkeypatch.setattr(measure, "claim_gpu", lambda *_: Placement("stand-in", 2, 1, shared=True, mps=True))
    assert "without a launcher" in refusal(emulate())
    monkeypatch.setattr(measure, "claim_gpu", lambda *_: Placement("stand-in", 1, 1, shared=True, mps=False))
    assert "start `nvidia-cuda-mps-control -d`" in refusal(emulate())
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY")
    monkeypatch.setenv("PATH", "")
    assert "on the PATH" in refusal(emulate())
    monkeypatch.setattr(emulation, "unavailable", lambda: "there is none")
    assert "--emulate needs one GPU: there is none" in refusal(emulate())


def test_the_ranks_are_started_on_one_gpu(file, monkeypatch):
    @contextmanager
    def sharing(count, gpus=None):
        yield {"asked": (count, gpus)}

    def run_processes(count, command, environment):
        raise InputError(str(environment["asked"]))

    monkeypatch.setattr(ranks.Ranks, "_in_processes", IN_PROCESSES)
    monkeypatch.setattr(ranks, "sharing", sharing)
    monkeypatch.setattr(ranks, "run_processes", run_processes)
    with pytest.raises(InputError, match=r"\(3, 1\)"):
        synth.benchmark(file, emulate=True)


def test_the_ring_and_the_limit_need_no_or_tools():
    code = (
        "import sys; sys.modules['ortools'] = None; import synth, synth.bench.launch as launch; "
        "launch.Emulation.of(synth.load_schedule('dgx1-allreduce'), [1 << 10, 1 << 26])"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
