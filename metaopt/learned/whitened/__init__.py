"""The architectures `whitened` and `closed_loop`, of versions 2 and 3 of the shipped optimizer.

Read `rule` first, with `whitening`: they state one tensor's update, which both share. `signals`
measures the run. A `controller` turns the signals into the rule's hyperparameters: `by_feedback`
for `closed_loop`, with its loops `limit` and `memorising`, and `by_regime` for `whitened`.
`architecture` joins these parts, and holds all that is there for speed or memory.
"""
