"""Keeps the mask from changing what a call means.

Where the mask overrules the model, `planner` decides whether the meaning may be at stake. If so, a `probe` lets the
model write on without the mask, and `judge` reads the result. For the same meaning (`same_meaning`) it writes a
`repair`, whose `reviews` say what the reply lists. For another meaning, `retry` tells the model and asks again.
"""
