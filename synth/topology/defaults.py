"""The times, in seconds, that stand in where a file gives none. They are those of the catalog."""

STEP_OVERHEAD = 1e-6
NVLINK_LATENCY = 0.7e-6  # between two GPUs; half of it to a switch
PCIE_HOP_LATENCY = 0.5e-6
NIC_LATENCY, NIC_OVERHEAD = 1.3e-6, 0.2e-6
TRUNK_LATENCY = 0.3e-6  # between two switches of a network
