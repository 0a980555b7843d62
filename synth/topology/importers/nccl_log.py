"""The machines in a log of NCCL_DEBUG=INFO with NCCL_DEBUG_SUBSYS=INIT,GRAPH, of NCCL or RCCL.

`messages` parts the log by thread, `systems` finds the trees that they print, and `LoggedSystem.machine`
turns one into a topology. A reader of rings and transports takes the same messages, and finds the devices
that they name in `LoggedSystem.names`. A tree is NCCL's view of its XML, so it is read as that XML would be.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from synth.arrays import bucketed
from synth.documents import MOST_NESTING
from synth.errors import InputError
from synth.topology.flat import FlatTopology
from synth.topology.importers import nccl_xml
from synth.topology.importers.assumptions import Assumptions, guess, tell
from synth.topology.importers.clues import named_model, nic_states
from synth.topology.importers.hardware import (
    C2C_BANDWIDTH,
    DEVICES,
    GENERATION_BY_GT_PER_S,
    PcieLink,
    could_be,
)
from synth.topology.importers.inventory import nvlink_domain
from synth.topology.importers.paste import plain
from synth.topology.importers.xml_links import Known
from synth.topology.importers.xml_tree import Element
from synth.topology.kinds import MODELS, GpuModel
from synth.words import listed

FORMAT, DESCRIBES = "NCCL's INFO log", "machine"

_PREFIX = re.compile(r"(?:(?<![\w.-])([\w.-]{1,200}):(\d+):(\d+) \[\d+\] +)?NCCL INFO ?")
_START = re.compile(r"=== System : max")
_END = re.compile(r"\s*(?:={20,}|(?:GPU|NET)/[\w-]+ :)")
_NODE = r"([A-Z2]{3,4})/(?:([0-9a-fA-F]{1,4})-){0,2}([0-9a-fA-F]{1,16})(?: \(([^)]*)\))?"
_CPU = re.compile(rf"\s*(?=CPU/){_NODE}")
_LINK = re.compile(rf"\+ ([A-Z2]{{3,4}})\[ ?([0-9]{{1,5}}(?:\.[0-9]+)?)\] - {_NODE}")
_RANK = re.compile(
    r"\brank (\d{1,9}) n[rR]anks \d+ cudaDev (\d{1,4})(?: nvmlDev (\d{1,4}))? busId ([0-9a-f]+)\b"
)
_NIC_NAMES = re.compile(r"\[(\d{1,4})\]([\w.-]{1,60}):(\d+/)?")
_PLUGINS = {"Socket": "tcp", "AWS Libfabric": "efa"}
_ANY = "CPU PCI NIC GPU DEV"
_HOLDERS = {"PCI": "CPU PCI", "NET": "NIC"} | dict.fromkeys(["NVL", "XGMI"], "GPU DEV CPU")  # by link
_FREE = 5000.0  # NCCL's figure for a NIC on no bus and, in older versions, between AMD's CPUs
# What NCCL and RCCL have planned with for one link (src/graph/topo.h), and the models that this suggests.
_PLANNED: dict[str, dict[float, str]] = {
    "NVL": {
        20.6: "H800 H100 GH200",
        40.1: "B200 GB200",
        20: "V100 A100 H100",
        22: "V100 A100",
        21: "V100 A100",
        18: "P100",
        12: "RTX3090",
    },
    "XGMI": {36: "MI250", 48: "MI300X", 24: "MI100"},
}


class LoggedThread(NamedTuple):
    """Empty where a paste has lost the prefixes."""

    host: str
    process: str
    thread: str


class LoggedMessage(NamedTuple):
    line: int
    text: str  # after `NCCL INFO`, with its indentation


@dataclass(eq=False)
class LoggedNode:
    """A line of a tree: a node, and the link that leads to it from the one above, in NCCL's planned GB/s."""

    line: int
    link: str
    planned: float
    type: str
    system: int
    id: int  # the bus ID of a PCI device, the number of a CPU or of a NET
    detail: str  # a GPU's rank, a DEV's PCI IDs, or a NET's GUID, port and speed
    below: list[LoggedNode] = field(default_factory=list)

    def walk(self) -> Iterator[LoggedNode]:
        yield self
        for node in self.below:
            yield from node.walk()

    @property
    def is_gpu(self) -> bool:
        """Newer versions put a DEV in the GPU's place."""
        return self.link == "PCI" and self.type in ("GPU", "DEV")


@dataclass(frozen=True)
class LoggedSystem:
    """The tree of one communicator on one host, with what that host logs of its GPUs and NICs."""

    source: str
    host: str
    cpus: Sequence[LoggedNode]
    said: str  # all messages of the host
    others: Sequence[Sequence[LoggedNode]] = ()  # the CPUs of each other host in its NVLink domain

    @property
    def nodes(self) -> list[LoggedNode]:
        return [node for cpu in self.cpus for node in cpu.walk()]

    @property
    def gpus(self) -> list[LoggedNode]:
        return sorted((node for node in self.nodes if node.is_gpu), key=lambda node: node.id)

    @property
    def names(self) -> dict[tuple[str, int], str]:
        """The topology's names for ("GPU", bus ID) and ("NET", number)."""
        index = {int(bus, 16): int(nvml) for _, _, nvml, bus in _RANK.findall(self.said) if nvml}
        numbers = [index.get(gpu.id, -1) for gpu in self.gpus]
        if min(numbers, default=0) < 0 or len(set(numbers)) < len(numbers):
            numbers = list(range(len(numbers)))
        names = {("GPU", gpu.id): f"gpu{number}" for gpu, number in zip(self.gpus, numbers, strict=True)}
        lists = re.findall(r"NET/(IB|Socket) : Using(.*)", self.said)
        wanted = "Socket" if self.network == "tcp" else "IB"
        nics = {
            int(at): name for kind, one in lists if kind == wanted for at, name, _ in _NIC_NAMES.findall(one)
        }
        nets = {node.id: nics.get(node.id, "") for node in self.nodes if node.type == "NET"}
        is_unique = {name: list(nets.values()).count(name) == 1 for name in nets.values()}
        return names | {
            ("NET", at): name if name and is_unique[name] else f"net{at}" for at, name in nets.items()
        }

    @property
    def network(self) -> str:
        """The kind of link, where the plugin tells it."""
        if found := re.search(r"Selected [Pp]rovider is (efa|cxi)", self.said):
            return {"efa": "efa", "cxi": "slingshot"}[found[1]]
        return next((kind for name, kind in _PLUGINS.items() if f"Using network {name}" in self.said), "")

    def machine(self, assume: Assumptions, named: GpuModel | None = None) -> FlatTopology:
        devices = (
            int(gpu.detail[-12:-8], 16) for gpu in self.gpus if re.fullmatch("[0-9a-f]{16}", gpu.detail)
        )
        named = assume.gpu_model or named or next(filter(None, map(DEVICES.get, devices)), None)
        each, likely = self._link_figures(named)
        if likely and not named:
            guess(self.source, f"took the GPUs as {likely.name}, by the rate of their links", "gpu=MODEL")
        names = self.names
        system = Element(self.source, "system", {}, [self._element(cpu, each, names) for cpu in self.cpus])
        kinds = {name: state.kind for name, state in nic_states(self.said).items()}
        kinds |= {name: self.network for name in names.values() if self.network}
        between = [node.planned for node in self.nodes if node.link == "SYS" and 0 < node.planned < _FREE]
        known = Known(named or likely, bool(named), min(between, default=0) * 1e9, kinds, True)
        return nccl_xml.machine_from(self.source, "A machine imported from NCCL's log", system, assume, known)

    def could_be(self, model: GpuModel) -> bool:
        kinds = {node.link for node in self.nodes} & _PLANNED.keys()
        return all(could_be(model, "xgmi" if kind == "XGMI" else "nvlink", 1) for kind in kinds)

    def _link_figures(self, named: GpuModel | None) -> tuple[float, GpuModel | None]:
        """The planned GB/s of one NVLink or xGMI link, and a model that has as many of them."""
        links = [[node for node in gpu.below if node.link in _PLANNED] for gpu in self.gpus]
        if not (figures := {node.planned for own in links for node in own}):
            return 1.0, None
        most = max(sum(node.planned for node in own if node.type != "CPU") for own in links)
        kind = next(node.link for own in links for node in own)
        fitting = [
            (each, model)
            for each, names in _PLANNED[kind].items()
            if all(abs(figure - each * round(figure / each)) < 0.06 for figure in figures)
            for model in map(MODELS.__getitem__, names.split())
            if most / each < model.links + 0.5 or kind == "XGMI"
        ]
        if named:
            fitting = [(each, one) for each, one in fitting if one.link_bandwidth == named.link_bandwidth]
            return fitting[0][0] if fitting else 0.8e-9 * (named.link_bandwidth or 25e9), named
        slot, has_c2c = self.gpus[0].planned * 1e9, any(node.link == "C2C" for node in self.nodes)
        fitting.sort(
            key=lambda one: (
                PcieLink(one[1].pcie_generation).bandwidth < slot,
                has_c2c != (one[1].name in C2C_BANDWIDTH),
            )
        )
        return fitting[0] if fitting else (min(figures) or 1.0, MODELS["MI100" if kind == "XGMI" else "V100"])

    def _element(self, node: LoggedNode, each: float, names: Mapping[tuple[str, int], str]) -> Element:
        place = f"{self.source}, line {node.line}"

        def element(tag: str, children: Sequence[Element] = (), /, **attributes: object) -> Element:
            return Element(place, tag, {key: str(value) for key, value in attributes.items()}, list(children))

        def below(*links: str) -> list[Element]:
            return [
                self._element(one, each, names) for one in node.below if one.link in links and _counts(one)
            ]

        if not node.link:
            return element("cpu", below("PCI"), numaid=node.id)
        if node.link == "C2C":
            return element("c2c", count=1, bw=round(node.planned * 1000))
        if node.link == "NET":
            guid, port = [*["0", "0"], *node.detail.split("/")[:-1]][-2:]
            stated = re.search(r"/([0-9]{1,5}\.[0-9]+)$", node.detail)  # with more digits
            name, speed = names["NET", node.id], round(float(stated[1] if stated else node.planned) * 8000)
            gdr = self.network != "tcp" and f"RDMA Disabled for HCA {node.id} " not in self.said
            return element(
                "net", name=name, dev=node.id, speed=speed, guid=f"0x{guid}", port=port, gdr=int(gdr)
            )
        if node.link != "PCI":
            tclass = {"CPU": "0x068001", "NVS": "0x068000"}.get(node.type, "0x030200")
            tag = "xgmi" if node.link == "XGMI" else "nvlink"
            return element(
                tag, target=_busid(node.id), count=max(1, round(node.planned / each)), tclass=tclass
            )
        inside = below("PCI")
        if node.is_gpu:
            logged = [rank for rank, _, _, bus in _RANK.findall(self.said) if int(bus, 16) == node.id]
            rank = node.detail if node.type == "GPU" and node.detail.isdigit() else "".join(logged[:1])
            dev = names["GPU", node.id].removeprefix("gpu")
            inside = [element("gpu", below("NVL", "XGMI", "C2C"), dev=dev, rank=rank)]
        elif node.type == "NIC":
            inside = [element("nic", below("NET"))]
            if node.planned == _FREE:
                return inside[0]
        is_bridge = {"class": "0x060400"} if node.type == "PCI" else {}
        return element("pci", inside, busid=_busid(node.id), **is_bridge, **_slot(node.planned))


def recognises(text: str) -> bool:
    return bool(re.search(rf"{_START.pattern}|\+ PCI\[ ?[0-9.]+\] - (?:GPU|DEV)/", plain(text)))


def read(source: str, text: str, assume: Assumptions) -> FlatTopology:
    """The tree with the most GPUs and NICs. A job's smaller communicators show only a part of the machine."""
    text = plain(text)
    found = systems(source, text)

    def size(system: LoggedSystem) -> tuple[int, int]:
        return len(system.gpus) * (1 + len(system.others)), sum(node.type == "NET" for node in system.nodes)

    def shape(system: LoggedSystem) -> list[tuple[str, float]]:
        return sorted((node.type, node.planned) for node in system.nodes)

    by_host = [max(own, key=size) for own in bucketed(found, lambda system: system.host).values()]
    chosen = max(by_host, key=size)
    named = None if assume.gpu else named_model(source, text, chosen.could_be)
    if chosen.others:
        domain = sorted([chosen.cpus, *chosen.others], key=lambda cpus: cpus[0].system)
        if (outside := len(by_host) - len(domain)) > 0:
            tell(source, f"left out {outside} hosts of other NVLink domains; join those in a template")
        return nvlink_domain(
            source, [replace(chosen, cpus=cpus).machine(assume, named) for cpus in domain], assume
        )
    if unlike := [system.host for system in by_host if shape(system) != shape(chosen)]:
        problem = f"the topology of {listed(unlike, 3)} differs from that of {chosen.host}, which was taken"
        tell(source, f"{problem}; to see another, give only the lines of its host")
    elif (count := len(by_host)) > 1:
        tell(source, f"took one machine of the {count} in the log; repeat it with --nodes {count}")
    return chosen.machine(assume, named)


def messages(text: str) -> dict[LoggedThread, list[LoggedMessage]]:
    """Threads write to one stream, so their lines interleave, and now and then share a line."""
    threads: dict[LoggedThread, list[LoggedMessage]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        bare, *parts = _PREFIX.split(line)
        for host, process, thread, said in zip(*[iter(parts or ["", "", "", bare])] * 4, strict=True):
            threads.setdefault(LoggedThread(host or "", process or "", thread or ""), []).append(
                LoggedMessage(number, said)
            )
    return threads


def systems(source: str, text: str) -> list[LoggedSystem]:
    """Every tree that is whole. Without any, an error says why."""
    threads = messages(text)
    hosts = bucketed(threads, lambda thread: thread.host)
    said = {
        host: "\n".join(one.text for thread in own for one in threads[thread]) for host, own in hosts.items()
    }
    found, faults = [], []
    for thread, own in threads.items():
        starts = [at for at, message in enumerate(own) if _START.search(message.text)]
        for start, stop in zip(starts, [*starts[1:], len(own)], strict=False):
            try:
                cpus, *others = _tree(source, own[start:stop])
                found.append(LoggedSystem(source, thread.host, cpus, said[thread.host], others))
            except InputError as fault:
                faults.append(fault)
    if not found:
        problem = "it is truncated: the topology lacks its first line, `=== System`; copy all of the log"
        raise faults[0] if faults else InputError(f"{source}: {problem}")
    return found


def _tree(source: str, printed: Sequence[LoggedMessage]) -> list[list[LoggedNode]]:
    """The CPUs of each host, first of one with NICs. A line's indentation shows what it is under."""
    lines = list(_lines(source, printed))
    is_indented = len({column for column, node in lines if node.link}) > 1
    if not is_indented and any(node.link == node.type == "PCI" for _, node in lines):
        problem = "the topology has lost its indentation, which shows what is under each PCIe switch"
        raise InputError(f"{source}, line {printed[0].line}: {problem}; give the log's file")
    cpus: list[LoggedNode] = []
    above: list[tuple[int, LoggedNode]] = []
    for column, node in lines:
        if not node.link:
            cpus.append(node)
            above = [(-1, node)]
            continue
        if not is_indented:  # a web page has swallowed it, but without switches there are only two levels
            column = node.link not in ("PCI", "SYS")
        above = [one for one in above if one[0] < column]
        if not 0 < len(above) < MOST_NESTING or above[-1][1].type not in _HOLDERS.get(node.link, _ANY):
            raise InputError(
                f"{source}, line {node.line}: a line is missing above this one; give the log's file"
            )
        above[-1][1].below.append(node)
        above += [(column, node)] * (node.link == "PCI")
    with_gpus = {cpu.system for cpu in cpus if any(node.is_gpu for node in cpu.walk())}
    if not with_gpus:
        raise InputError(f"{source}, line {printed[0].line}: the topology has no GPU; copy all of the log")
    hosts = bucketed((cpu for cpu in cpus if cpu.system in with_gpus), lambda cpu: cpu.system).values()
    return sorted(hosts, key=lambda own: not any(node.type == "NET" for cpu in own for node in cpu.walk()))


def _lines(source: str, printed: Sequence[LoggedMessage]) -> Iterator[tuple[int, LoggedNode]]:
    """The nodes, each with its column."""
    for line, said in printed[1:]:
        text = said.lstrip("> ")
        if _END.match(text):
            return
        if link := _LINK.search(said.expandtabs()):
            yield link.start(), _node(line, link[1], float(link[2]), link.groups()[2:])
        elif cpu := _CPU.match(text):
            yield 0, _node(line, "", 0.0, cpu.groups())
        elif text.startswith(("+ ", "...")):
            problem = "this line of the topology is truncated or wrapped; give the log's file"
            raise InputError(f"{source}, line {line}: {problem}")
    problem = "the topology is truncated after this line; copy all of it"
    raise InputError(f"{source}, line {printed[-1].line}: {problem}")


def _node(line: int, link: str, planned: float, groups: Sequence[str]) -> LoggedNode:
    kind, system, number, detail = groups
    return LoggedNode(line, link, planned, kind, int(system or "0", 16), int(number, 16), detail or "")


def _counts(node: LoggedNode) -> bool:
    """A NIC is listed again for other plugins, such as GIN, and a C2C link again under its CPU."""
    return {"NET": node.type == "NET", "C2C": node.type not in ("GPU", "DEV")}.get(node.link, True)


def _busid(number: int) -> str:
    return f"{number >> 20:04x}:{number >> 12 & 0xFF:02x}:{number >> 4 & 0xFF:02x}.{number & 0xF:x}"


def _slot(planned: float) -> dict[str, object]:
    """The PCIe link that NCCL rates so. Gen4 x16 and Gen5 x8 look the same, and are as fast."""
    slots = [(width, speed) for width in (16, 8, 4, 2, 1) for speed in GENERATION_BY_GT_PER_S]
    width, speed = min(
        slots, key=lambda one: abs(one[0] * 0.09375 * 2 ** GENERATION_BY_GT_PER_S[one[1]] - planned)
    )
    return {"link_speed": f"{speed} GT/s", "link_width": width}
