"""Both sides of the benchmark, each in a process of its own. Its peak memory includes the imports."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable

from benchmarks.step.workers import LEARNING_RATE, OURS, Contender, Data, Job, ours, serve

RANK = 8


def with_peft(contender: Contender) -> Callable[[Data], Job]:
    import peft
    import torch
    import transformers

    torch.set_num_threads(contender.threads)
    dtype = torch.bfloat16 if contender.is_mixed else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(contender.path("source"), dtype=dtype)
    # Adapters in bfloat16 too are PEFT at its fastest.
    settings = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    net = peft.get_peft_model(base, settings, autocast_adapter_dtype=False).train()
    optimizer = torch.optim.AdamW([x for x in net.parameters() if x.requires_grad], LEARNING_RATE, fused=True)

    def step(data: Data) -> float:
        optimizer.zero_grad()
        loss = net(**{name: torch.from_numpy(array) for name, array in data.items()}, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda data: lambda: step(data)


if __name__ == "__main__":
    given = Contender(**json.loads(sys.argv[1]))
    serve(given, ours if given.side == OURS else with_peft, counts_imports=True)
