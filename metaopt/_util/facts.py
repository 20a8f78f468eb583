"""These names have moved, and stay here until their users have followed."""

from metaopt._rules.facts import UNKNOWN as UNKNOWN
from metaopt._rules.facts import Facts as Facts
from metaopt._rules.facts import scaled as scaled
