"""Fakes around the real router and servers: the network, other HTTP servers, and Kubernetes."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import aiohttp
import yaml
from aiohttp import web

from pagetide.protocol import router as protocol


@contextmanager
def serve_in_thread(fake):
    """Serve `fake.handle_request` on a loopback port, and set `fake.url`."""
    loop = asyncio.new_event_loop()

    async def start_runner():
        runner = web.ServerRunner(
            web.Server(fake.handle_request, handler_cancellation=True), shutdown_timeout=0.01
        )
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    runner = loop.run_until_complete(start_runner())
    fake.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield fake
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class FaultProxy:
    """Injects faults between a router and a real server. Killing the server would cost a restart."""

    def __init__(self, server, *, is_up=True, max_frames=None, crash_trigger=None):
        self.is_up = is_up
        self.are_reports_up = True  # If false, only the report stream fails.
        self.is_stalled = False  # as when a node is lost
        self.num_requests = 0
        self._server = server
        self._max_frames = max_frames  # for each response. It disconnects midway through the next.
        self._crash_trigger = crash_trigger  # It goes down when a request contains these bytes.

    async def handle_request(self, request):
        body = await request.read()
        self.num_requests += request.method == "POST"
        if self._crash_trigger and self._crash_trigger in body:
            self.is_up = False
        response = web.StreamResponse()
        if self.is_up and (body or self.are_reports_up):
            url = self._server.url + request.path
            with suppress(aiohttp.ClientError):
                async with aiohttp.request(
                    request.method, url, data=body, headers=request.headers
                ) as upstream:
                    if upstream.status != 200 or not request.path.startswith(protocol.PATH_PREFIX):
                        return web.Response(status=upstream.status, body=await upstream.read())
                    response.content_type = upstream.content_type
                    await response.prepare(request)
                    if await self._relay_frames(upstream, response, is_report=not body):
                        return response
        if request.transport:
            request.transport.close()
        return response

    async def _relay_frames(self, upstream, response, *, is_report):
        """Return whether every frame was relayed."""
        limit = None if is_report else self._max_frames
        decoder, count = protocol.FrameDecoder(), 0
        async for data in upstream.content.iter_any():
            for frame in decoder.feed(data):
                encoded = protocol.encode_frame(frame.payload, frame.metadata, frame.status)
                while self.is_stalled:
                    await asyncio.sleep(0.05)
                if count == limit or not self.is_up or (is_report and not self.are_reports_up):
                    await response.write(encoded[: len(encoded) // 2])
                    return False
                await response.write(encoded)
                count += 1
        return True


class NonPagetideServer:
    """Gives every request the same response."""

    is_up = False

    def __init__(self, **response_fields):
        self.response_fields = response_fields
        self.last_request_headers = None

    async def handle_request(self, request):
        self.last_request_headers = request.headers
        return web.Response(**self.response_fields)


class FakeApiServer:
    """Lists and watches the EndpointSlices of the Service `pods` in the namespace `team`."""

    def __init__(self):
        self.is_up = True
        self.num_lists = 0
        self._slices = {}
        self._events = []  # None ends the watches.

    def write_kubeconfig(self, path):
        contents = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": self.url}}],
            "users": [{"name": "test", "user": {"token": "pass"}}],
        }
        path.write_text(yaml.safe_dump(contents))
        return path

    def put_slice(self, name, url, **conditions):
        self._slices[name] = {
            "metadata": {"name": name},
            "addressType": "IPv4",
            "ports": [{"port": urlsplit(url).port}],
            "endpoints": [{"addresses": ["127.0.0.1"], "conditions": conditions}],
        }
        self._events.append({"type": "MODIFIED", "object": self._slices[name]})

    def delete_slice(self, name, *, send_event=True):
        deleted = self._slices.pop(name)
        self._events.append({"type": "DELETED", "object": deleted} if send_event else None)

    def end_watches(self):
        self._events.append(None)

    async def handle_request(self, request):
        assert request.path == "/apis/discovery.k8s.io/v1/namespaces/team/endpointslices"
        assert request.query["labelSelector"] == "kubernetes.io/service-name=pods"
        assert request.headers["Authorization"] == "Bearer pass"
        if "watch" not in request.query:
            self.num_lists += 1
            listing = {
                "metadata": {"resourceVersion": str(len(self._events))},
                "items": [*self._slices.values()],
            }
            return web.json_response(listing, status=200 if self.is_up else 500)
        response, position = web.StreamResponse(), int(request.query["resourceVersion"])
        await response.prepare(request)
        while True:
            for event in self._events[position:]:
                if event is None:
                    return response
                await response.write(json.dumps(event).encode() + b"\n")
                position += 1
            await asyncio.sleep(0.01)
