"""The facts that a user supplies where an imported file is silent, and the guesses made without them."""

from __future__ import annotations

import warnings
from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from synth.documents import Form
from synth.errors import GuessWarning, InputError
from synth.topology.flat import Bandwidth, FlatLink, FlatTopology, ModelName, Uplink
from synth.topology.importers.hardware import PcieLink
from synth.topology.kinds import MODELS, NETWORK_KINDS, PEER_KINDS, GpuModel, known_kind

Cable = TypeVar("Cable", FlatLink, Uplink)
NvlinkLayout: TypeAlias = Literal["switched", "direct", "pairs", "cube-mesh", "none"]


def _known_pcie(text: str) -> str:
    if text != "none":
        PcieLink.parse(text)
    return text


def _as_list(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


_Names = Annotated[list[str], BeforeValidator(_as_list), WithJsonSchema({"type": ["array", "string"]})]


class Assumptions(Form):
    """Each of these takes the place of a guess, and of what the file says."""

    gpu: ModelName | None = None
    fabric: Annotated[str, AfterValidator(lambda name: known_kind(name, NETWORK_KINDS))] | None = None
    p2p: bool | None = None
    sharp: bool | None = None
    nvlink: NvlinkLayout | None = None
    nvlink_rate: Bandwidth | None = None
    pcie: Annotated[str, AfterValidator(_known_pcie)] | None = None
    bridges: Literal["stated", "virtual"] | None = None
    socket: Bandwidth | None = None
    nic: Bandwidth | None = None
    gdr: bool | None = None
    nics: _Names | None = None
    busids: _Names | None = None
    taper: Annotated[float, Field(ge=1, le=1000)] | None = None
    block: Literal["leaf", "nvlink"] | None = None

    @property
    def needs_import(self) -> bool:
        """Whether any of them replaces a guess. The first four apply to every topology."""
        return any(value is not None for key, value in self if key not in ("gpu", "fabric", "p2p", "sharp"))

    @property
    def gpu_model(self) -> GpuModel | None:
        return MODELS[self.gpu] if self.gpu else None

    @property
    def pcie_link(self) -> PcieLink | None:
        return PcieLink.parse(self.pcie) if self.pcie and self.pcie != "none" else None

    def applied_to(self, flat: FlatTopology) -> FlatTopology:
        """With the GPU model, the kind of network, peer access and SHARP that are assumed."""
        update: dict[str, object] = {"gpu": self.gpu, "peer_access": self.p2p, "sharp": self.sharp}
        update = {key: value for key, value in update.items() if value is not None}
        if self.gpu and self.gpu != flat.gpu:
            flat = _with_model(flat, MODELS[self.gpu])
        if self.p2p is False and flat.peer_access:
            update["host_step_overhead"] = None
        if self.fabric:
            home = {device: machine for machine, devices in flat.machines.items() for device in devices}
            update["uplinks"] = [_of_kind(uplink, self.fabric) for uplink in flat.uplinks]
            update["links"] = [
                _of_kind(link, self.fabric)
                if link.kind in NETWORK_KINDS
                or (not link.kind and home.get(link.tail) != home.get(link.head))
                else link
                for link in flat.links
            ]
        return flat.model_copy(update=update)


def _of_kind(cable: Cable, kind: str) -> Cable:
    usual = {"kind": kind, "latency": None, "overhead": None, "efficiency": None}
    return cable if cable.kind == kind else cable.model_copy(update=usual)


def _with_model(flat: FlatTopology, model: GpuModel) -> FlatTopology:
    """Another model in the same board: its NVLinks have that model's rate."""
    old = MODELS[flat.gpu] if flat.gpu else model
    if not model.links and any(link.kind in PEER_KINDS for link in flat.links):
        raise InputError(f"its GPUs have NVLink or xGMI, unlike the {model.name}; start from pcie-8")
    factor = model.links * model.link_bandwidth / (old.links * old.link_bandwidth) if old.links else 1
    links = [
        link.model_copy(update={"bandwidth": link.bandwidth * factor, "efficiency": None})
        if link.kind in PEER_KINDS
        else link
        for link in flat.links
    ]
    reset = {"peer_access": None, "host_step_overhead": None} if flat.gpu else {}
    return flat.model_copy(update={"links": links, **reset})


def guess(source: str, text: str, override: str) -> None:
    """Tell the user what was guessed. `override` is the KEY=VALUE that would replace the guess."""
    tell(source, f"{text}; override with --assume {override}")


def tell(source: str, text: str) -> None:
    """Report a guess that no key of `--assume` overrides. The message names the remedy."""
    warnings.warn(f"{source}: {text}", GuessWarning, stacklevel=2)
