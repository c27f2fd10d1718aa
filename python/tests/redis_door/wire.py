"""A bare connection, for tests that must see each byte of a reply."""

import socket
from typing import Any

from daemons import TIMEOUT

Command = list[str | bytes | int]


def encode(command: Command) -> bytes:
    words = [word if isinstance(word, bytes) else str(word).encode() for word in command]
    strings = (b"$%d\r\n%s\r\n" % (len(word), word) for word in words)
    return b"*%d\r\n" % len(words) + b"".join(strings)


class Wire:
    def __init__(self, address: str) -> None:
        host, port = address.split(":")
        self.socket = socket.create_connection((host, int(port)), timeout=TIMEOUT)
        self.input = self.socket.makefile("rb")

    def call(self, *command: str | bytes | int) -> Any:
        return self.pipeline([list(command)])[0]

    def pipeline(self, commands: list[Command]) -> list[Any]:
        self.socket.sendall(b"".join(map(encode, commands)))
        return [self.reply() for _ in commands]

    def reply(self) -> Any:
        """A string is bytes, an array a list and a map a dict. Any other reply is its line."""
        line = self.input.readline().decode().removesuffix("\r\n")
        assert line, "the connection has closed"
        if line[0] not in "$*%" or line[1:] == "-1":
            return line
        size = int(line[1:])
        if line[0] == "$":
            return self.input.read(size + 2)[:-2]
        if line[0] == "*":
            return [self.reply() for _ in range(size)]
        return {self.reply(): self.reply() for _ in range(size)}
