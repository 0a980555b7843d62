"""`synth.export` and `synth.import_msccl`, and how a format is added."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import synth
from tests.interop.msccl_programs import PAIR, exchange, ring_allreduce

COUNTER = """
from synth.interop.output import one_file

def write(schedules, output, size, *, noun="ranks"):
    def fill(file):
        file.write(f"{schedules.collective.ranks} {noun} at {size}".encode())
        return "this is only a count"

    return one_file(output, fill)
"""


def test_a_format_is_one_file_and_one_line(tmp_path):
    package = shutil.copytree(Path(synth.__file__).parent, tmp_path / "synth")
    (package / "interop" / "counter.py").write_text(COUNTER)
    registry = package / "interop" / "exporters.py"
    line = '    "count": Exporter("synth.interop.counter", (Flag("noun", "--noun", "WORD", "Of what."),)),\n'
    registry.write_text(registry.read_text().replace("EXPORTERS = {\n", "EXPORTERS = {\n" + line))
    synth.save_schedule(synth.load_schedule("dgx1-allgather"), tmp_path / "in.json")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.stdout, done.stderr

    said = python("-m", "synth", "export", "in.json", "--to", "count", "--size", "1KiB")
    assert said == ("8 ranks at 1024", "warning: this is only a count\n")
    assert (
        python("-m", "synth", "export", "in.json", "--to", "count", "--noun", "GPUs")[0] == "8 GPUs at None"
    )
    assert "count|table|msccl|trace" in python("-m", "synth", "export", "--help")[0]
    assert "'count'" in python("-m", "synth", "export", "in.json", "--to", "other")[1]
    python("-c", "import synth; synth.export('in.json', 'count', 'out', noun='GPUs')")
    assert (tmp_path / "out").read_text() == "8 GPUs at None"


@pytest.fixture
def swap(tmp_path):
    """An allgather in which two GPUs exchange their halves over 1 GB/s."""
    (path := tmp_path / "pair.yaml").write_text("gpus: [a, b]\nlinks: [{from: a, to: b, bandwidth: 1 GB/s}]")
    program = synth.Program(path, "allgather")
    for rank in 0, 1:
        program.chunk(rank, 0, block=rank).copy(1 - rank)
    return program.schedule()


def test_a_table_goes_to_a_stream(swap):
    exported = synth.export(swap, "table", stream := io.BytesIO())
    assert (exported.files, exported.warnings) == ([], [])
    assert sorted(json.loads(stream.getvalue())["sends"]) == [[0, 0, 1, 0, 0], [0, 1, 0, 1, 0]]


def test_a_trace_is_of_the_size(swap, tmp_path):
    (path,) = synth.export(swap, "trace", str(tmp_path / "trace.json"), size="2MB").files
    assert json.loads(path.read_text())["otherData"]["time_us"] == pytest.approx(1000)


def test_msccl_takes_its_options(swap, tmp_path):
    options = {"target": "msccl", "protocol": "LL", "instances": 2, "in_place": True, "max_size": "1KiB"}
    exported = synth.export(swap, "msccl", tmp_path / "swap.xml", fuse=False, **options)
    algo = ElementTree.parse(exported.files[0]).getroot()
    assert [algo.get(key) for key in ("proto", "nchannels", "inplace", "maxBytes")] == [
        "LL",
        "2",
        "1",
        "1025",
    ]
    assert exported.figures["files"][0]["chunks"] == int(algo.get("nchunksperloop")) == 4


def test_files_of_an_earlier_export_are_warned_of(tmp_path):
    first, *others = synth.export("dgx-a100-allreduce", "msccl", tmp_path).files
    again = synth.export("dgx-a100-allreduce", "msccl", tmp_path, max_size=1024)
    assert again.files == [first]
    assert others
    assert all(str(other) in " ".join(again.warnings) for other in others)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"to": "xml"}, "to: unknown format 'xml'; choose from table, msccl, trace"),
        ({"to": ["table"]}, "to: unknown format"),
        ({"to": "table"}, "choose one with `size`"),
        ({"to": "table", "size": 1, "fuse": False}, "fuse: table has no such option"),
        ({"channels": 2}, "channels: msccl has no such option; it has target, "),
        ({}, "name a folder with `output`"),
        ({"size": 0}, "size: a size must be at least 1 byte"),
        ({"max_size": "big"}, "max_size: 'big' is not a size"),
        ({"instances": "2"}, "'2' instances"),
        ({"in_place": "yes"}, "in_place: 'yes'"),
        ({"target": None}, "unknown MSCCL target"),
        ({"output": None}, "output: a NoneType"),
        ({"output": io.StringIO()}, "output: a StringIO"),
        ({"schedules": 3}, "is not a schedule"),
    ],
)
def test_export_refuses(arguments, words):
    stream = io.BytesIO()
    with pytest.raises(synth.InputError, match=words):
        synth.export(**{"schedules": "dgx-a100-allreduce", "to": "msccl", "output": stream} | arguments)
    assert not stream.getvalue()


def test_export_keeps_its_input(swap, tmp_path):
    synth.save_schedule(swap, path := tmp_path / "swap.json")
    with pytest.raises(synth.InputError, match="overwritten"):
        synth.export(path, "table", path)
    assert synth.load_schedule(path).collective.ranks == 2


def test_an_import_is_a_schedule_like_any_other(tmp_path):
    (tmp_path / "ring.xml").write_text(ring_allreduce(4))
    links = [{"from": f"g{a}", "to": f"g{(a + 1) % 4}", "bandwidth": "1 GB/s"} for a in range(4)]
    (tmp_path / "ring.json").write_text(json.dumps({"gpus": "g0..3", "links": links}))
    imported = synth.import_msccl(tmp_path / "ring.xml", tmp_path / "ring.json", size="4MB")
    synth.save_schedule(imported, tmp_path / "saved.json")
    six_steps_of_one_megabyte = 6e-3
    assert synth.cost(synth.load_schedule(tmp_path / "saved.json"), 4e6) == pytest.approx(
        six_steps_of_one_megabyte
    )


def test_an_import_is_sliced_for_its_size(tmp_path):
    synth.export("dgx1-allgather", "msccl", path := tmp_path / "deep.xml", size="1GiB")
    small, large = (synth.import_msccl(path, "dgx1", size=size) for size in (1024, None))
    assert large.settings["size"] == 2**30
    assert small.pick(0).slices == 1 < large.pick(0).slices


@pytest.mark.parametrize(
    ("text", "arguments", "error", "words"),
    [
        (PAIR, {"topology": "dgx1"}, synth.InputError, "is for 2 GPUs, .* `gpus`"),
        (PAIR, {"size": 0}, synth.InputError, "size: a size must be"),
        (PAIR, {"root": 1}, synth.InputError, "has no root"),
        (PAIR, {"path": None}, synth.InputError, "path: a NoneType"),
        (exchange(3), {}, synth.InvalidScheduleError, "x.xml: GPU 0, thread block 0, step 2: deadlock"),
    ],
    ids=["ranks", "size", "root", "path", "deadlock"],
)
def test_import_refuses(swap, tmp_path, text, arguments, error, words):
    (path := tmp_path / "x.xml").write_text(text)
    with pytest.raises(error, match=words):
        synth.import_msccl(**{"path": path, "topology": swap.topology} | arguments)
