"""Training loops: where a gradient comes from, and how it becomes a step. They yield records and write nothing."""
