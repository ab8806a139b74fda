"""What the tracking stand-ins share: request bodies as they were before compression."""

import gzip

from tests.standins.loopback import LoopbackServer


def decoded(request):
    return gzip.decompress(request.body) if request.headers.get("content-encoding") == "gzip" else request.body


class RecordingServer(LoopbackServer):
    @property
    def received(self):
        """Every request's path and decoded body, to search for secrets. Text is plain UTF-8 in protobuf too."""
        return b"\n".join(request.path.encode() + b" " + decoded(request) for request in list(self.requests))
