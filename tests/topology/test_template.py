import json
import re
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import yaml

import synth
from synth.errors import GuessWarning
from synth.topology.routes import routable
from synth.topology.source import read_source
from synth.topology.template.cluster import json_schema

DOCS = Path(__file__).parents[2] / "docs"
# Two GPUs with a NIC of 10 GB/s each, and 100 GB/s between them.
DUO = """\
gpus: gpu0..1
links: [{from: gpu0, to: gpu1, bandwidth: 100 GB/s}]
uplinks: [{from: gpu0..1, bandwidth: 10 GB/s, latency: 1 us}]
"""
RACKS = """\
SwitchName=a Nodes=n[1-2]
SwitchName=b Nodes=n[3-4]
SwitchName=top Switches=a,b
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "duo.yaml").write_text(DUO)

    def read(content, **options):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return synth.load_topology(path, **options)

    return read


def duos(nodes, fabric="switch", changes="[]"):
    return f"machine: duo.yaml\nnodes: {nodes}\nfabric: {fabric}\nchanges: {changes}"


def speeds(topology):
    return {link[:2]: link.bandwidth / 1e9 for link in topology.links()}


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        # A machine takes in 6 of 8 blocks through 20 GB/s.
        (duos(4), 20 * 8 / 6),
        (duos(4, "rails"), 20 * 8 / 6),
        # A leaf takes in half of the blocks through 40 / 8 GB/s.
        (duos(4, "{kind: leaf-spine, per_leaf: 2, taper: '8:1'}"), 5 * 2),
        (duos(4, "{kind: rails, spine: true, per_leaf: 2, taper: 8}"), 5 * 2),
        # The lone machine takes in 4 of 6 blocks through 4 GB/s.
        (duos(3, "{kind: leaf-spine, per_leaf: [2, 1], uplink: 4 GB/s}"), 4 * 6 / 4),
        # A machine is left with one NIC.
        (duos(4, "rails", "[{remove_link: [node1/gpu0, rail0]}]"), 10 * 8 / 6),
        (duos(4, "switch", "[{slow_link: [node1/*, fabric], to: 25%}]"), 5 * 8 / 6),
        (duos(4, "switch", "[{remove: node3/gpu1}]"), 10 * 7 / 6),
        # A chip takes in 8 of 9 blocks through four links.
        ("machine: {gpus: [c]}\nnodes: 9\nfabric: {kind: torus, shape: [3, 3], bandwidth: 2 GB/s}", 9),
    ],
)
def test_allgather_limits_worked_out_by_hand(read, text, limit):
    assert synth.bound(read(text), "allgather").throughput == pytest.approx(limit * 1e9, rel=2e-3)


def test_a_template_equals_the_nodes_option(read):
    cluster, repeated = read("machine: dgx1\nnodes: 3"), synth.load_topology("dgx1", nodes=3)
    assert (cluster.devices, cluster.links()) == (repeated.devices, repeated.links())
    assert (cluster.name, read(duos(2)).step_overhead) == ("cluster", 1e-6)
    assert read(duos(2) + "\nstep_overhead: 0").step_overhead == 0


def test_only_a_spine_joins_the_rails(read):
    assert not routable(read(duos(2, "rails")))[0, 3]
    assert routable(read(duos(2, "{kind: rails, spine: true}")))[0, 3]


def test_kinds_of_machine_mix_and_choose_their_rails(read):
    cluster = read("""
        machines:
          - {machine: duo.yaml}
          - {machine: {gpus: [g], uplinks: [{from: g, bandwidth: 5 GB/s}]}, names: old09..10, rails: [1]}
        fabric: rails
    """)
    assert speeds(cluster) == {
        ("node0/gpu0", "node0/gpu1"): 100,
        ("node0/gpu0", "rail0"): 10,
        ("node0/gpu1", "rail1"): 10,
        ("old09/g", "rail1"): 5,
        ("old10/g", "rail1"): 5,
    }


@pytest.mark.parametrize("shape", [[5], [2, 3], [3, 1, 4], [2, 2, 2]])
def test_a_torus_is_a_periodic_grid(read, shape):
    fabric = f"{{kind: torus, shape: {shape}, bandwidth: 1 GB/s}}"
    torus = speeds(read(f"machine: {{gpus: [c]}}\nnodes: {np.prod(shape)}\nfabric: {fabric}"))
    grid = nx.grid_graph([side for side in shape if side > 1], periodic=True)
    assert nx.is_isomorphic(nx.Graph(list(torus)), grid)
    assert set(torus.values()) == {1}


def test_a_torus_of_nics_cables_each_machine_to_the_next(read):
    ring = nx.Graph(list(speeds(read(duos(3, "{kind: torus, shape: 3}")))))
    assert nx.is_isomorphic(ring, nx.cycle_graph(6))


def test_an_nvlink_domain_replaces_the_switches_of_its_machines(read):
    cluster = read("machine: dgx-h100\nnodes: 4\nfabric: {kind: nvlink, per_domain: 2, network: rails}")
    wide = {ends: speed for ends, speed in speeds(cluster).items() if "nvswitch" in ends[1]}
    assert wide == {(f"node{n}/gpu{g}", f"nvswitch{n // 2}"): 450 for n in range(4) for g in range(8)}


def test_files_are_relative_to_their_template_which_can_be_a_machine(read, tmp_path):
    (tmp_path / "parts").mkdir()
    worn = "machine: ../duo.yaml\nchanges: [{slow_link: [gpu0, gpu1], to: 30 GB/s}]"
    (tmp_path / "parts/worn.yaml").write_text(worn)
    links = speeds(read("machine: parts/worn.yaml\nnodes: 2"))
    assert (links["node1/gpu0", "node1/gpu1"], links["node1/gpu0", "fabric"]) == (30, 10)


def test_a_fabric_file_names_the_machines(read, tmp_path):
    (tmp_path / "racks").write_text(RACKS)
    text = "machine: duo.yaml\nfabric: racks\nhosts: n[2-4]\nassume: {nic: 10 GB/s, taper: 2}"
    assert list(read(text).machines) == ["n2", "n3", "n4"]
    assert read(text + "\nchanges: [{remove: n3}]", hosts="n[1,3]").gpus == ("n1/gpu0", "n1/gpu1")
    with pytest.warns(GuessWarning, match="--machine"):
        read(RACKS, hosts="n1,n3", assume={"nic": "10 GB/s", "taper": 1})


def test_thousands_of_machines_come_out_identical(read):
    cluster = read(duos(2048, "{kind: rails, spine: true, per_leaf: 32, taper: 3}"))
    assert (cluster.ranks, len(cluster.switches)) == (4096, 2 * 64 + 1)
    assert sorted(set(cluster.bandwidth)) == [10e9, 100e9, 320e9 / 3]


def test_a_template_is_read_without_expanding_it(tmp_path):
    (path := tmp_path / "huge.yaml").write_text("machine: dgx1\nnodes: 1000000")
    assert read_source(path).content.ranks == 8_000_000
    with pytest.raises(synth.InputError, match="more than the limit, which is 2048"):
        synth.load_topology(path)


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_way_of_saving_reads_the_same(read, as_json, encoding):
    plain = duos(4, "{kind: leaf-spine, per_leaf: 2, uplink: 25 GB/s, latency: 0.7 us}")
    text = plain.replace("25 GB/s", "200Gbps").replace("0.7 us", "0.7µs")
    text = json.dumps(yaml.safe_load(text), indent=1, ensure_ascii=False) if as_json else text
    assert read(text.replace("\n", "\r\n").encode(encoding)).links() == read(plain).links()


BAD = [
    ("machin: dgx1\nnodes: 2", r"line 1, machin: unknown key .*mean 'machine'"),
    ("machine: dgx11\nnodes: 2", r"line 1, machine: .*no such file .*mean 'dgx1'"),
    ("machine: cluster.yaml\nnodes: 2", "includes itself"),
    ("machine: a100-2x8\nnodes: 2", "already"),
    ("nodes: 2", "needs a machine"),
    ("machine: {gpus: [a]}\nnodes: 2", "uplinks"),
    ("machine: {gpus: [a], link: []}", r"machine\.link: unknown key .*mean 'links'"),
    ("machine: {gpus: [a, a]}", r"machine\.gpus\[1\]: 'a' is already"),
    ("machines: [{machine: dgx1, node: 2}]", r"machines\[0\]\.node: .*mean 'nodes'"),
    ("machines: [{machine: dgx1, names: a}, {machine: dgx1, names: a}]", "2 machines are called 'a'"),
    ("machines: [{machine: dgx1}]\nnodes: 2", "line 2, nodes: with `machines`"),
    ("machine: dgx1\nnodes: 2\nnames: n0..2", "3 names for 2 nodes"),
    ("machine: dgx1\nnames: n0..999999999999", "more than the limit"),
    ("machine: duo.yaml\nnodes: 2\nfabric: rails\nrails: [0]", "has 2 uplinks"),
    ("machine: dgx1\nassume: {gpus: h100}", r"assume\.gpus: .*mean 'gpu'"),
    ("machine: dgx1\nassume: {nic: 1 GB/s}", "line 2, assume: no machine here is imported"),
    (duos(0), "line 2, nodes: .* 1"),
    (duos("many"), "nodes: expected a whole number"),
    (duos(2, "rail"), "line 3, fabric: .*mean 'rails'"),
    (duos(2, "{kind: rail}"), "line 3, fabric.kind: .*mean 'rails'"),
    (duos(2, "{spine: true}"), "say what kind"),
    (duos(2, "{kind: rails, spines: true}"), r"fabric\.spines: .*mean 'spine'"),
    (duos(2, "{kind: nvlink, network: {kind: rails, tapre: 2}}"), r"fabric\.network\.tapre: .*'taper'"),
    (duos(2, "{kind: rails, taper: 2}"), "line 3, fabric: taper needs a spine"),
    (duos(2, "{kind: leaf-spine, per_leaf: 1, taper: '1:2'}"), "not a taper"),
    (duos(2, "{kind: leaf-spine, per_leaf: 1, uplink: 200 gb/s}"), "bits or bytes"),
    (duos(2, "{kind: leaf-spine, per_leaf: [2, 1]}"), "adds up to 3"),
    (duos(4, "{kind: torus, shape: [2, 3]}"), "multiply to the 4 machines"),
    (duos(4, "{kind: torus, shape: [2, 2]}"), "multiple of 4 uplinks"),
    (duos(2, "nvlink"), "give the fabric a bandwidth"),
    (duos(2, changes="[{remove: gpu1}]"), r"line 4, changes\[0\]: .*mean 'node0/gpu1', or '\*/gpu1'"),
    (duos(2, changes="[{remove: '*'}]"), "leaves no GPU"),
    (duos(2, changes="[{slow: node0}]"), "say how slow"),
    (duos(2, changes="[{slow: node0, to: 0%}]"), "remove what is dead"),
    (duos(2, changes="[{slow: node0, to: 0.5}]"), "such as 50%"),
    (duos(2, changes="[{remove_link: [node0/gpu0, node1/gpu0]}]"), "is linked to node0/gpu1, fabric"),
    (duos(2, changes="[{remove: fabric}]"), "after the changes, no path leads"),
]


@pytest.mark.parametrize(("text", "message"), BAD, ids=[message for _, message in BAD])
def test_a_fault_is_named_with_its_place(read, text, message):
    with pytest.raises(synth.InputError, match=message) as caught:
        read(text)
    assert "cluster.yaml" in str(caught.value)


def test_any_value_in_any_place_is_read_or_refused(read):
    text = duos(4, "{kind: nvlink, bandwidth: 1 GB/s, per_domain: 2, network: {kind: rails, spine: true}}")
    text = text.replace("[]", "[{slow: node0, to: 50%}, {remove_link: [rail0, spine]}]")
    refused = 0
    for word in re.finditer(r"[\w.%/]+", text):
        for junk in "~", "[]", "{}", "[[1]]", "-1", "''", "x":
            try:
                read(text[: word.start()] + junk + text[word.end() :])
            except synth.InputError:
                refused += 1
    assert refused > 150


def test_the_published_schema_is_current():
    published = json.loads((DOCS / "topology.schema.json").read_text())
    assert published == json_schema(), "run `synth topology --schema > docs/topology.schema.json`"


def test_the_examples_in_the_manual_load(read):
    templates = (DOCS / "reference" / "topologies.md").read_text().partition("## Templates")[2]
    examples = re.findall(r"```yaml\n(.*?)```", templates, re.DOTALL)
    assert [read(example).ranks for example in examples] == [127, 32, 64, 144]
