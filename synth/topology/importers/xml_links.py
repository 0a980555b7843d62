"""The NVLinks and xGMI links in NCCL's XML: those that it lists, or else those of the GPU's model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import NamedTuple

from synth.errors import InputError
from synth.topology.importers import nvlink
from synth.topology.importers.assumptions import Assumptions, NvlinkLayout, guess
from synth.topology.importers.hardware import (
    BY_ARCHITECTURE,
    DEVICES,
    MODULES,
    PcieLink,
)
from synth.topology.importers.inventory import cpus_above
from synth.topology.importers.xml_pci import PciNode
from synth.topology.importers.xml_tree import Element
from synth.topology.kinds import MODELS, GpuModel
from synth.units import format_bandwidth
from synth.words import listed

_CPU_CLASS, _COMPUTE_GPU_CLASS = 0x068001, 0x030200
_LAYOUTS = "nvlink=LAYOUT (switched, direct, pairs, cube-mesh or none)"
_IN_WORDS = {
    "switched": "an NVSwitch",
    "direct": "direct links between all GPUs",
    "pairs": "bridges between neighbouring GPUs",
    "cube-mesh": "the cube-mesh of a DGX-1, whose GPU order may differ from yours",
    "none": "PCIe alone",
}


class Known(NamedTuple):
    """What the text around the elements tells."""

    model: GpuModel | None = None
    is_named: bool = False
    socket_bandwidth: float = 0.0  # NCCL's figure
    nic_kinds: Mapping[str, str] = {}
    has_all_links: bool = False


def stated_model(source: str, gpus: list[PciNode], assume: Assumptions) -> GpuModel | None:
    def model_of(node: PciNode) -> GpuModel | None:
        if model := DEVICES.get(node.element.number("device") or 0):
            return model
        if node.gpu and (target := node.gpu.text("gcn")):  # RCCL's sm counts compute units
            return BY_ARCHITECTURE.get(target.removeprefix("gfx").partition(":")[0])
        return BY_ARCHITECTURE.get(node.gpu.number("sm") or 0) if node.gpu else None

    linked = [node for node in gpus if _link_elements(node)]
    models = {model for node in linked or gpus if (model := model_of(node))}
    if linked and len({model.link_bandwidth for model in models}) > 1 and not assume.nvlink_rate:
        raise InputError(
            f"{source}: it has NVLinks on unlike GPUs ({listed(sorted(model.name for model in models))}); "
            "choose one rate with --assume gpu=MODEL, or write the machine in the flat form"
        )
    return max(models, key=lambda model: (model.links, model.name), default=None)


def _link_elements(node: PciNode) -> list[Element]:
    return list(node.gpu.all("nvlink", "xgmi")) if node.gpu else []


def _has_xgmi(gpus: list[PciNode]) -> bool:
    return any(link.tag == "xgmi" for gpu in gpus for link in _link_elements(gpu))


def _count(link: Element) -> int:
    if (count := link.number("count")) is None or not 0 <= count <= 1000:
        raise link.error('it needs the number of links, as in count="2"')
    return count


def wiring_of(
    source: str, gpus: list[PciNode], slot: PcieLink, assume: Assumptions, known: Known
) -> tuple[nvlink.LinkCounts, GpuModel | None]:
    layout, model, names = assume.nvlink, known.model, [gpu.device.name for gpu in gpus]
    if layout == "none":
        return nvlink.LinkCounts(), model
    wiring = nvlink.LinkCounts()
    with suppress(InputError) if layout else nullcontext():
        wiring = _stated_wiring(source, gpus, model, layout)
    if wiring.most_links() and layout not in ("pairs", "cube-mesh"):
        if not _has_xgmi(gpus):
            # A dump has only the job's GPUs, so direct links to others are missing from it.
            on_switches = nvlink.LinkCounts(switches=wiring.switches)
            nvlink.tell_of_links_down(source, names, on_switches, model if known.is_named else None)
            model = model or _guessed(source, nvlink.likely_model(wiring))
        return wiring, model
    if known.has_all_links and not layout:
        return wiring, model
    likely = model or MODELS[{3: "V100", 4: "A100"}.get(max(3, slot.generation), "H100")]
    layout = layout or _guess_layout(source, gpus, likely)
    if layout == "none":
        return nvlink.LinkCounts(), model
    if not known.is_named:
        _guessed(source, likely)
    return nvlink.from_layout(source, layout, names, likely), likely


def _guessed(source: str, model: GpuModel) -> GpuModel:
    text = (
        f"took the GPUs as {model.name}, with {model.links} links of {format_bandwidth(model.link_bandwidth)}"
    )
    guess(source, text, "gpu=MODEL (as in gpu=H800)")
    return model


def _stated_wiring(
    source: str, gpus: list[PciNode], model: GpuModel | None, layout: NvlinkLayout | None
) -> nvlink.LinkCounts:
    names = {gpu.busid: gpu.device.name for gpu in gpus}
    towards: Counter[tuple[str, str]] = Counter()
    switched: Counter[str] = Counter()
    hidden = False
    for gpu in gpus:
        for link in _link_elements(gpu):
            target, kind = link.text("target").lower(), link.number("tclass")
            to_gpu = link.tag == "xgmi" or (target in names if kind is None else kind >> 16 == 3)
            if to_gpu and target in names and target != gpu.busid:
                towards[gpu.device.name, names[target]] += _count(link)
            elif not to_gpu and kind != _CPU_CLASS:
                switched[gpu.device.name] += _count(link)
                hidden |= target.startswith("fffffff")
    counts = {}
    for (a, b), count in (+towards).items():
        if towards.get((b, a), count) != count:
            raise InputError(
                f"{source}: {a} has {count} links to {b}, which has {towards[b, a]} back; correct the counts"
            )
        counts[min(a, b), max(a, b)] = count
    if _has_xgmi(gpus):  # each names its peer, and there are no switches
        return nvlink.LinkCounts(counts)
    wiring = nvlink.from_pair_counts(source, counts, model, layout)
    if wiring.switches and not layout:
        guess(source, "its links between GPUs are more than a GPU has, so took them as an NVSwitch", _LAYOUTS)
    if not (switched := +switched) or layout == "direct":
        return wiring
    if hidden and not layout:
        guess(
            source, "the far end of its NVLinks is hidden; took it to be an NVSwitch, as NCCL does", _LAYOUTS
        )
    most = model.links if model and model.links else nvlink.MOST_LINKS_PER_GPU
    if (claimed := max(switched.values())) > most:
        text = f"a GPU lists {claimed} NVLinks to switches; took {most}, the most that it can have"
        guess(source, text, "gpu=MODEL")
    wiring.switches.append({gpu: min(count, most) for gpu, count in switched.items()})
    return wiring


def _guess_layout(source: str, gpus: list[PciNode], model: GpuModel) -> NvlinkLayout:
    """For a file without usable links. NCCL would ask the driver for them."""
    first, links = gpus[0], _link_elements(gpus[0])
    device = first.element.number("device")
    to_itself = any(link.text("target").lower() == first.busid for link in links)
    # Only dumps from before the A100 lack device IDs; newer files without them are written by hand.
    was_probed = first.gpu and (device not in MODULES if device else (first.gpu.number("sm") or 80) < 80)
    if len(gpus) == 1 or (not to_itself and (was_probed or any(map(_link_elements, gpus)))):
        return "none"
    could_be_module = model in MODULES.values() and first.element.number("class") == _COMPUTE_GPU_CLASS
    layout: NvlinkLayout = "none"
    if device in MODULES or (device in (None, 0, 0xFFFF) and could_be_module and len(gpus) in (8, 16)):
        layout = nvlink.usual_layout(model, len(gpus))
    elif to_itself and len(gpus) % 2 == 0:
        layout = "pairs"
    problem = "each NVLink names its own GPU as its target" if to_itself else "it lists no NVLinks"
    guess(source, f"{problem}; took {_IN_WORDS[layout]}", _LAYOUTS)
    return layout


def attach_coherently(gpu: PciNode, link_rate: float) -> None:
    """On POWER and Grace, NVLink or C2C takes the place of PCIe between a GPU and its CPU."""
    bandwidth = link_rate * sum(_count(k) for k in _link_elements(gpu) if k.number("tclass") == _CPU_CLASS)
    for c2c in gpu.gpu.all("c2c") if gpu.gpu else ():
        bandwidth += _count(c2c) * min(c2c.number("bw") or 0, 10**7) * 1e6
    if bandwidth > gpu.device.bandwidth:
        gpu.device.parent, gpu.device.bandwidth = cpus_above([gpu.device])[0], bandwidth
