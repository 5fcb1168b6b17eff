"""A finished run, as text for people and for tools. Each module has `render(run) -> str`."""
