"""What a step will cost before it runs: `zerojax.plan`, `stage="auto"`, and advice on memory."""
