"""These names have moved, and stay here until their users have followed."""

from metaopt.baselines.registry import full_space as full_space
from metaopt.baselines.spaces import TOTAL_DECAY as TOTAL_DECAY
from metaopt.baselines.spaces import for_model as for_model
from metaopt.baselines.spaces import rates as rates
