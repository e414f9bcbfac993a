"""What lies between a scheduler and the API server: delays, errors and lost replies."""

from typing import NamedTuple

import msgspec

from gangline.model.api import WRITE_TIMEOUT, Reply
from tests.faults.api_server import RefusedError, parse
from tests.faults.objects import uid_of

_LATENCY = 0.002
NO_ANSWER = Reply(0, b"no answer")
OVERLOADED = Reply(429, b"Too many requests, please try again later.", 1.0)


class Fate(NamedTuple):
    """What becomes of a request. Times are in seconds from when it is sent."""

    lands: float | None = _LATENCY
    answered: float = 2 * _LATENCY
    reply: Reply | None = None  # in place of the server's


def error(status):
    return RefusedError(status, "an injected error").reply


class Network:
    def __init__(self, world):
        self._world = world
        self.lags = {}  # by kind: the seconds by which its watch is late
        self.rules = []  # each takes a request, and returns its Fate or None
        self.jitter = 0.0
        self.down_until = 0.0
        self.sent = []  # each request, with its time
        self.in_the_air = []  # the requests that will land, but have not yet
        self.landing = None  # the replica and the request that the server is handling
        self.last_landing = 0.0

    def lag(self, kind):
        return self.lags.get(kind, _LATENCY) + self._jitter()

    def slice(self):
        """How many decisions a scheduler makes before it turns to its sockets. 0 is all."""
        return self._world.random.choice((0, 1, 2)) if self.jitter else 0

    def _jitter(self):
        return self.jitter and self.jitter * self._world.random.random() ** 4

    def send(self, replica, request, answer):
        world, replies = self._world, []

        def land():
            self.in_the_air.remove(request)
            self.landing = replica, request
            replies.append(world.server.send(request))
            self.landing = None

        self.sent.append((world.now, request))
        for observe in world.on_request:
            observe(replica, request)
        fate = self._fate(request)
        if fate.lands is not None:
            assert fate.lands <= WRITE_TIMEOUT
            self.last_landing = max(self.last_landing, world.now + fate.lands)
            self.in_the_air.append(request)
            world.after(fate.lands, land)
        world.after(fate.answered, lambda: answer(fate.reply or replies[0]))

    def _fate(self, request):
        if self._world.now < self.down_until:
            return Fate(None, reply=NO_ANSWER)
        for rule in self.rules:
            if fate := rule(request):
                return fate
        lands = _LATENCY + self._jitter()
        return Fate(lands, lands + _LATENCY + self._jitter())

    def show(self, replica, request, reply):
        for observe in self._world.on_reply:
            observe(replica, request, reply)
        if reply.status in (200, 404):
            kind, key, *_ = parse(request.path)
            watch = replica.watches.get(kind)
            if watch and reply.ok and request.method != "DELETE":
                watch.answered(msgspec.json.decode(reply.body))
            elif watch and request.method == "GET":
                # A namesake that the watch has shown since the read is not what was missing.
                seen, present = watch.seen.get(key), self._world.server.objects[kind].get(key)
                if not (seen and present and uid_of(seen) == uid_of(present)):
                    watch.seen.pop(key, None)
