"""`pagetide route`: a queue for each model in front of its replicas, with failover between them.

It runs from the control image. Beyond the standard library it imports only aiohttp, uvloop, msgspec,
prometheus-client and, for `--service`, kubernetes.
"""
