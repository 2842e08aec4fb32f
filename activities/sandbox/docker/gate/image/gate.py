"""Keeps a network namespace, which a sandbox shares, to an allowlist.

    gate.py serve SETTINGS    {"expires": seconds, "has_peers": bool, "resolvers": [address]}
    gate.py set NETWORK       true, false or a list of hosts; it exits once that is in force

nftables lets the listed addresses through, and turns all other TCP and DNS to this program. Many sites share
an address, so a connection is judged by the name that it asks for, and the gate dials that name itself.
It is Python because Node can neither mark a socket nor ask where a connection was going.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import json
import os
import re
import resource
import socket
import ssl
import struct
import subprocess
import sys
import time
from collections.abc import Coroutine
from pathlib import Path

CONTROL = "/run/gate.sock"
PORT = 61053
# On the gate's own packets. Setting it takes NET_ADMIN or NET_RAW, and the sandbox has neither.
MARK = 0x7466
SO_ORIGINAL_DST = 80
MAX_OPEN = 1000
MAX_HELLO_BYTES = 65536
PATIENCE_SEC = 10
DNS_PATIENCE_SEC = 2

REQUEST_LINE = re.compile(rb"[A-Z-]+ (/[^\s]*|\*) HTTP/1\.[01]\r\n")
HEADER = re.compile(rb"([\w!#$%&'*+.^`|~-]+):([^\r\n]*)")

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Policy:
    def __init__(self, network: bool | list[str]) -> None:
        self.is_public = network is True
        self.names: list[str] = []
        self.ranges: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in network if isinstance(network, list) else []:
            try:
                self.ranges.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                self.names.append(entry)

    def allows(self, name: str) -> bool:
        return self.is_public or any(
            name.endswith(entry[1:]) if entry.startswith("*.") else name == entry for entry in self.names
        )

    def resolves(self, name: str) -> bool:
        # Any name may lie in a listed range.
        return self.allows(name) or bool(self.ranges)

    def ruleset(self, peers: list[str]) -> str:
        def passing(side: str) -> list[str]:
            return [
                f"fib {side} type local accept",
                *(f"ip {side} {peer} accept" for peer in peers),
                *(f"{'ip' if each.version == 4 else 'ip6'} {side} {each} accept" for each in self.ranges),
                "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept",
            ]

        outward = [f"meta mark {MARK} accept", *passing("daddr")]
        diverted = ["udp dport 53", "tcp dport 53"] if self.names or self.ranges else []
        diverted += ["meta l4proto tcp"] if self.names else []
        chains = {
            "nat hook output priority -99": [
                *outward,
                *(f"meta nfproto ipv4 {traffic} redirect to :{PORT}" for traffic in diverted),
            ],
            # It knows nothing of earlier packets, so it also cuts what the last policy let through.
            "filter hook output priority 0": [*outward, "meta l4proto tcp reject with tcp reset", "reject"],
            "filter hook input priority 0": [
                *passing("saddr"),
                "ct state established,related accept",
                "drop",
            ],
            "filter hook forward priority 0": ["drop"],
        }
        lines = ["add table inet gate", "flush table inet gate"]
        for number, (hook, rules) in enumerate(chains.items()):
            lines.append(f"add chain inet gate c{number} {{ type {hook}; }}")
            lines += [] if self.is_public else [f"add rule inet gate c{number} {rule}" for rule in rules]
        # Without a rule that needs it, the kernel would forget the connections that are diverted already.
        return "\n".join([*lines, "add rule inet gate c2 ct state new accept\n"])


def rows(path: str) -> list[list[str]]:
    return [
        words for line in Path(path).read_text().splitlines() if (words := line.partition("#")[0].split())
    ]


def peer_ranges() -> list[str]:
    """A Compose project's networks, less each one's first address, which is the host's, and its last."""
    ranges = []
    for route in rows("/proc/net/route")[1:]:
        start, mask = (socket.inet_ntoa(struct.pack("=I", int(route[column], 16))) for column in (1, 7))
        subnet = ipaddress.ip_network(f"{start}/{mask}")
        if 0 < subnet.prefixlen < 30:
            ranges.append(f"{subnet[2]}-{subnet[-2]}")
    return ranges


def question_of(message: bytes) -> tuple[str, int]:
    """The name that a DNS message asks about, and where its one question ends."""
    labels, at = [], 12
    while length := message[at]:
        labels.append(message[at + 1 : at + 1 + length])
        at += 1 + length
    if message[4:6] != b"\0\1" or not all(re.fullmatch(rb"[\w-]{1,63}", label) for label in labels):
        raise ValueError("not a plain question")
    return b".".join(labels).decode().lower(), at + 5


def addresses_in(answer: bytes) -> list[str]:
    found, at = [], question_of(answer)[1]
    for _ in range(int.from_bytes(answer[6:8], "big")):
        while 0 < answer[at] < 0xC0:
            at += 1 + answer[at]
        at += 2 if answer[at] else 1
        kind, _, _, length = struct.unpack_from("!HHIH", answer, at)
        at += 10 + length
        if kind == 1:
            found.append(socket.inet_ntoa(answer[at - 4 : at]))
    return found


async def tls_hello(reader: asyncio.StreamReader, hello: bytes) -> tuple[str, bytes]:
    """OpenSSL reads the server's name. With no certificate, its handshake then fails."""
    names: list[str | None] = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _socket, name, _context: names.append(name)
    incoming = ssl.MemoryBIO()
    handshake = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    incoming.write(hello)
    while len(hello) < MAX_HELLO_BYTES and (more := await reader.read(MAX_HELLO_BYTES)):
        hello += more
        incoming.write(more)
        try:
            handshake.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:
            break
    return names[0] or "", hello


async def http_hello(reader: asyncio.StreamReader, start: bytes) -> tuple[str, bytes]:
    """The request is made the last of its connection, since the next could name another site."""
    line = start + await reader.readline()
    if not REQUEST_LINE.fullmatch(line):
        raise ValueError("neither TLS nor HTTP")
    hosts, kept, connection = [], [], b"close"
    for header in (await reader.readuntil(b"\r\n\r\n"))[:-4].split(b"\r\n"):
        if not (field := HEADER.fullmatch(header)):
            raise ValueError("a malformed header")
        name = field[1].lower()
        hosts += [field[2].strip()] if name == b"host" else []
        kept += [] if name == b"connection" else [header]
        connection = b"Upgrade, close" if name == b"upgrade" else connection
    (host,) = hosts
    head = b"\r\n".join([*kept, b"Connection: " + connection, b"", b""])
    return re.sub(r":\d*$", "", host.decode()), line + head


async def hello_of(reader: asyncio.StreamReader) -> tuple[str, bytes]:
    """The name that a client asks for, and the bytes to pass on."""
    start = await reader.readexactly(1)
    name, hello = await (tls_hello if start == b"\x16" else http_hello)(reader, start)
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", name, re.ASCII):
        raise ValueError("not a host's name")
    return name.lower().rstrip("."), hello


async def dial(address: str, port: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    own = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    try:
        own.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, MARK)
        own.setblocking(False)
        await asyncio.wait_for(asyncio.get_running_loop().sock_connect(own, (address, port)), PATIENCE_SEC)
    except BaseException:
        own.close()
        raise
    return own


async def framed(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(2), "big"))


def frame(message: bytes) -> bytes:
    return len(message).to_bytes(2, "big") + message


async def exchange(resolver: str, query: bytes, over_tcp: bool) -> bytes:
    if over_tcp:
        reader, writer = await asyncio.open_connection(sock=await dial(resolver, 53))
        with contextlib.closing(writer):
            writer.write(frame(query))
            return await framed(reader)
    with await dial(resolver, 53, socket.SOCK_DGRAM) as own:
        own.send(query)
        return await asyncio.get_running_loop().sock_recv(own, 65535)


async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while chunk := await reader.read(65536):
            writer.write(chunk)
            await writer.drain()
    finally:
        with contextlib.suppress(OSError):
            writer.write_eof()


class Gate(asyncio.DatagramProtocol):
    def __init__(self, has_peers: bool, resolvers: list[str]) -> None:
        self.policy = Policy(False)
        self.peers = peer_ranges() if has_peers else []
        # Read before the sandbox starts, which shares both files and can write them.
        self.resolvers = resolvers or [row[1] for row in rows("/etc/resolv.conf") if row[0] == "nameserver"]
        self.hosts = {name.lower(): row[0] for row in rows("/etc/hosts") for name in row[1:]}
        # Each piece of work, with the name that it is connected to.
        self.open: dict[asyncio.Task[None] | None, str | None] = {}

    def begin(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Whatever the sandbox sends, only its own request fails."""

        def end(task: asyncio.Task[None]) -> None:
            del self.open[task]
            work.close()
            if not task.cancelled():
                task.exception()

        task = asyncio.create_task(work)
        self.open[task] = None
        task.add_done_callback(end)
        return task

    async def ask(self, query: bytes, over_tcp: bool) -> bytes:
        for resolver in self.resolvers * 2:
            with contextlib.suppress(OSError, EOFError, asyncio.TimeoutError):
                return await asyncio.wait_for(exchange(resolver, query, over_tcp), DNS_PATIENCE_SEC)
        raise OSError("no resolver answers")

    async def answer(self, query: bytes, over_tcp: bool) -> bytes:
        name, end = question_of(query)
        no_such_name, server_failure = 3, 2
        code = no_such_name
        if self.policy.resolves(name):
            code = server_failure
            with contextlib.suppress(OSError):
                return await self.ask(query, over_tcp)
        return query[:2] + struct.pack("!5H", 0x8180 | code, 1, 0, 0, 0) + query[12:end]

    async def lookup(self, name: str) -> list[str]:
        if name in self.hosts:
            return [self.hosts[name]]
        labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
        query = os.urandom(2) + struct.pack("!5H", 0x0100, 1, 0, 0, 0) + labels + b"\0\0\1\0\1"
        answer = await self.ask(query, over_tcp=False)
        is_truncated = answer[2] & 2
        return addresses_in(await self.ask(query, over_tcp=True) if is_truncated else answer)

    async def reach(self, name: str, port: int) -> Streams:
        for address in await self.lookup(name):
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                return await asyncio.open_connection(sock=await dial(address, port))
        raise OSError(f"{name} cannot be reached")

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        destination = writer.get_extra_info("socket").getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
        port = int.from_bytes(destination[2:4], "big")
        while port == 53:
            query = await asyncio.wait_for(framed(reader), PATIENCE_SEC)
            writer.write(frame(await self.answer(query, over_tcp=True)))
            await writer.drain()
        name, hello = await asyncio.wait_for(hello_of(reader), PATIENCE_SEC)
        if not self.policy.allows(name):
            return
        self.open[asyncio.current_task()] = name
        far_reader, far_writer = await self.reach(name, port)
        with contextlib.closing(far_writer):
            far_writer.write(hello)
            # A server may answer, and close, before it has read the whole request.
            sending = self.begin(pump(reader, far_writer))
            try:
                await pump(far_reader, writer)
            finally:
                sending.cancel()

    def connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self.open) >= 2 * MAX_OPEN:
            writer.transport.abort()
        else:
            self.begin(self.relay(reader, writer)).add_done_callback(
                lambda task: writer.transport.abort() if task.cancelled() else writer.close()
            )

    def connection_made(self, transport: asyncio.DatagramTransport) -> None:  # type: ignore[override]
        self.datagrams = transport

    def datagram_received(self, data: bytes, addr: tuple[str, int]) -> None:
        async def reply() -> None:
            self.datagrams.sendto(await self.answer(data, over_tcp=False), addr)

        if len(self.open) < 2 * MAX_OPEN:
            self.begin(reply())

    async def obey(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.policy = Policy(json.loads(await reader.read()))
        for task, name in self.open.items():
            if task and name and not self.policy.allows(name):
                task.cancel()
        ruleset = self.policy.ruleset(self.peers)
        nft = subprocess.run(["nft", "-f", "-"], input=ruleset.encode(), capture_output=True, check=False)
        writer.write(b"ok" if nft.returncode == 0 else b"nft: " + nft.stderr)
        writer.close()


async def serve(expires: float, has_peers: bool, resolvers: list[str]) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gate = Gate(has_peers, resolvers)
    await asyncio.get_running_loop().create_datagram_endpoint(lambda: gate, ("127.0.0.1", PORT))
    await asyncio.start_server(gate.connected, "127.0.0.1", PORT, backlog=MAX_OPEN)
    await asyncio.start_unix_server(gate.obey, CONTROL)
    await asyncio.sleep(expires - time.time())


def command(network: str) -> None:
    """It waits for a gate that is still starting. If that one fails, its container ends, and this with it."""
    with socket.socket(socket.AF_UNIX) as control:
        while control.connect_ex(CONTROL):
            time.sleep(0.02)
        control.sendall(network.encode())
        control.shutdown(socket.SHUT_WR)
        print(control.makefile().read())


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        asyncio.run(serve(**json.loads(sys.argv[2])))
    else:
        command(sys.argv[2])
