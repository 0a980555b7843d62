"""What other tools in the same paste say about the links of an imported machine.

Peer access, the state of each NVLink and measured bandwidths each correct what an importer has read or
guessed. An assumption wins over all of them. A part that cannot be used is named in a warning.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import TypeAlias

from synth.errors import InputError
from synth.topology.flat import FlatLink, FlatTopology
from synth.topology.importers import bandwidths
from synth.topology.importers.assumptions import Assumptions, guess, tell
from synth.topology.importers.clues import listed_products
from synth.topology.importers.paste import PEER_STATES, PairTable, plain, table_at, tables
from synth.topology.kinds import MODELS, PEER_KINDS
from synth.topology.routes import peer_linked, routes
from synth.units import format_bandwidth
from synth.words import listed

Ends: TypeAlias = frozenset[str]

_FIRST_PEER_ROW = re.compile(rf"GPU[0-9]+\W+X\W+(?:{PEER_STATES})\b")
_CAPABILITY = re.compile(r"-p2p +([a-z]{1,5})\b|--p2pstatus[ =]+([a-z]{1,5})\b")
_ACCESS_TABLES = "P2P Connectivity Matrix|ACCESS TABLE|Link accessibility between two GPUs"
_NVLINK_REPORT = re.compile(
    r"GPU (\d{1,4}): .*?((?:\s*?\n.{0,60}?Link \d{1,2}: (?:[\d.]+ GB/s|<inactive>))+"
    r"|\s*.*links are in[Aa]ctive)"
)
_MODULE = re.compile("SXM|H100 80GB HBM3|B[23]00")  # names that no PCIe card has
_KERNEL_SHARE = 0.9  # of a copy engine's rate: kernels get 0.8 of the line rate, and copies 0.85 to 0.92
_SLOW = 0.8  # of what a link should deliver


def corrected(source: str, text: str, flat: FlatTopology, assume: Assumptions) -> FlatTopology:
    text = plain(text)
    for correct in _by_nvlink_status, _by_peer_access, _by_measurement:
        try:
            flat = correct(source, text, flat, assume)
        except InputError as error:
            tell(source, f"left out a part of it: {str(error).removeprefix(source).lstrip(',: ')}")
    if found := re.search(
        r"NCCL_P2P_DISABLE(?:=| set by environment to )1|NCCL_P2P_LEVEL(?:=| .*to )LOC", text
    ):
        problem = f"{found[0]} keeps NCCL off NVLink and peer access, but took the hardware as it is"
        if assume.p2p is None:
            guess(source, problem, "p2p=off (with nvlink=none)")
    return flat


def _with_links(flat: FlatTopology, links: Iterable[FlatLink]) -> FlatTopology:
    links = [link for link in links if link.bandwidth]
    ends = {end for link in links for end in (link.tail, link.head)}
    switches = [end for end in dict.fromkeys([*flat.switches, *sorted(ends - {*flat.gpus})]) if end in ends]
    return flat.model_copy(update={"links": links, "switches": switches})


def _ends(link: FlatLink) -> Ends:
    return frozenset((link.tail, link.head))


def _named(pairs: Iterable[Ends]) -> str:
    return listed(sorted("-".join(sorted(pair)) for pair in pairs), 4)


def _gpus(flat: FlatTopology, numbers: list[int], what: str, order: Mapping[int, int]) -> dict[int, str]:
    """A table of some GPUs only may count them anew, so it must have them all."""
    names = {number: f"gpu{order.get(number, number)}" for number in numbers}
    if sorted(names.values()) != sorted(flat.gpus):
        raise InputError(f"{what} has other GPUs than the machine's {len(flat.gpus)}; run it on all of them")
    return names


def _by_nvlink_status(source: str, text: str, flat: FlatTopology, assume: Assumptions) -> FlatTopology:
    """`nvidia-smi nvlink -s` has each GPU's links, but not where they lead."""
    reports = {
        f"gpu{gpu}": report for gpu, report in _NVLINK_REPORT.findall(text) if f"gpu{gpu}" in flat.gpus
    }
    rates = {
        gpu: [float(rate) * 1e9 for rate in re.findall(r"(\d+\.?\d*) GB/s", one)]
        for gpu, one in reports.items()
    }
    nvlinks = [link for link in flat.links if link.kind == "nvlink"]
    if not nvlinks and len(flat.gpus) > 1 and not assume.nvlink:
        if any(rates.values()):
            problem = "`nvlink -s` shows active NVLinks, but took none, as no GPU is at their end"
            guess(source, problem, "nvlink=switched")
        elif module := next(filter(_MODULE.search, listed_products(text)), None):
            problem = f"the {module} has NVLink, but none is shown, so it is down or hidden; took none"
            guess(source, problem, "nvlink=switched")
    if not (nvlinks and reports and flat.gpu) or assume.nvlink:
        return flat
    each = assume.nvlink_rate or MODELS[flat.gpu].link_bandwidth
    missing: dict[str, int] = {}
    for gpu, report in reports.items():
        shown = round(sum(link.bandwidth for link in nvlinks if gpu in _ends(link)) / each)
        # People cut these lists short, so a link is down only if the list goes as far.
        seen = max(map(int, re.findall(r"Link (\d+):", report)), default=shown) + 1
        if (lack := min(shown, seen) - len(rates[gpu])) > 0:
            missing[gpu] = lack
    # The tool prints the signalling rate, which is up to 7% above the line rate.
    stated = max((rate for own in rates.values() for rate in own), default=each)
    factor = 1 if assume.nvlink_rate or 0.95 < stated / each < 1.1 else stated / each
    links, unplaced = [], dict(missing)
    for link in flat.links:
        if link.kind == "nvlink":
            gpus = [end for end in (link.tail, link.head) if end in flat.gpus]
            count = link.bandwidth / each
            if any(gpu in missing and not rates[gpu] for gpu in gpus):
                count = 0
            elif all(gpu in missing for gpu in gpus) and (len(gpus) == 1 or len(missing) == 2):
                count = max(0, count - min(missing[gpu] for gpu in gpus))
            if count * each < link.bandwidth:
                unplaced = {gpu: lack for gpu, lack in unplaced.items() if gpu not in gpus}
            link = link.model_copy(update={"bandwidth": count * each * factor})
        links.append(link)
    if factor != 1:
        guess(source, f"took {format_bandwidth(stated)} per NVLink from `nvlink -s`", "nvlink_rate=BANDWIDTH")
    if placed := [gpu for gpu in missing if gpu not in unplaced]:
        tell(source, f"`nvlink -s` shows NVLinks of {listed(placed)} to be down; left those out")
    if unplaced:
        problem = f"`nvlink -s` shows NVLinks of {listed(unplaced)} to be down, but not to which peer"
        tell(source, f"{problem}; kept them, so slow that pair with --slow-link")
    return _with_links(flat, links)


def _pair_lines(text: str) -> Iterator[tuple[str, str, str]]:
    """CUDA's samples also state peer access in a line for each pair."""
    yield from re.findall(r"Device=(\d{1,4}) (CAN|CANNOT) Access Peer Device=(\d{1,4})", text)
    for a, b, word in re.findall(r"\(GPU(\d{1,4})\) -> .{1,60}\(GPU(\d{1,4})\) : (Yes|No)", text):
        yield a, word, b


def _peer_tables(source: str, text: str) -> Iterator[tuple[str, PairTable]]:
    """Each with what it asks of a pair, in the letters of `nvidia-smi topo -p2p`; "?" if it does not say."""
    for table in tables(source, text, _ACCESS_TABLES, r"[01]|ENABLED|DISABLED|TRUE|FALSE|N/A|SELF"):
        yield "r", table
    said = {
        (int(a), int(b)): "OK" if word in ("CAN", "Yes") else "NS"
        for a, word, b in _pair_lines(text)
        if int(a) != int(b)
    }
    if said:
        yield "r", PairTable("P2P Connectivity", 0, sorted({gpu for pair in said for gpu in pair}), said)
    lines, asked, header = text.split("\n") if _FIRST_PEER_ROW.search(text) else [], "?", 0
    for index, line in enumerate(lines):
        if found := _CAPABILITY.search(line):
            asked = found[1] or found[2]
        if _FIRST_PEER_ROW.search(line) and not re.search(r"GPU[0-9]+\W+(?:OK|\w?NS)\b", line):
            yield asked, table_at(source, lines, header, "topo -p2p", f"X|{PEER_STATES}")
            asked = "?"
        elif any(map(str.isalnum, line)):
            header = index


def _by_peer_access(source: str, text: str, flat: FlatTopology, assume: Assumptions) -> FlatTopology:
    if assume.p2p is not None:
        return flat
    is_geforce = any("GeForce" in name for name in listed_products(text))
    if is_geforce and not assume.gpu:
        flat = flat.model_copy(update={"peer_access": False})
    found = list(_peer_tables(source, text))
    if not found:
        return flat
    has_link = peer_linked(flat.topology())
    ranks = combinations(enumerate(flat.gpus), 2)
    linked = {frozenset((a, b)) for (i, a), (j, b) in ranks if has_link[i, j]}
    allowed: set[Ends] = set()
    denied: set[Ends] = set()
    unclear: set[Ends] = set()
    for asked, table in found:
        names = _gpus(flat, table.gpus, f"the table {table.title!r}", _order(flat, text, table.title))
        for (a, b), state in table.cells.items():
            pair = frozenset((names[a], names[b]))
            # Pairs on PCIe never have NVLink's capability, and rarely atomics.
            if not set(asked) & set("rw?n" if pair in linked else "rw?p") or state in ("U", "N/A"):
                continue
            if state in ("OK", "1", "ENABLED", "TRUE"):
                allowed.add(pair)
            else:
                (unclear if (asked, state) == ("?", "NS") and pair not in linked else denied).add(pair)
    if unclear := unclear - allowed - denied:
        problem = (
            f"a table of `topo -p2p` has NS for {_named(unclear)}, but does not say for what; left it out"
        )
        guess(source, f"{problem}. Add the line of its command", "p2p=off")
    if (denied | allowed) - linked:
        works = allowed - denied - linked
        flat = flat.model_copy(update={"peer_access": bool(works)})
        if works and denied - linked:
            problem = f"only some pairs lack peer access ({_named(denied - linked)}); took all to have it"
            guess(source, problem, "p2p=off")
    return _without_nvlinks(source, flat, denied & linked) if denied & linked else flat


def _without_nvlinks(source: str, flat: FlatTopology, denied: set[Ends]) -> FlatTopology:
    """A switch falls into one for each group of GPUs that still reach each other."""
    links = [link for link in flat.links if not (link.kind in PEER_KINDS and _ends(link) in denied)]
    kept: set[Ends] = set()
    for switch in {link.head for link in links if link.kind in PEER_KINDS} - {*flat.gpus}:
        ports = {link.tail: link for link in links if link.head == switch}
        pairs = {frozenset(pair) for pair in combinations(ports, 2)}
        import networkx as nx  # it would add a fifth to the start-up of every command

        groups = sorted(nx.connected_components(nx.Graph(map(tuple, pairs - denied))), key=sorted)
        links = [link for link in links if link.head != switch]
        for index, group in enumerate(groups):
            name = f"{switch}_{index}" if groups[1:] else switch
            links += [port.model_copy(update={"head": name}) for gpu, port in ports.items() if gpu in group]
            kept |= {pair for pair in denied if pair <= group}
    if denied - kept:
        guess(source, f"left out the links of {_named(denied - kept)}, which have no peer access", "p2p=on")
    if kept:
        problem = (
            f"{_named(kept)} have no peer access, but a switch cannot part single pairs; took them to have it"
        )
        tell(source, f"{problem}. Leave one of each out with --gpus")
    return _with_links(flat, links)


def _order(flat: FlatTopology, text: str, title: str = "P2P C") -> dict[int, int]:
    """CUDA's samples count GPUs their own way, which matters beside the output of another tool."""
    return (
        bandwidths.bus_order(text)
        if title.startswith("P2P C") and flat.description != bandwidths.DESCRIPTION
        else {}
    )


def _by_measurement(source: str, text: str, flat: FlatTopology, assume: Assumptions) -> FlatTopology:
    """A link is at least as fast as its fastest pair. Slow pairs are blamed on the fewest links."""
    if not bandwidths.recognises(text):
        return flat
    numbers, rates, lopsided = bandwidths.measurement(source, text)
    names = _gpus(flat, numbers, "the table of bandwidths", _order(flat, text))
    if lopsided:
        pairs = _named(frozenset((names[a], names[b])) for a, b in lopsided)
        tell(source, f"{pairs} measured far slower one way than the other; took the slower for both")
    measured = {frozenset((names[a], names[b])): rate for (a, b), rate in rates.items()}
    route = _cables_on_routes(flat, list(measured))
    best: defaultdict[Ends, float] = defaultdict(float)
    for pair, cables in route.items():
        best |= {cable: max(best[cable], measured[pair]) for cable in cables}
    assumed = {"pcie": assume.pcie, "socket": assume.socket} | dict.fromkeys(PEER_KINDS, assume.nvlink_rate)
    links = {_ends(link): link for link in flat.links}
    free = {cable for cable in best if not assumed.get(links[cable].kind or "")}
    changed = set()

    def delivered(cable: Ends) -> float:
        return links[cable].bandwidth * (links[cable].efficiency or 1)

    def take_measured(cable: Ends, bandwidth: float) -> None:
        changed.update([cable] * (bandwidth != links[cable].bandwidth))
        update = {"bandwidth": bandwidth, "efficiency": _KERNEL_SHARE * best[cable] / bandwidth}
        links[cable] = links[cable].model_copy(update=update)

    def slow_pairs() -> list[Ends]:
        return [
            pair for pair, own in route.items() if own and measured[pair] < _SLOW * min(map(delivered, own))
        ]

    for cable in free:
        if best[cable] >= links[cable].bandwidth or _SLOW * best[cable] > delivered(cable):
            take_measured(cable, max(best[cable], links[cable].bandwidth))
    while blamed := Counter(
        cable
        for pair in slow_pairs()
        for cable in route[pair] & free
        if best[cable] < _SLOW * delivered(cable)
    ):
        for cable in blamed:
            if blamed[cable] == max(blamed.values()):
                take_measured(cable, best[cable])
    if changed:
        rates_text = listed(map(format_bandwidth, sorted({best[cable] for cable in changed})), 3)
        tell(source, f"the measured bandwidths correct {_named(changed)} to {rates_text}")
    if unexplained := [pair for pair in slow_pairs() if route[pair] <= free]:
        problem = f"{_named(unexplained)} measured slower than other pairs on the same links"
        tell(source, f"{problem}, which the model cannot show; check them again")
    return _with_links(flat, links.values())


def _cables_on_routes(flat: FlatTopology, pairs: list[Ends]) -> dict[Ends, set[Ends]]:
    if not pairs:
        return {}
    topology = flat.topology()
    share = routes(topology, *zip(*(sorted(map(flat.gpus.index, pair)) for pair in pairs), strict=True)).share
    cables = [
        frozenset((topology.devices[tail], topology.devices[head]))
        for tail, head in zip(topology.tail, topology.head, strict=True)
    ]
    return {
        pair: {cables[link] for link in share.indices[share.indptr[row] : share.indptr[row + 1]]}
        for row, pair in enumerate(pairs)
    }
