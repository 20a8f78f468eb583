"""The architecture `whitened`, which is that of the shipped optimizer.

Read `rule` first, with `whitening`: they state one tensor's update. `signals` measures the run, and
`controller` turns the signals into the rule's hyperparameters. `architecture` joins these parts,
and holds all that is there for speed or memory.
"""
