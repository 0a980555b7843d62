"""Showing what `synth.bench` has measured or modelled, and what a topology holds.

write     `synth.write_report`, and the table of formats: `markdown`, `spreadsheet` and `page/`
inputs    reading results, schedules and nccl-tests logs
gate      comparing with a baseline
text      what every format says
check     `synth.check`, and its page
summary   a topology in figures; `drawing/` has it in a picture
"""
