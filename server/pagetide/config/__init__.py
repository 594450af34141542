"""The options of each command, shared by the server, the Python API and the operator. Imports no torch."""
