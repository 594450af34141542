"""HTTP serving code that the server (FastAPI) and the router (aiohttp) share. It imports neither."""
