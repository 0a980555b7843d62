"""NVLink and xGMI: whether counts mean cables between GPUs or ports on a switch, and the usual boards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import TypeAlias

from synth.errors import InputError
from synth.topology.graph import Link
from synth.topology.importers.assumptions import Assumptions, NvlinkLayout, guess, tell
from synth.topology.kinds import MODELS, GpuModel
from synth.units import format_bandwidth
from synth.words import listed

PairCounts: TypeAlias = Mapping[tuple[str, str], int]

MOST_LINKS_PER_GPU = 18  # unless its model is known to have more
_BRIDGES = 1, 2, 4, 6, 8, 12, 18  # the numbers of links that join two cards or modules
_WIDEST_MESH_BUNDLE = 6  # no board joins three or more GPUs with more links per pair


@dataclass
class LinkCounts:
    """Numbers of links: between two GPUs, and for each switch from its GPUs."""

    direct: dict[tuple[str, str], int] = field(default_factory=dict)
    switches: list[dict[str, int]] = field(default_factory=list)

    @property
    def totals(self) -> Counter[str]:
        return sum(map(Counter, self.switches), _totals(self.direct))

    def most_links(self) -> int:
        """Of any one GPU."""
        return max(self.totals.values(), default=0)

    def links(self, rate: float, model: GpuModel | None) -> list[Link]:
        kind, name = "xgmi" if model and model.family == "cdna" else "nvlink", model.name if model else ""
        links = [Link.of_kind(a, b, count * rate, kind, name) for (a, b), count in self.direct.items()]
        for index, ports in enumerate(self.switches):
            switch = f"nvswitch{index}" if len(self.switches) > 1 else "nvswitch"
            links += [
                Link.of_kind(gpu, switch, count * rate, kind, name, switched=True)
                for gpu, count in ports.items()
            ]
        return links


def of_matrix(
    source: str,
    gpus: Sequence[str],
    counts: PairCounts,
    model: GpuModel | None,
    assume: Assumptions,
    exact: bool = True,
) -> tuple[LinkCounts, GpuModel | None]:
    """The wiring and the model of GPUs, given the number of links that each pair can use."""
    if assume.nvlink == "none" or not (counts or assume.nvlink):
        return LinkCounts(), model
    shown = from_pair_counts(source, counts, model, assume.nvlink, exact)
    if exact and not assume.nvlink:
        tell_of_links_down(source, gpus, shown, model)
    if not model:
        model = likely_model(shown)
        if not (assume.nvlink_rate and counts):
            text = f"took the GPUs as {model.name}, with {format_bandwidth(model.link_bandwidth)} per NVLink"
            guess(source, text, "gpu=MODEL (as in gpu=B200)")
    if assume.nvlink and (not counts or assume.nvlink in ("pairs", "cube-mesh")):
        return from_layout(source, assume.nvlink, gpus, model), model
    return shown, model


def tell_of_links_down(source: str, gpus: Sequence[str], wiring: LinkCounts, model: GpuModel | None) -> None:
    """Boards give all their GPUs the same number of links, and only some numbers are built."""
    remedy = "kept the count as it is. Check with `nvidia-smi nvlink -s`"
    if wiring.switches and (apart := [gpu for gpu in gpus if not wiring.totals[gpu]]):
        tell(
            source, f"unlike the other GPUs, {listed(apart)} show no NVLink, so theirs may be down; {remedy}"
        )
    for ports in wiring.switches:
        built = [model.links] if model and model.links else [6, 8, 12, 18, 36]
        full = min((count for count in built if count >= max(ports.values())), default=0)
        if short := [f"{gpu} has {count}" for gpu, count in ports.items() if count < full]:
            tell(
                source, f"of {full} NVLinks to the switch, {listed(short, 4)}, so some may be down; {remedy}"
            )
    for group in _connected(wiring.direct):
        totals = _totals(group)
        most = max(totals.values())
        short = [gpu for gpu, count in totals.items() if count < most]
        if len(totals) == 2 and most not in _BRIDGES and most < _BRIDGES[-1]:
            full = min(count for count in _BRIDGES if count > most)
            text = (
                f"NV{most} between {listed(totals)} may be a bridge of {full} links with {full - most} down"
            )
            tell(source, f"{text}{', unless this is a POWER9' * (most == 3)}; {remedy}")
        elif short and 2 * len(short) <= len(totals):
            text = f"{listed(short)} have fewer than the {most} NVLinks of the other GPUs"
            tell(source, f"{text}, so some may be down, or lead to a GPU that is not shown; {remedy}")


def from_pair_counts(
    source: str, counts: PairCounts, model: GpuModel | None, layout: NvlinkLayout | None, exact: bool = True
) -> LinkCounts:
    """A switch shows all of a GPU's links towards every peer, so its counts add up to more than it has.

    Counts that are not `exact` come from measurements, and need not agree with each other.
    """
    wiring = LinkCounts()
    for group in _connected(counts):
        totals = _totals(group)
        too_many = max(totals.values()) > (model.links if model else MOST_LINKS_PER_GPU)
        too_wide = not model and min(group.values()) > _WIDEST_MESH_BUNDLE
        if layout == "switched" or (not layout and len(totals) > 2 and (too_many or too_wide)):
            wiring.switches.append(_switch_ports(source, group, exact and not layout))
            continue
        wiring.direct |= group
        if not (layout or model) and len(totals) > 2 and set(group.values()) == {MODELS["V100"].links}:
            text = "took NV6 as direct links, though V100s on an NVSwitch show the same"
            guess(source, text, "nvlink=switched")
    return wiring


def likely_model(wiring: LinkCounts) -> GpuModel:
    """The most common model that is wired like this."""
    most, bundles = wiring.most_links(), set(wiring.direct.values())
    largest_group = max((len(_totals(group)) for group in _connected(wiring.direct)), default=0)
    if most == 4 and largest_group >= 4:
        return MODELS["P100"]
    if (most == 4 and bundles <= {3, 4}) or list(wiring.direct.values()) == [3]:
        return MODELS["RTX3090"]
    if bundles == {6} and largest_group > 2:
        return MODELS["H100"]
    return MODELS["V100" if most <= 6 else "A100" if most <= 12 else "H100" if most <= 18 else "VR200"]


def usual_layout(model: GpuModel, gpus: int) -> NvlinkLayout:
    """How a baseboard joins this many modules."""
    if gpus == 1 or not model.links:
        return "none"
    if model.name.startswith("MI"):
        return "direct" if gpus - 1 <= model.links else "none"
    if gpus == 8 and model.name in ("P100", "V100"):
        return "cube-mesh"
    return "direct" if gpus <= 4 and model.link_bandwidth < 50e9 else "switched"


def from_layout(source: str, layout: NvlinkLayout, gpus: Sequence[str], model: GpuModel) -> LinkCounts:
    """The wiring of a standard board, for a file that shows none."""
    if layout == "none" or len(gpus) == 1:
        return LinkCounts()
    if layout == "switched" and model.links:
        return LinkCounts(switches=[dict.fromkeys(gpus, model.links)])
    if layout == "direct" and (each := model.links // (len(gpus) - 1)):
        return LinkCounts(dict.fromkeys(combinations(gpus, 2), each))
    if layout == "pairs" and model.links and len(gpus) % 2 == 0:
        return LinkCounts(dict.fromkeys(zip(gpus[::2], gpus[1::2], strict=True), model.links))
    if layout == "cube-mesh" and model.links >= 4 and len(gpus) == 8:
        return LinkCounts({(gpus[a], gpus[b]): count for a, b, count in _cube_mesh(doubled=model.links >= 6)})
    raise InputError(
        f"{source}: {len(gpus)} {model.name} GPUs with {model.links} NVLinks each cannot be wired as "
        f"nvlink={layout}; assume another layout, or give the model with --assume gpu=MODEL"
    )


def link_rate(source: str, wiring: LinkCounts, model: GpuModel | None, assume: Assumptions) -> float:
    """The bandwidth of one link, once it is clear that the model can be wired like this."""
    if assume.nvlink_rate or not wiring.most_links():
        return assume.nvlink_rate or 0.0
    # AMD's links are never switched, so they are what the file says, even on a board that was never sold.
    if model and (wiring.most_links() <= model.links or (model.family == "cdna" and not wiring.switches)):
        return model.link_bandwidth
    limit = f"the {model.name} has {model.links}" if model else "its model is unknown"
    raise InputError(
        f"{source}: a GPU has {wiring.most_links()} NVLinks here, but {limit}; correct --assume gpu=MODEL or "
        "nvlink=LAYOUT, or give one link's bandwidth, as in --assume nvlink_rate=25GB/s"
    )


def _cube_mesh(doubled: bool) -> Iterator[tuple[int, int, int]]:
    """The DGX-1: two full quads and a link between like corners. The V100 doubles one ring through all."""
    ring = [0, 3, 2, 1, 5, 6, 7, 4]
    doubles = [{a, b} for a, b in zip(ring, ring[1:] + ring[:1], strict=True)] if doubled else []
    for a, b in combinations(range(8), 2):
        if a // 4 == b // 4 or b == a + 4:
            yield a, b, 2 if {a, b} in doubles else 1


def _switch_ports(source: str, counts: PairCounts, exact: bool) -> dict[str, int]:
    """Through a switch, a pair shows the links of whichever GPU has fewer."""
    ports: dict[str, int] = {}
    for pair, count in counts.items():
        ports |= {gpu: max(count, ports.get(gpu, 0)) for gpu in pair}
    for a, b in combinations(ports, 2):
        count, expected = counts.get((a, b)) or counts.get((b, a), 0), min(ports[a], ports[b])
        if exact and count != expected:
            raise InputError(
                f"{source}: {a} and {b} have {count} NVLinks between them where a switch would show "
                f"{expected}; check the file and the GPUs' model, or pass --assume nvlink=direct or switched"
            )
    return ports


def _totals(counts: PairCounts) -> Counter[str]:
    totals: Counter[str] = Counter()
    for pair, count in counts.items():
        totals.update(dict.fromkeys(pair, count))
    return totals


def _connected(counts: PairCounts) -> list[dict[tuple[str, str], int]]:
    group = {gpu: gpu for pair in counts for gpu in pair}
    for a, b in counts:
        if group[a] != group[b]:
            group = {gpu: group[a] if label == group[b] else label for gpu, label in group.items()}
    labels = dict.fromkeys(group.values())
    return [{pair: count for pair, count in counts.items() if group[pair[0]] == label} for label in labels]
