"""Measuring. `synth.report` shows what is measured here.

launch        `synth.benchmark` and `synth.calibrate`
ranks         choosing a backend, and joining or starting the ranks
benchmark     what a benchmark is asked to do, and what it finds
measure       one rank's part in it
transports    trying each transport in processes of its own, for `synth.check`
emulation     what a benchmark on emulated links adds
table         its log, in the columns of nccl-tests
results       the results file, whose runs are measured, or made by `modelled`
noise         how far repeated timings can be trusted
calibration/  measuring links
"""
