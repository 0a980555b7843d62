"""A machine from the bandwidths between its GPUs, as p2pBandwidthLatencyTest and nvbandwidth measure them.

They copy between one pair at a time, which shows how fast a route is but not which routes share a link.
"""

from __future__ import annotations

import re
from itertools import combinations
from typing import NamedTuple, TypeAlias

from synth.errors import InputError
from synth.topology.flat import FlatTopology
from synth.topology.importers import nvlink
from synth.topology.importers.assumptions import Assumptions, tell
from synth.topology.importers.clues import named_model
from synth.topology.importers.hardware import PcieLink
from synth.topology.importers.inventory import Inventory, PciDevice
from synth.topology.importers.paste import PairTable, plain, tables
from synth.topology.kinds import MODELS, GpuModel
from synth.topology.routes import NEARLY_WIDEST
from synth.words import listed

FORMAT, DESCRIBES = "the output of p2pBandwidthLatencyTest or nvbandwidth", "machine"

DESCRIPTION = "A machine imported from measured bandwidths"

Rates: TypeAlias = dict[tuple[int, int], float]

_CELL = r"[0-9]{1,6}(?:\.[0-9]*)?|N/A"
_BETWEEN_GPUS = r"memcpy \w+ GPU\(row\) {} GPU\(column\) {}bandwidth"
# The best first, each with the number of directions that its figures add up.
_TITLES = {
    r"Unidirectional P2P=Enabled Bandwidth(?! \(P2P Reads)": 1,
    _BETWEEN_GPUS.format("(?:<-|->)", ""): 1,
    r"Unidirectional P2P(?:=Enabled| Write| Read)s? Bandwidth": 1,
    r"Bidirectional P2P=Enabled Bandwidth": 2,
    _BETWEEN_GPUS.format("<->", "Total "): 2,
    _BETWEEN_GPUS.format("<->", r"(?:(?:Read|Write)\d )?"): 1,
}
_WITHOUT_PEER_ACCESS = "directional P2P=Disabled Bandwidth"
_BUS_IDS = (
    r"Device: (?P<gpu>\d{1,4}), .{1,80}pciBusID: (?P<bus>\w{1,2}), .{1,30}pciDomainID: ?(?P<domain>\w{1,8})",
    r"Device (?P<gpu>\d{1,4}): .{1,80}\((?P<domain>\w{8}):(?P<bus>\w\w):\w\w\)",
)
_BUNDLES = 1, 2, 3, 4, 6, 8, 12, 18  # the numbers of NVLinks that join two GPUs


class MeasuredPairs(NamedTuple):
    gpus: list[int]
    rates: Rates  # bytes per second for a < b, in the slower direction; pairs that were waived have none
    lopsided: list[tuple[int, int]]  # the pairs that are far faster the other way


def recognises(text: str) -> bool:
    text = plain(text).lower()
    return any(re.search(title.lower(), text) for title in [*_TITLES, _WITHOUT_PEER_ACCESS])


def measurement(source: str, text: str) -> MeasuredPairs:
    """Figures that differ only by noise become equal, which keeps a symmetric machine symmetric."""
    for title, directions in _TITLES.items():
        if table := next(tables(source, text, title, _CELL), None):
            return _measurement(table, directions)
    raise InputError(
        f"{source}: it has bandwidths only for P2P=Disabled, so it is truncated; copy those for P2P=Enabled"
    )


def bus_order(text: str) -> dict[int, int]:
    """From CUDA's numbers, which put the fastest GPU first, to those of nvidia-smi, where the text tells."""
    found = (one for pattern in _BUS_IDS for one in re.finditer(pattern, text))
    places = {int(one["gpu"]): (one["domain"].zfill(8), one["bus"].zfill(2)) for one in found}
    return dict(zip(sorted(places, key=places.__getitem__), sorted(places), strict=True))


def read(source: str, text: str, assume: Assumptions) -> FlatTopology:
    text = plain(text)
    numbers, rates, _ = measurement(source, text)
    fastest = max(rates.values(), default=0)
    named = assume.gpu_model or named_model(source, text, lambda one: fastest <= _widest(one))
    slot = assume.pcie_link or PcieLink(named.pcie_generation if named else 5)
    linked = {} if assume.nvlink == "none" else _over_nvlink(rates, slot, named)
    likely = named or MODELS["B200"] if max(linked.values(), default=0) > 450e9 else named
    each = assume.nvlink_rate or (likely.link_bandwidth if likely else 0) or 25e9
    counts = {
        (f"gpu{a}", f"gpu{b}"): next((count for count in _BUNDLES if count * each >= rate), _BUNDLES[-1])
        for (a, b), rate in linked.items()
    }
    over_pcie = {pair: rate for pair, rate in rates.items() if pair not in linked}
    gpus = _tree(numbers, {} if assume.pcie_link else over_pcie, slot)
    wiring, model = nvlink.of_matrix(source, [gpu.name for gpu in gpus], counts, likely, assume, exact=False)
    if len(numbers) > 2:
        text = "bandwidths of single pairs do not show which links are shared; took those of equal rate to be"
        tell(source, f"{text}. Add the output of `nvidia-smi topo -m` to the file")
    if waived := [f"gpu{a}-gpu{b}" for a, b in combinations(sorted(numbers), 2) if (a, b) not in rates]:
        tell(source, f"it has no figure for {listed(waived, 3)}; took PCIe. Add `nvidia-smi topo -m`")
    links = wiring.links(nvlink.link_rate(source, wiring, model, assume), model)

    inventory = Inventory(source, DESCRIPTION, gpus, links, [], slot.usual_socket_bandwidth, model)
    return inventory.flat(assume, is_named=bool(named))


def _widest(model: GpuModel) -> float:
    return max(model.links * model.link_bandwidth, PcieLink(model.pcie_generation).bandwidth)


def _measurement(table: PairTable, directions: int) -> MeasuredPairs:
    given = {pair: float(cell) * 1e9 / directions for pair, cell in table.cells.items() if cell != "N/A"}
    rates, lopsided = {}, []
    for a, b in combinations(sorted(table.gpus), 2):
        if both := [rate for pair in ((a, b), (b, a)) if (rate := given.get(pair))]:
            rates[a, b] = min(both)
            lopsided += [(a, b)] * (2 * min(both) < max(both))
    level, levels = float("inf"), {}
    for rate in sorted(set(rates.values()), reverse=True):
        levels[rate] = level = level if rate >= NEARLY_WIDEST * level else rate
    return MeasuredPairs(table.gpus, {pair: levels[rate] for pair, rate in rates.items()}, lopsided)


def _over_nvlink(rates: Rates, slot: PcieLink, model: GpuModel | None) -> Rates:
    """The pairs that are too fast for PCIe, or that form a mesh as no tree of switches can."""
    if model and not model.links:
        return {}
    for level in sorted(set(rates.values())):
        fast = {pair: rate for pair, rate in rates.items() if rate >= level}
        reach = {gpu: {one for pair in fast if gpu in pair for one in pair} for pair in fast for gpu in pair}
        is_mesh = level > 1.5 * min(rates.values()) and any(reach[a] != reach[b] for a, b in fast)
        if level > slot.bandwidth or is_mesh:
            return fast
    return {}


def _tree(numbers: list[int], rates: Rates, slot: PcieLink) -> list[PciDevice]:
    """GPUs meet under a switch at the rate of their pair, and its uplink has the next rate down."""
    gpus = {gpu: PciDevice(f"gpu{gpu}") for gpu in numbers}
    top = dict(gpus)
    for (a, b), rate in sorted(rates.items(), key=lambda entry: -entry[1]):
        if top[a] is top[b]:
            continue
        ends = top[a], top[b]
        # Until it gets an uplink, a switch holds the rate of the links below it.
        switch = next(
            (end for end in ends if not end.name and end.bandwidth == rate), PciDevice(bandwidth=rate)
        )
        for end in ends:
            is_twin = not end.name and end.bandwidth == rate
            below = {one for gpu in gpus.values() for one in (gpu, *gpu.ancestors()) if one.parent is end}
            for device in below if is_twin else [end]:
                device.parent, device.bandwidth = switch, rate
        top = {gpu: switch if above in ends else above for gpu, above in top.items()}
    cpu = PciDevice("cpu0")
    roots = set(top.values())
    if len(roots) == 1 and rates:
        roots.pop().name = cpu.name
    for root in roots:
        root.parent, root.bandwidth = cpu, root.bandwidth or slot.bandwidth
    return list(gpus.values())
