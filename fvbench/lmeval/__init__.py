"""lm-eval in three ways: a steered model, tasks exported to it, and tasks imported from it."""

from fvbench.errors import require_extra

require_extra("lm_eval", "lm-eval")
