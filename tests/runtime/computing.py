"""Checks of epilogues and narrow wires for one rank of any backend, against plain NumPy in float64."""

import zlib
from dataclasses import replace

import ml_dtypes
import numpy as np

from synth.runtime import Communicator, Epilogue, Shard, add_rms_norm, run_threads
from synth.schedule.wire import Wire


def narrow(schedule, name, since=0):
    return replace(schedule, wire=Wire(name, np.broadcast_to(since, len(schedule.block))))


def fetched(communicator, *arrays):
    communicator.synchronize()
    return [communicator.backend.download(array) for array in arrays]


def everyones(communicator, value):
    return communicator.group.exchange(value, "compare its result", 60)


def mask_of(ranges, shape):
    mask = np.zeros(shape, bool)
    for start, end in ranges:
        mask.ravel()[start:end] = True
    return mask


def check_rms_norm(communicator, shape, dtype, *, in_place=False, upload=None):
    """Two layers on one residual, whose rows only their owners keep current."""
    random, ranks, backend = np.random.default_rng(0), communicator.ranks, communicator.backend
    layers = random.integers(-8, 8, (2, ranks, *shape)).astype(dtype)
    start, weight = (
        random.integers(-8, 8, shape).astype(dtype),
        random.normal(1, 0.2, shape[-1]).astype(dtype),
    )
    residual, results = backend.upload(start), []
    epilogue = add_rms_norm(residual, backend.upload(weight), eps=0.5)
    for inputs in layers:
        send = (upload or backend.upload)(inputs[communicator.rank])
        recv = send if in_place else (upload or backend.upload)(np.zeros(shape, dtype))
        communicator.allreduce(send, recv, epilogue=epilogue)
        results.append(fetched(communicator, recv)[0].copy())
    digests = everyones(communicator, zlib.crc32(results[-1].tobytes()))

    states = start + layers.astype(float).sum(axis=1).cumsum(axis=0)
    expected = states / np.sqrt((states**2).mean(axis=-1, keepdims=True) + 0.5) * weight.astype(float)
    np.testing.assert_allclose(np.array(results, float), expected, max(ml_dtypes.finfo(dtype).eps, 1e-6))
    mine = mask_of(communicator.owned(send, epilogue), shape)
    assert (fetched(communicator, residual)[0] == np.where(mine, states[-1], start)).all()
    assert len(set(digests)) == 1
    return results[-1]


def _momentum(total, before, velocity, bias, rate):
    velocity[...] = 0.5 * velocity + np.where(total > 0, total, (np.abs(total) ** 2) ** 0.5 + bias)
    return np.maximum(before - rate * velocity, -20)


def check_elementwise(communicator, shape, dtype, *, upload=None):
    """A user's epilogue that keeps a shard of state and reads the output, with a bias per column or none."""
    random, backend = np.random.default_rng(1), communicator.backend
    steps = random.integers(-4, 4, (2, communicator.ranks, *shape)).astype(dtype)
    bias = random.integers(0, 4, shape[-1]).astype(dtype) if len(shape) > 1 else 2
    values = (upload or backend.upload)(np.ones(shape, dtype))
    given = {"bias": backend.upload(bias) if len(shape) > 1 else bias, "before": values}
    sketch = Epilogue(_momentum, **given, velocity=Shard(backend.upload(np.zeros(0, np.float32))), rate=0)
    mine = mask_of(communicator.owned(values, sketch), shape)
    velocity = backend.upload(np.zeros(mine.sum(), np.float32))
    expected, speed = np.ones(shape), np.zeros(shape)
    send = (upload or backend.upload)(np.zeros(shape, dtype))
    for rate, inputs in enumerate(steps, 1):
        send[...] = backend.upload(inputs[communicator.rank])
        communicator.allreduce(
            send, values, epilogue=Epilogue(_momentum, **given, velocity=Shard(velocity), rate=rate)
        )
        communicator.synchronize()
        expected = _momentum(inputs.astype(float).sum(axis=0), expected, speed, np.asarray(bias, float), rate)
    found, kept = fetched(communicator, values, velocity)
    assert (found == expected).all()
    assert (kept == speed[mine]).all()


def wide_ranging(ranks, count, dtype):
    """Groups of all magnitudes, one of zeros, and values far below their group's largest."""
    random = np.random.default_rng(2)
    scale = np.repeat(2.0 ** random.integers(-140, 110, count // 300 + 1), 300)[:count]
    values = random.normal(size=(ranks, count)) * 2.0 ** random.integers(-20, 1, (ranks, count)) * scale
    values[:, 512:768] = 0
    return values.astype(dtype)


def narrow_sum(communicator, name, inputs, op="sum", *, in_place=False):
    backend, rank, ranks = communicator.backend, communicator.rank, communicator.ranks
    send = backend.upload(inputs[rank])
    length = len(send) // ranks if name == "reducescatter" else len(send)
    own = send[rank * length :][:length] if name == "reducescatter" else send
    recv = own if in_place else backend.upload(np.zeros(length, inputs.dtype))
    communicator.run(name, send, recv, op=op)
    return fetched(communicator, recv)[0].copy()


def check_against_the_host(communicator, schedule, count, dtype, op="sum", *, in_place=False):
    """A GPU rounds exactly as the numpy backend does."""
    name, ranks = schedule.collective.name, communicator.ranks
    inputs = wide_ranging(ranks, count * schedule.collective.size_in_units, dtype)
    found = narrow_sum(communicator, name, inputs, op, in_place=in_place)
    expected = run_threads(ranks, lambda group: narrow_sum(Communicator(schedule, group), name, inputs, op))
    assert found.tobytes() == expected[communicator.rank].tobytes()
