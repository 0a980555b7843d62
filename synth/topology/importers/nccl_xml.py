"""A machine from the topology XML of NCCL or RCCL: a full dump, or a cloud vendor's PCI skeleton."""

from __future__ import annotations

from collections import Counter

from synth.errors import InputError
from synth.topology.flat import FlatTopology
from synth.topology.importers import nvlink
from synth.topology.importers.assumptions import Assumptions, Layout, guess, listed
from synth.topology.importers.host import cpus_above
from synth.topology.importers.inventory import Inventory
from synth.topology.importers.models import BY_AMD_TARGET, BY_COMPUTE_CAPABILITY, MODELS, MODULES, GpuModel
from synth.topology.importers.nccl_pci import Node, find_gpus, find_ports, read_nodes, set_link_rates
from synth.topology.importers.pcie import PcieLink
from synth.topology.importers.xml_tree import Element, parse_xml
from synth.units import format_bandwidth

_CPU_CLASS, _COMPUTE_GPU_CLASS = 0x068001, 0x030200
_SKYLAKE, _SAPPHIRE_RAPIDS, _EMERALD_RAPIDS = 0x55, 0x8F, 0xCF
_LAYOUTS = "nvlink=LAYOUT (switched, direct, pairs, cube-mesh or none)"
_IN_WORDS = {
    "switched": "an NVSwitch",
    "direct": "direct links between all GPUs",
    "pairs": "bridges between neighbouring GPUs",
    "cube-mesh": "the cube-mesh of a DGX-1, whose GPU order may differ from yours",
    "none": "PCIe alone",
}


def read_nccl_xml(source: str, text: str, assume: Assumptions) -> FlatTopology:
    system = _system(source, parse_xml(source, text))
    nodes = read_nodes(system)
    gpus, cpu = find_gpus(source, nodes, assume), nodes[0].element
    model = assume.gpu_model or _stated_model(source, gpus, assume)
    wiring, model = _wiring(source, gpus, cpu, model, assume)
    rate = nvlink.link_rate(source, wiring, model, assume)
    usual = PcieLink(model.pcie_generation if model else _generation(gpus, cpu))
    set_link_rates(source, nodes, gpus, usual, assume)
    ports = find_ports(source, nodes, gpus, assume)
    for gpu in gpus:
        _attach_coherently(gpu, rate or (model.link_bandwidth if model else 0))
    description = "A machine imported from NCCL's topology XML"
    devices, socket = [gpu.device for gpu in gpus], _socket_bandwidth(cpu, usual)
    return Inventory(source, description, devices, wiring.links(rate), ports, socket).flat(assume)


def _system(source: str, roots: list[Element]) -> Element:
    systems = [root for root in roots if root.tag == "system"]
    if not systems:
        found = f"<{roots[0].tag[:40]}>" if roots else "no element"
        raise InputError(
            f"{source}: this XML holds {found}, not NCCL's <system>; give the file that "
            "NCCL_TOPO_DUMP_FILE makes, or the output of `nvidia-smi topo -m`"
        )
    if systems[1:]:
        raise systems[1].error("a second topology starts here; keep one in a file")
    return systems[0]


def _stated_model(source: str, gpus: list[Node], assume: Assumptions) -> GpuModel | None:
    def model_of(node: Node) -> GpuModel | None:
        if module := MODULES.get(node.element.number("device") or 0):
            return module
        if node.gpu and (target := node.gpu.text("gcn")):  # RCCL's sm counts compute units
            return BY_AMD_TARGET.get(target.removeprefix("gfx").partition(":")[0])
        return BY_COMPUTE_CAPABILITY.get(node.gpu.number("sm") or 0) if node.gpu else None

    linked = [node for node in gpus if _link_elements(node)]
    models = {model for node in linked or gpus if (model := model_of(node))}
    if linked and len({model.link_bandwidth for model in models}) > 1 and not assume.nvlink_rate:
        raise InputError(
            f"{source}: it has NVLinks on unlike GPUs ({listed(sorted(model.name for model in models))}); "
            "choose one rate with --assume gpu=MODEL, or write the machine in the flat form"
        )
    return max(models, key=lambda model: (model.links, model.name), default=None)


def _link_elements(node: Node) -> list[Element]:
    return list(node.gpu.all("nvlink", "xgmi")) if node.gpu else []


def _count(link: Element) -> int:
    if (count := link.number("count")) is None or not 0 <= count <= 1000:
        raise link.error('it needs the number of links, as in count="2"')
    return count


def _wiring(
    source: str, gpus: list[Node], cpu: Element, model: GpuModel | None, assume: Assumptions
) -> tuple[nvlink.Wiring, GpuModel | None]:
    layout = assume.nvlink
    if layout == "none":
        return nvlink.Wiring(), model
    wiring = _stated_wiring(source, gpus, model, layout)
    if wiring.most_links() and layout not in ("pairs", "cube-mesh"):
        if not model and any(link.tag == "nvlink" for link in _link_elements(gpus[0])):
            model = _guessed(source, nvlink.likely_model(wiring))
        return wiring, model
    likely = model or MODELS[{3: "V100", 4: "A100"}.get(max(3, _generation(gpus, cpu)), "H100")]
    layout = layout or _guess_layout(source, gpus, likely)
    if layout == "none":
        return nvlink.Wiring(), model
    if not assume.gpu and gpus[0].element.number("device") not in MODULES:
        _guessed(source, likely)
    return nvlink.from_layout(source, layout, [gpu.device.name for gpu in gpus], likely), likely


def _guessed(source: str, model: GpuModel) -> GpuModel:
    text = (
        f"took the GPUs as {model.name}, with {model.links} links of {format_bandwidth(model.link_bandwidth)}"
    )
    guess(source, text, "gpu=MODEL (as in gpu=H800)")
    return model


def _stated_wiring(
    source: str, gpus: list[Node], model: GpuModel | None, layout: Layout | None
) -> nvlink.Wiring:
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


def _guess_layout(source: str, gpus: list[Node], model: GpuModel) -> Layout:
    """For a file without usable links. NCCL would ask the driver for them."""
    first, links = gpus[0], _link_elements(gpus[0])
    device = first.element.number("device")
    to_itself = any(link.text("target").lower() == first.busid for link in links)
    # Only dumps from before the A100 lack device IDs; newer files without them are written by hand.
    was_probed = first.gpu and (device not in MODULES if device else (first.gpu.number("sm") or 80) < 80)
    if len(gpus) == 1 or (not to_itself and (was_probed or any(map(_link_elements, gpus)))):
        return "none"
    could_be_module = model in MODULES.values() and first.element.number("class") == _COMPUTE_GPU_CLASS
    layout: Layout = "none"
    if device in MODULES or (device in (None, 0, 0xFFFF) and could_be_module and len(gpus) in (8, 16)):
        layout = nvlink.usual_layout(model, len(gpus))
    elif to_itself and len(gpus) % 2 == 0:
        layout = "pairs"
    problem = "each NVLink names its own GPU as its target" if to_itself else "it lists no NVLinks"
    guess(source, f"{problem}; took {_IN_WORDS[layout]}", _LAYOUTS)
    return layout


def _generation(gpus: list[Node], cpu: Element) -> int:
    """The PCIe generation of the machine. Skeletons overstate it, which an old CPU gives away."""
    if 0 < _intel_model(cpu) <= _SKYLAKE:
        return 3
    return max((link.generation for gpu in gpus if (link := gpu.stated_link)), default=4)


def _intel_model(cpu: Element) -> int:
    return (cpu.number("modelid") or 0) if cpu.text("vendor") == "GenuineIntel" else 0


def _socket_bandwidth(cpu: Element, slot: PcieLink) -> float:
    """NCCL's figure for this CPU."""
    if model := _intel_model(cpu):
        steps = (_EMERALD_RAPIDS, 40e9), (_SAPPHIRE_RAPIDS, 22e9), (_SKYLAKE, 10e9), (0, 6e9)
        return next((bandwidth for first, bandwidth in steps if model >= first), 6e9)
    if cpu.text("vendor") == "AuthenticAMD":
        return 16e9
    return {"ppc64": 32e9, "arm64": 6e9}.get(cpu.text("arch"), slot.usual_socket_bandwidth)


def _attach_coherently(gpu: Node, link_rate: float) -> None:
    """On POWER and Grace, NVLink or C2C takes the place of PCIe between a GPU and its CPU."""
    bandwidth = link_rate * sum(_count(k) for k in _link_elements(gpu) if k.number("tclass") == _CPU_CLASS)
    for c2c in gpu.gpu.all("c2c") if gpu.gpu else ():
        bandwidth += _count(c2c) * min(c2c.number("bw") or 0, 10**7) * 1e6
    if bandwidth > gpu.device.bandwidth:
        gpu.device.parent, gpu.device.bandwidth = cpus_above([gpu.device])[0], bandwidth
