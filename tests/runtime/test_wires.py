"""Narrow wires on the host: their rounding, their error, and what the solver makes of them."""

import io

import ml_dtypes
import numpy as np
import pytest

import synth
from synth.bench.modelled import modelled_run
from synth.errors import InputError, InvalidScheduleError
from synth.runtime import Communicator, run_threads
from synth.runtime.buffers import DTYPES
from synth.runtime.lowering.compute import Compute
from synth.runtime.lowering.plan import make_plan
from synth.runtime.lowering.wires import Narrowing
from synth.schedule.dataflow import Dataflow
from synth.schedule.sets import ScheduleSet
from synth.schedule.wire import WIRES
from tests.runtime.computing import narrow, narrow_sum, wide_ranging
from tests.runtime.schedules import chain, one_shot, random_schedule, two_shot

FLOAT32 = DTYPES["float32"]


def sums(schedule, inputs, op="sum"):
    def work(group):
        name = schedule.collective.name
        return narrow_sum(Communicator(schedule, group), name, inputs, op, in_place=group.rank % 2)

    return run_threads(len(inputs), work)


def as_bfloat16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def test_what_is_sent_is_rounded_and_what_is_summed_is_float32():
    inputs = np.random.default_rng(0).normal(size=(3, 1000)).astype(FLOAT32)
    exact, rounded = (inputs[0] + inputs[1]) + inputs[2], as_bfloat16(inputs)
    for schedule, expected in [
        (narrow(one_shot(3), "bfloat16"), (rounded[0] + rounded[1]) + rounded[2]),
        (narrow(two_shot(3), "bfloat16", since=1), as_bfloat16(exact)),
        (narrow(two_shot(3), "bfloat16", since=2), exact),
    ]:
        assert all((result == expected).all() for result in sums(schedule, inputs))


def test_float8_has_a_scale_for_each_128_floats():
    values = np.zeros(258, FLOAT32)
    values[[0, 1, 2, 3, 128, 129, 256, 257]] = 448, 17, 2**-9, 2**-11, 449 * 2**20, 2**10, np.inf, 1
    with np.errstate(invalid="ignore"):
        found = Narrowing("float8", 132).rounded(values)
    assert found[[0, 1, 2, 3, 128, 129]].tolist() == [448, 16, 2**-9, 0, 448 * 2**20, 0]
    assert np.isnan(found[256:]).all()


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("seed", range(4))
def test_all_ranks_get_the_same_bits_within_the_stated_error(wire, seed):
    name, op, kind = ["allreduce", "reducescatter"][seed // 3], ["sum", "avg"][seed % 2], WIRES[wire]
    schedule = random_schedule(name, 4, seed, rotating=seed % 2)
    schedule = narrow(
        schedule, wire, np.random.default_rng(seed).integers(0, schedule.depth, len(schedule.block))
    )
    inputs = wide_ranging(4, 4 * 1024, DTYPES[kind.data])
    results = sums(schedule, inputs, op)
    found = results[0] if name == "allreduce" else np.concatenate(results)
    assert name != "allreduce" or len({each.tobytes() for each in results}) == 1

    wide = inputs.astype(float) / (4 if op == "avg" else 1)
    groups = np.abs(wide).reshape(4, -1, 512 // inputs.itemsize)
    floor = groups.max(axis=2, keepdims=True) * 2**-12 * (kind.format == "float8")
    unit = {"bfloat16": 2**-8, "float8": 2**-4}[kind.format] + ml_dtypes.finfo(inputs.dtype).eps.astype(float)
    error = np.abs(found.astype(float) - wide.sum(axis=0))
    assert (error <= ((1 + unit) ** 4 - 1) * (groups + floor).sum(axis=0).ravel() + 2**-122).all()
    assert (error > unit / 8 * np.abs(wide.sum(axis=0))).any(), "something must have been rounded"


@pytest.mark.parametrize(("dtype", "op"), [("float64", "sum"), ("int32", "sum"), ("float32", "max")])
def test_other_types_and_operators_travel_as_they_are(dtype, op):
    inputs = np.random.default_rng(0).integers(1 << 20, size=(3, 300)).astype(dtype)
    assert (sums(narrow(two_shot(3), "float8"), inputs, op)[0] == getattr(inputs, op)(axis=0)).all()


@pytest.mark.parametrize("wire", WIRES)
def test_the_model_counts_the_bytes_that_the_plan_sends(wire):
    exact, dtype = two_shot(4), DTYPES[WIRES[wire].data]
    schedule = narrow(exact, wire, since=1)
    compute, size = Compute(Narrowing.of(schedule.wire, dtype, "sum")), 1 << 20
    plan = make_plan(Dataflow.of(schedule, 0), 0, size // dtype.itemsize, dtype.itemsize, False, compute)
    sent = sum(message.length for step in plan.steps for message in step.sends) * dtype.itemsize
    loaded, plain = (synth.cost(each, size) - synth.cost(each, 0) for each in (schedule, exact))
    assert sent / (1.5 * size) == pytest.approx(loaded / plain)
    assert sent < 1.2 * size


def test_the_solver_rounds_only_where_it_gains(tmp_path):
    topology = synth.load_topology("dgx-h100", nodes=2, gpus="0,1,8,9")
    exact, solved = (
        synth.solve(topology, "allreduce", (1 << 10, 1 << 28), time_limit=0.5, jobs=1, wire=wire)
        for wire in (None, "bfloat16")
    )
    synth.save_schedule(solved, tmp_path / "narrow.json")
    loaded = synth.load_schedule(tmp_path / "narrow.json")
    assert loaded.pick(1 << 10).wire is None
    assert 1.85 < synth.cost(exact, 1 << 28) / synth.cost(loaded, 1 << 28) < 2.05
    assert all(each.bound <= each.time * (1 + 1e-9) for each in loaded.predictions)
    large = loaded.pick(1 << 28).expanded()
    crosses = large.sends.src // 2 != large.sends.dst // 2
    assert (large.sent_ratio[crosses] == 0.5).all()
    assert (large.sent_ratio[~crosses] == 1).any(), "the first sums within a machine need no rounding"


@pytest.mark.parametrize(
    ("collective", "options", "complaint"),
    [
        ("allgather", {"wire": "float8"}, "convert its data"),
        ("allreduce", {"wire": "fp8"}, "Choose from bfloat16, float8"),
        ("allreduce", {"wire": "float8", "invariant": True}, "neither `invariant`"),
    ],
)
def test_a_wire_that_cannot_serve_is_refused(collective, options, complaint):
    with pytest.raises(InputError, match=complaint):
        synth.solve("dgx1", collective, **options)


@pytest.mark.parametrize(
    "schedules",
    [
        narrow(two_shot(3), "int4"),
        narrow(chain("broadcast", 3), "float8"),
        ScheduleSet((narrow(one_shot(3), "float8"),), invariant=True),
    ],
)
def test_the_verifier_refuses_a_wrong_wire(schedules):
    with pytest.raises(InvalidScheduleError, match="wire"):
        synth.verify(schedules)


@pytest.mark.parametrize("to", ["table", "msccl"])
def test_a_format_without_wires_says_so_and_models_all_bits(to):
    exact, narrowed = (
        synth.export(each, to, io.BytesIO(), size="64MiB")
        for each in (two_shot(4), narrow(two_shot(4), "float8"))
    )
    assert narrowed.figures == exact.figures
    assert narrowed.warnings == [f"the {to} format has no narrow wires, so the export sends all bits"]


def test_a_set_names_every_type_that_it_rounds():
    schedules = ScheduleSet((one_shot(3), narrow(one_shot(3), "bfloat16:float8")), (0, 1024))
    assert schedules.rounding == "Sums of float32 and bfloat16 are rounded to float8 from 1 KiB on."
    assert modelled_run(schedules).notes == [schedules.rounding]
    inputs = np.full((3, 256), 17, FLOAT32)
    assert (sums(schedules, inputs)[0] == 48).all()
