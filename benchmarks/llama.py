"""A Llama from `transformers`, with its own tensor parallelism, on the "synth" group and on NCCL.

The weights are random, and the layers have the shape of Llama 3 8B. It needs `transformers` 5.17 and
`accelerate`, and exits 1 if the logits differ by more than rounding, or if no schedule has carried a call.
"""

import os
import statistics
import sys
import tempfile
import time
from functools import partial

import one_gpu

from synth.runtime.bootstrap.launchers import join

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LAYERS, WORDS, PROMPT, TOKENS, SAMPLES = 4, 4096, 64, 16, 5
ROUNDING = 0.03  # of the logits' spread: eight units of bfloat16


def decoded(model, text):
    """The logits for a prompt and then for one token at a time, and the milliseconds per token."""
    import torch

    with torch.no_grad():
        logits = [(found := model(text[:, :PROMPT])).logits]
        logits[0].sum().item()
        start = time.perf_counter()
        for at in range(PROMPT, PROMPT + TOKENS):
            logits.append(
                (found := model(text[:, at : at + 1], past_key_values=found.past_key_values)).logits
            )
        logits = torch.cat(logits, 1).float().cpu()
    return logits, one_gpu.slowest((time.perf_counter() - start) / TOKENS * 1e3)


def rows(files, device="cuda", stock="nccl"):
    import torch
    import torch.distributed as dist
    from transformers import LlamaConfig, LlamaForCausalLM, logging
    from transformers.distributed import DistributedConfig

    from synth.torch import traffic

    group = join()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as own:
        folder = group.exchange(own, "name its folder", 60)[0]
        os.environ.update(SYNTH_CACHE=own, SYNTH_SCHEDULES=os.pathsep.join(map(str, files)), LOCAL_RANK="0")
        torch.manual_seed(0)
        text = torch.randint(WORDS, (1, PROMPT + TOKENS)).to(device)
        if group.rank == 0:
            with torch.device(device):
                config = LlamaConfig(**SHAPE, num_hidden_layers=LAYERS, vocab_size=WORDS)
                LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        group.exchange(None, "save the model", 120)
        dist.init_process_group("synth", f"file://{folder}/store", world_size=group.size, rank=group.rank)
        models = []
        # DTensor would take two meshes of one name for the same.
        for name, ranks in {"synth": dist.group.WORLD, stock: dist.new_group(backend=stock)}.items():
            mesh = dist.DeviceMesh.from_group(ranks, device, mesh_dim_names=(name,))
            parallel = DistributedConfig(tp_size=group.size)
            models.append(
                LlamaForCausalLM.from_pretrained(folder, distributed_config=parallel, device_mesh=mesh)
            )

        runs, calls = [[], []], [0, 0]
        for _ in range(1 + SAMPLES):
            for side, model in enumerate(models):
                traffic(reset=True)
                runs[side].append(decoded(model, text))
                calls[side] = sum(each.scheduled_calls for each in traffic().values())
        dist.destroy_process_group()
        group.exchange(None, "leave the store", 60)
    apart = (runs[0][0][0] - runs[1][0][0]).std() / runs[1][0][0].std()
    yield [
        one_gpu.cell(f"{apart:.4f}", not apart < ROUNDING),
        one_gpu.cell(f"{calls[0]}", not calls[0] or calls[1]),
        *(f"{statistics.median(taken for _, taken in side[1:]):.2f}" for side in runs),
    ]


def rig(ranks):
    """NCCL gets as many blocks as we take, which leaves room for a late rank's matrix products."""
    return one_gpu.peer_rig(2 * ranks)


if __name__ == "__main__":
    solve = partial(one_gpu.on_one_switch, collectives=["allreduce", "allgather"])
    columns = ["Difference of the logits over their spread", "Scheduled calls", '"synth"', "NCCL"]
    sys.exit(
        one_gpu.run(one_gpu.options(__doc__, ranks=[4]), solve, rows, columns, "Milliseconds per token", rig)
    )
