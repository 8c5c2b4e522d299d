"""Commands around training: they measure, plan, repeat and show runs."""
