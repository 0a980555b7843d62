"""The topology of a job: a machine in the place of each of its hosts on a fabric."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from synth.errors import InputError
from synth.topology.defaults import STEP_OVERHEAD
from synth.topology.flat import FlatTopology
from synth.topology.graph import Link, Topology
from synth.topology.importers.assumptions import Assumptions, guess, listed
from synth.topology.importers.fabric.job import job_hosts
from synth.topology.importers.fabric.network import Fabric
from synth.topology.importers.fabric.nics import seat_nics, with_only
from synth.topology.importers.fabric.trunks import trunks, usable
from synth.topology.machine import Machine, assemble
from synth.units import format_bandwidth


def on_fabric(fabric: Fabric, machine: FlatTopology, hosts: str | None, assume: Assumptions) -> Topology:
    """`hosts` is a Slurm host list, in rank order. Without one, the job is the whole cluster."""
    if fabric.lists_nics and assume.nics:
        fabric = with_only(fabric, assume.nics)
    job = job_hosts(fabric, hosts)
    model = _model(fabric, machine, job, assume)
    instances = [model.instance(host) for host in job]
    seats = seat_nics(fabric, job, len(model.ports))
    drops = [
        nic._replace(bandwidth=assume.nic or port.bandwidth or nic.bandwidth).link_to(port.switch)
        for instance in instances
        for slot, nic in enumerate(instance.ports)
        if (port := seats[instance.name].get(slot))
    ]
    leaves = {link.head for link in drops}
    host_bandwidth = sum(port.bandwidth for port in model.ports)
    between = trunks(fabric, host_bandwidth, _taper(fabric, len(leaves), assume))
    links = drops + usable(between, drops)
    if _blocks_are_nvlink(fabric, assume):
        instances, nvlinks = _sharing_nvswitches(fabric, model, instances)
        links += nvlinks
    inside = {device for instance in instances for device in instance.devices}
    switches = dict.fromkeys(end for link in links for end in link[:2] if end not in inside)
    name = "".join(filter(str.isprintable, f"{model.name} x{len(job)} on {Path(fabric.source).stem}"))
    return assemble(name[:200], instances, switches, links, STEP_OVERHEAD)


def _model(fabric: Fabric, machine: FlatTopology, job: list[str], assume: Assumptions) -> Machine:
    """The machine, with its NICs at the speed that the user or else the file gives."""
    rates = [assume.nic or port.bandwidth for host in job for port in fabric.hosts[host]]
    if rate := max(filter(None, rates), default=None):
        uplinks = [uplink.model_copy(update={"bandwidth": rate}) for uplink in machine.uplinks]
        machine = machine.model_copy(update={"uplinks": uplinks})
    try:
        model = Machine.of(machine)
        model.check_ports()
    except InputError as error:
        raise fabric.error(f"in --machine, {error}") from None
    if len(job) > model.most_instances:
        limit = f"the limit, which is {model.most_instances} of {model.name}"
        raise fabric.error(f"{len(job)} hosts are more than {limit}; choose the job's with --hosts")
    unrated = [host for host in job if not all(port.bandwidth for port in fabric.hosts[host])]
    if unrated and not assume.nic:
        speed = format_bandwidth(model.ports[0].bandwidth)
        guess(fabric.source, f"no NIC speed is given for {listed(unrated, 3)}; took {speed}", "nic=200Gb/s")
    return model


def _taper(fabric: Fabric, leaves: int, assume: Assumptions) -> float:
    if fabric.lists_nics and assume.taper:
        raise fabric.error("this file gives every cable, so a taper does not apply; leave it out")
    if not fabric.lists_nics and not assume.taper and leaves > 1:
        guess(fabric.source, "Slurm gives no link speeds; took the switches to be non-blocking", "taper=2")
    return assume.taper or 1.0


def _blocks_are_nvlink(fabric: Fabric, assume: Assumptions) -> bool:
    if assume.block and not fabric.has_blocks:
        raise fabric.error("this file has no BlockName lines, so block does not apply; leave it out")
    if fabric.has_blocks and not assume.block:
        guess(fabric.source, "took each block to be a leaf switch and no NVLink domain", "block=nvlink")
    return assume.block == "nvlink"


def _sharing_nvswitches(
    fabric: Fabric, model: Machine, instances: list[Machine]
) -> tuple[list[Machine], list[Link]]:
    """The machines without their NVSwitch, and their links to one that all in a block share."""
    hub = max(model.links, key=lambda link: link.bandwidth).head if model.links else ""
    if {link.tail for link in model.links if link.head == hub} != set(model.gpus):
        raise fabric.error(
            f"block=nvlink needs GPUs on an NVSwitch, unlike {model.name}; try --machine gb200-tray"
        )
    stripped, nvlinks = [], []
    for instance in instances:
        own, shared = f"{instance.name}/{hub}", f"{fabric.hosts[instance.name][0].switch}-nvswitch"
        nvlinks += [link._replace(head=shared) for link in instance.links if link.head == own]
        switches = tuple(switch for switch in instance.switches if switch != own)
        links = tuple(link for link in instance.links if own not in link[:2])
        stripped.append(replace(instance, switches=switches, links=links))
    return stripped, nvlinks
