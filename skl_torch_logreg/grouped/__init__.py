"""Models of grouped rows: random intercepts, and the conditional logit."""
