"""The data that crosses a process or component boundary. Imports no torch."""
