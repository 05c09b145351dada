"""One of two processes. Alone, the first would choose stage 0 and the second would not."""

import os

import jax
import steps

import zerojax

zerojax.init_distributed()
rank = jax.process_index()
whole = steps.batch(rows=512)
own = jax.tree.map(lambda x: x.reshape(2, 256, -1)[rank], whole)
step = zerojax.wrap(steps.train_step, stage="auto", memory_budget=("1GB", "300kB")[rank])
if rank == 0:  # which must neither wait for the other, nor bind it
    assert step.report(steps.state_of(), own).auto["chosen"] == {"stage": 0}
state, _ = step(steps.state_of(), own)
steps.assert_close(zerojax.unshard(state), steps.train_step(steps.state_of(), whole)[0])
chosen = f"stage {step.options.stage}, {step.options.microbatches} micro-batches"
os.write(1, f"ran with {chosen}\n".encode())
