"""The training loop in a kernel, for a table and built-in parts.

A *stretch* is a run of updates between two looks at the policy. In each update a *source* fills a `Step`, and a *rule*
changes the logits. Every source and rule repeats a plain one in PyTorch, and is tested against it.
"""
