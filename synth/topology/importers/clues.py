"""What the rest of a paste says about a machine's parts: the model of its GPUs, and the state of its NICs."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from synth.topology.importers.assumptions import guess
from synth.topology.importers.hardware import BY_ARCHITECTURE
from synth.topology.importers.paste import MOST_DEVICES
from synth.topology.kinds import GpuModel, model_named
from synth.words import listed

_MAKER = r"(?:NVIDIA|Tesla|GeForce|Quadro|AMD|Instinct|Radeon)(?![A-Za-z])"
_PRODUCT = rf"(?:{_MAKER}|[A-Z]\d+\w*-(?:SXM|PCI))[\w ()/:+\[-]{{1,60}}"
# Where tools list the GPUs: `nvidia-smi -L` and reports of the environment, CUDA's samples, nccl-tests,
# the table of nvidia-smi and its queries, and AMD's tools.
_LISTED = re.compile(
    r"(?:\bGPU \d[\d,]*: |GPU models and configuration *: *|\bDevice:? \d+[:,] \"?|device +\d+ \[[\w:.]+\] "
    r"|^\W*\| +\d+  |^\d+, |(?:Product Name|Card [Ss]eries|MARKET_NAME|Marketing Name)\s*:\s*)"
    rf"({_PRODUCT})",
    re.MULTILINE,
)
_MENTIONED = re.compile(
    rf"\b{_MAKER}[ _-][\w \[-]{{1,30}}|RTX ?(?:PRO )?A?\d{{4}}(?: Ada)?"
    r"|\b\d{1,2} ?[xX*\u00d7] ?(?!RTX)[A-Za-z]+ ?\d+\w*|\b[A-Z]\d+-(?:SXM|PCI)"
)
_NIC_REPORT = re.compile(r"(?:CA '|hca_id:\s*|Infiniband device ')([\w.-]{1,60}).*((?:\n+[ \t].*){1,200})")
_PORT_STATE = re.compile(r"^\s*state:\s*(?:\d: |PORT_)?(\w+)", re.IGNORECASE | re.MULTILINE)


class NicState(NamedTuple):
    speed: float | None = None  # of its active ports together, so 0 if it is down
    kind: str = ""


def listed_products(text: str) -> list[str]:
    """The GPUs' names, as tools list them."""
    names = (re.sub(r"\(UUID.*|  .*", "", found).strip() for found in _LISTED.findall(_beside_nccl(text)))
    gpus = [name for name in dict.fromkeys(names) if not re.search("EPYC|Ryzen|Processor", name)][
        :MOST_DEVICES
    ]
    # The table of nvidia-smi cuts long names short.
    return [
        name for name in gpus if _model_of(name) or not any(one.startswith(name) for one in {*gpus} - {name})
    ]


def named_model(
    source: str, text: str, fits: Callable[[GpuModel], bool] = bool, in_prose: bool = True
) -> GpuModel | None:
    """The model that a tool's list names or, failing that, the only one that the text mentions.

    A report may speak of other machines too, so a model counts only if it `fits` the links that are shown.
    """
    products = {name: _model_of(name) for name in listed_products(text)}
    if not products:
        return _mentioned_model(source, text, fits) if in_prose else None
    known = {model for model in products.values() if model}
    chosen = max(
        filter(fits, known), key=lambda one: (one.links, one.pcie_generation, one.name), default=None
    )
    names = listed(products, 4)
    if not known:
        guess(source, f"it names the {names}, whose figures are not known", "pcie=GENERATION")
    elif not chosen:
        guess(source, f"it names the {names}, which cannot have these links; went by the links", "gpu=MODEL")
    elif len(set(products.values())) > 1:
        guess(source, f"it lists unlike GPUs ({names}); took all as {chosen.name}", "gpu=MODEL")
    return chosen


def _mentioned_model(source: str, text: str, fits: Callable[[GpuModel], bool]) -> GpuModel | None:
    phrases = {re.sub(r"^\d+ ?[xX*\u00d7]", "", phrase) for phrase in _MENTIONED.findall(_beside_nccl(text))}
    # A card that is not known makes the rest ambiguous too.
    models = {model_named(phrase) for phrase in phrases if model_named(phrase) or "RTX" in phrase}
    fitting = [model for model in models if not model or fits(model)]
    if len(fitting) != 1 or not (model := fitting[0]):
        return None
    guess(source, f"took the GPUs as {model.name}, which the text mentions", "gpu=MODEL")
    return model


def _beside_nccl(text: str) -> str:
    """NCCL's lines name no model, and may be nearly all of a long log."""
    return "\n".join(line for line in text.split("\n") if "NCCL INFO" not in line)


def _model_of(product: str) -> GpuModel | None:
    target = re.search(r"gfx(\w+)", product)
    return model_named(product) or (BY_ARCHITECTURE.get(target[1]) if target else None)


def nic_states(text: str) -> dict[str, NicState]:
    """By device name, from ibstat, ibstatus, ibv_devinfo and NCCL's list of the devices that it uses."""
    states = {name: NicState(kind="roce") for name in re.findall(r"\[\d+\]([\w.-]{1,60}):\d+/RoCE", text)}
    for name, report in _NIC_REPORT.findall(text):
        _, *ports = _PORT_STATE.split(report)
        active = [
            port for state, port in zip(ports[::2], ports[1::2], strict=True) if state.upper() == "ACTIVE"
        ]
        rates = [float(found[1]) for port in active if (found := re.search(r"[Rr]ate:\s*(\d{1,4})\b", port))]
        speed = sum(rates) * 1e9 / 8 if ports and len(rates) == len(active) else None
        is_ethernet = re.search(r"[Ll]ink.layer:\s*Ethernet", "".join(active))
        # ibstatus reports each port by itself.
        before = states.get(name, NicState())
        if speed or not before.speed:
            states[name] = NicState(speed, "roce" if is_ethernet else before.kind)
    return states
