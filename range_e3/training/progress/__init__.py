"""How well a run does: validation, outliers, the final scores, and what is shown of them."""
